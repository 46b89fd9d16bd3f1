"""Finds the smallest TPU slice that holds each of some runs, with `check --topology`.

Usage: python -m benchmarks.fits [NAME...]
"""

import shlex
import subprocess
import sys
from pathlib import Path

_SHAPES = Path(__file__).parent / "shapes"
# The run's arguments, and the slices to try. A first one that fails shows that the next is least.
_RUNS = {
    "0.6b": ("grpo --model qwen3-0.6b --prompt-tokens 512 --max-new-tokens 1024", "v5e-1"),
    "8b": (
        "asyppo --model qwen3-8b --critic qwen3-0.6b --prompts 32 --prompt-tokens 1024 "
        "--max-new-tokens 7168",
        "v5e-8 v5e-16 v5e-32",
    ),
    "30b-a3b": (
        "grpo --model qwen3-30b-a3b --prompts 64 --prompt-tokens 1024 --max-new-tokens 3072",
        "v5e-32 v5e-64 v5e-128",
    ),
}


def main(names: list[str]) -> None:
    for name in names or _RUNS:
        arguments, slices = _RUNS[name]
        words = [_SHAPES / w if (_SHAPES / w).is_dir() else w for w in shlex.split(arguments)]
        for topology in slices.split():
            print(f"\n$ jaxrl4llm check {arguments} --topology {topology}", flush=True)
            command = [sys.executable, "-m", "jaxrl4llm", "check", *words, "--topology", topology]
            if (status := subprocess.call(command)) == 0:
                break
            if status != 2:
                sys.exit(status)


if __name__ == "__main__":
    main(sys.argv[1:])
