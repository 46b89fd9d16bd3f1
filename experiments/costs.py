"""What it costs to reach `grpo`'s accuracy: in generated tokens, or in time under a slow reward.

Usage: python -m experiments.costs tokens|seconds [FOLDER]

The target is the first method's mean held-out accuracy after 40 steps. Every run goes on past that,
and its cost is interpolated between the evaluations around its first crossing.
"""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jaxrl4llm
from experiments import paired, running_sums
from experiments.slow_rewards import slowly_exact
from experiments.studies import decoded, recipes_of

EVERY = 5


class Race(NamedTuple):
    """A step's cost, the flags of all runs, and each method's steps and bindings."""

    cost: Callable[[Mapping[str, Any]], float]
    flags: dict[str, Any]
    methods: dict[str, tuple[int, list[str]]]


RACES = {
    "tokens": Race(
        decoded,
        {"lr": 1e-3},
        {
            "grpo": (60, []),
            "grpo duet": (80, []),
            "grpo arrol": (80, []),
            "grpo (4 samples)": (80, ["Run.samples = 4"]),
        },
    ),
    "seconds": Race(
        lambda step: float(step["seconds"]),
        {"lr": 5e-4, "reward": slowly_exact},
        {
            "grpo": (55, []),
            "grpo flash": (70, []),
            "grpo (twice the rate)": (40, ["learning_rate = 1e-3"]),
        },
    ),
}


def first_crossing(costs: np.ndarray, accuracies: np.ndarray, target: float) -> float:
    """Returns the cost at which a run first reaches the target, or infinity."""
    if not (after := int(np.argmax(accuracies >= target))):
        return np.inf
    return float(np.interp(target, accuracies[after - 1 : after + 1], costs[after - 1 : after + 1]))


def main(name: str, folder: str = "") -> None:
    race, out = RACES[name], Path(folder or f"runs/{name}")
    out.mkdir(parents=True, exist_ok=True)
    flags = running_sums.flags(out) | race.flags | {"model": running_sums.pretrain(out, 600)}

    def curve(method: str, seed: int) -> np.ndarray:
        steps, bindings = race.methods[method]
        run = jaxrl4llm.train(
            *recipes_of(method),
            **flags,
            steps=steps,
            seed=seed,
            eval_every=EVERY,
            save_every=0,
            bindings=[*bindings, "Evaluation.examples = 256"],
            out=out / f"{method}-{seed}".replace(" ", "-"),
        )
        # The first step is left out of the time, since it compiles.
        spent = np.cumsum([0, *map(race.cost, run.metrics)])
        spent = (spent - spent[1] * (name == "seconds")).clip(0)
        return np.array([spent[::EVERY], [result["reward"] for result in run.evaluations]])

    target, first = 0.0, dict[str, np.ndarray]()
    for method in race.methods:
        curves = np.array([curve(method, seed) for seed in paired.SEEDS])
        at_equal_steps = curves[:, 1, paired.STEPS // EVERY]
        target = target or float(at_equal_steps.mean())
        costs = np.array([first_crossing(*each, target) for each in curves])
        paired.show(f"{method}, accuracy after {paired.STEPS} steps", at_equal_steps, first)
        paired.show(
            f"{method}, {name} of {paired.STEPS} steps", curves[:, 0, paired.STEPS // EVERY]
        )
        paired.show(f"{method}, {name} to reach {target:.3f}", costs)
        first = first or {method: at_equal_steps}


if __name__ == "__main__":
    main(*sys.argv[1:])
