"""The reference workload, which every trainer in this folder runs. It needs no library."""

import json
import resource
import sys
from collections.abc import Sequence
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SAMPLES, MAX_NEW_TOKENS, LEARNING_RATE = 4, 8, 128, 1e-6


def rows(data: str, steps: int) -> list[dict[str, object]]:
    lines = Path(data).read_text(encoding="utf-8").split("\n")[: steps * PROMPTS]
    return [{"prompt": [{"role": "user", "content": json.loads(x)["question"]}]} for x in lines]


def digit_share(completion: str) -> float:
    """A reward on which groups do not tie, so that no trainer can skip work."""
    return sum(map(str.isdigit, completion)) / max(len(completion), 1)


def report(seconds: Sequence[float], tokens: Sequence[int], **more: object) -> None:
    """Prints the result as the last line. The first step, which warms up, does not count."""
    processes = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    peak = max(resource.getrusage(who).ru_maxrss for who in processes)
    result = {
        "tokens_per_second": sum(tokens[1:]) / sum(seconds[1:]),
        "seconds_per_step": sum(seconds[1:]) / len(seconds[1:]),
        "peak_gib": peak / (2**30 if sys.platform == "darwin" else 2**20),
    }
    print(json.dumps(result | more))
