"""Usage: python -m benchmarks.with_jaxrl4llm GSM8K_JSONL STEPS"""

import sys
import tempfile

import jaxrl4llm
from benchmarks import workload


def main(data: str, steps: int) -> None:
    with tempfile.TemporaryDirectory() as out:
        metrics = jaxrl4llm.train(
            "grpo",
            model=workload.MODEL,
            data=workload.rows(data, steps),
            reward=workload.digit_share,
            steps=steps,
            prompts=workload.PROMPTS,
            samples=workload.SAMPLES,
            max_new_tokens=workload.MAX_NEW_TOKENS,
            lr=workload.LEARNING_RATE,
            dtype="float32",
            out=out,
            bindings=["Run.shuffle = False"],
        ).metrics
    if any(step["trained_tokens"] != step["tokens"] for step in metrics):
        sys.exit("a group tied and was skipped, so the comparison would be unfair")
    seconds, tokens = ([step[name] for step in metrics] for name in ("seconds", "tokens"))
    workload.report(seconds, tokens, version=jaxrl4llm.__version__)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
