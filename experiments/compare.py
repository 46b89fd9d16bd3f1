"""Compares methods over several seeds. Run again, it goes on from where it stopped."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jaxrl4llm
from experiments import guessing, running_sums, summary


class Study(NamedTuple):
    """Each method is its recipes, with the bindings that so small a model requires."""

    pretrain: Callable[[Path, int], Path]
    flags: Callable[[Path], dict[str, Any]]
    methods: dict[str, list[str]]
    steps: int
    examples: int
    pretraining_steps: int = 600


_CRITIC = "critic_learning_rate = 1e-3"
STUDIES = {
    "methods": Study(
        running_sums.pretrain,
        running_sums.flags,
        {
            "grpo": [],
            "lite_ppo": [],
            "ppo": [_CRITIC],
            "asyppo": [_CRITIC, "Critics.layers = 2"],
            "attention_coupled": ["attention_scores.nearest = 2"],
            "palette": [],
        },
        steps=40,
        examples=512,
    ),
    "schedules": Study(
        running_sums.pretrain,
        running_sums.flags,
        {name: [] for name in ("grpo", "flash", "areal", "april", "rollpacker", "disaggregated")},
        steps=40,
        examples=512,
    ),
    "agents": Study(
        guessing.pretrain,
        lambda out: {"env": guessing.Guessing, "max_new_tokens": 2, "max_turns": guessing.TURNS},
        {"starpo": [], "rebn": [], "gigpo": [], "ipa": [], "ppo": [_CRITIC]},
        steps=80,
        examples=512,
        pretraining_steps=2000,
    ),
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", nargs="?", choices=STUDIES, default="methods")
    parser.add_argument("--out", type=Path, help="by default runs/comparison-STUDY")
    parser.add_argument("--methods", nargs="+")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--pretraining-steps", type=int)
    options = parser.parse_args(argv)
    study = STUDIES[options.study]
    if options.seeds < 2:
        parser.error("an interval needs --seeds of 2 or more")
    if not set(methods := options.methods or study.methods) <= study.methods.keys():
        parser.error(f"choose --methods among {', '.join(study.methods)}")

    out = options.out or Path(f"runs/comparison-{options.study}")
    out.mkdir(parents=True, exist_ok=True)
    steps = options.steps or study.steps
    flags = study.flags(out) | {"steps": steps, "eval_every": max(steps // 5, 1), "save_every": 0}
    flags |= {"model": study.pretrain(out, options.pretraining_steps or study.pretraining_steps)}
    flags["lr"] = options.lr

    def curve(method: str, seed: int) -> summary.Curve:
        bindings = [*study.methods[method], f"Evaluation.examples = {study.examples}"]
        folder = out / f"{method.replace(' ', '-')}-{seed}"
        run = jaxrl4llm.train(*method.split(), **flags, seed=seed, bindings=bindings, out=folder)
        return {result["step"]: result["reward"] for result in run.evaluations}

    curves = {method: [curve(method, seed) for seed in range(options.seeds)] for method in methods}
    (out / "curves.json").write_text(json.dumps(curves))
    summary.plot(curves, out / "comparison.svg")
    print(summary.table(curves))


if __name__ == "__main__":
    main()
