"""Usage: python -m benchmarks.with_jaxrl4llm GSM8K_JSONL STEPS"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import workload
from jaxrl4llm import __version__


def main(data: str, steps: int) -> None:
    """Runs the `train` command, as a user would."""
    with tempfile.TemporaryDirectory() as scratch:
        rows, out = Path(scratch) / "rows.jsonl", Path(scratch) / "run"
        rows.write_text("\n".join(map(json.dumps, workload.rows(data, steps))))
        flags = {
            "model": workload.MODEL,
            "data": rows,
            "reward": f"{workload.__file__}:digit_share",
            "steps": steps,
            "prompts": workload.PROMPTS,
            "samples": workload.SAMPLES,
            "max-new-tokens": workload.MAX_NEW_TOKENS,
            "lr": workload.LEARNING_RATE,
            "dtype": "float32",
            "out": out,
            "bind": "Run.shuffle = False",
        }
        arguments = [f"--{name}={value}" for name, value in flags.items()]
        subprocess.run([sys.executable, "-m", "jaxrl4llm", "train", "grpo", *arguments], check=True)
        metrics = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    if any(step["trained_tokens"] != step["tokens"] for step in metrics):
        sys.exit("a group tied and was skipped, so the comparison would be unfair")
    seconds, tokens = ([step[name] for step in metrics] for name in ("seconds", "tokens"))
    workload.report(seconds, tokens, version=__version__)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
