"""A task with a chain of steps, and a small model that has learned it from a flawed teacher.

The prompt `3,1,4=` asks for the running sums modulo 5, `3,4,3`. A reply is right only if every step
is, so a method gains by finding which tokens were to blame.
"""

import json
from pathlib import Path

import numpy as np

from experiments.scratch import pretrained

BASE, DIGITS = 5, 8
REPLY_TOKENS = 2 * DIGITS
# The teacher slips now and then, and more often than not subtracts a 4 that it should add. Making
# the model surer of itself removes the first fault, and entrenches the second.
SLIP, HABIT = 0.08, 0.6
SPLITS = {"demonstrations": 40_000, "train": 4_000, "test": 512}
SYMBOLS = [*map(str, range(BASE)), ",", "=", "</s>"]


def write_data(folder: Path) -> None:
    """A file for each split. No prompt is in two of them."""
    random = np.random.RandomState(0)
    numbers = iter(random.permutation(BASE**DIGITS))
    for split, count in SPLITS.items():
        with (folder / f"{split}.jsonl").open("w") as file:
            for _ in range(count):
                digits = next(numbers) // BASE ** np.arange(DIGITS) % BASE
                added = _as_taught(digits, random) if split == "demonstrations" else digits
                row = {"prompt": _listed(digits) + "=", "answer": _listed(added.cumsum() % BASE)}
                print(json.dumps(row), file=file)


def pretrain(folder: Path, steps: int) -> Path:
    write_data(folder)
    return pretrained(folder, steps, SYMBOLS)


def flags(folder: Path) -> dict[str, object]:
    data = {"data": folder / "train.jsonl", "eval_data": folder / "test.jsonl"}
    return {**data, "reward": "exact", "max_new_tokens": REPLY_TOKENS}


def _as_taught(digits: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    habit = (digits == BASE - 1) & (random.rand(DIGITS) < HABIT)
    slips = (random.rand(DIGITS) < SLIP) * random.randint(1, BASE, DIGITS)
    return np.where(habit, -digits, digits) + slips


def _listed(digits: np.ndarray) -> str:
    return ",".join(map(str, digits))
