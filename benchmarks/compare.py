"""Runs the reference workload on jaxrl4llm and then on TRL, on the CPU, and prints the ratio."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="GSM8K's train.jsonl")
    parser.add_argument("--trl-python", required=True, help="a Python that has TRL installed")
    parser.add_argument("--steps", type=int, default=3, help="the first is not timed")
    arguments = parser.parse_args()
    if arguments.steps < 2 or not Path(arguments.data).is_file():
        parser.error("give at least 2 steps, and the path of GSM8K's train.jsonl")
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "HF_HUB_DISABLE_TELEMETRY": "1"}
    results = {}
    for name, python in (("jaxrl4llm", sys.executable), ("trl", arguments.trl_python)):
        command = [python, "-m", f"benchmarks.with_{name}", arguments.data, str(arguments.steps)]
        output = subprocess.check_output(command, env=environment, text=True)
        results[name] = json.loads(output.splitlines()[-1])
    print(
        "| Trainer | Tokens/s | Against TRL | Seconds a step | Peak memory |\n|---|---|---|---|---|"
    )
    for name, result in results.items():
        speed = result["tokens_per_second"]
        print(
            f"| {name} {result['version']} | {speed:.1f} | "
            f"{speed / results['trl']['tokens_per_second']:.2f} | "
            f"{result['seconds_per_step']:.1f} | {result['peak_gib']:.1f} GiB |"
        )


if __name__ == "__main__":
    main()
