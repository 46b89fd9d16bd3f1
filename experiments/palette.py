"""What a palette's prefixes do to a model's accuracy, its strategies and its pass@8.

Usage: python -m experiments.palette [FOLDER]
"""

import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

import jaxrl4llm
from experiments import orders, paired
from jaxrl4llm import Request, Sampler, Sampling
from jaxrl4llm.checkpoint.run_folder import RunFolder
from jaxrl4llm.data.examples import load_examples
from jaxrl4llm.plugins.prompts.palette import Palette

PROMPTS, SAMPLES = 48, 8
# Each is whether the model is warmed up, the prefix's length, and the temperature.
SETTINGS = [
    *((False, length, temperature) for temperature in (1.0, 0.0) for length in (0, 1, 8)),
    (True, 1, 1.0),
    (True, 8, 1.0),
    (False, 0, 1.5),
]


def main(folder: str = "runs/orders") -> None:
    (out := Path(folder)).mkdir(parents=True, exist_ok=True)
    start, flags = jaxrl4llm.load(path := orders.pretrain(out, 600), plain=True), orders.flags(out)
    model, budget = start.model, flags["max_new_tokens"]
    rows = load_examples(str(flags["eval_data"])).rows
    sampler = Sampler(model, replies=128, prompt_length=32, max_new_tokens=budget)
    found: dict[str, dict[Any, list[float]]] = defaultdict(lambda: defaultdict(list))
    for seed in paired.SEEDS:
        # A run has no checkpoint before its first step, so this is the warm-up and one step.
        short = {"steps": 1, "lr": 3e-4, "eval_every": 0, "out": out / f"warmed-{seed}"}
        warmed = jaxrl4llm.train(
            "palette",
            model=path,
            **flags | short,
            seed=seed,
            bindings=["Palette.share = 1.0", "Palette.warm_up = 10"],
        )
        fitted = RunFolder(warmed.path).read_fitted(Palette.name)
        asked = rows[seed * PROMPTS : (seed + 1) * PROMPTS]
        for is_warm, length, temperature in SETTINGS:
            sampler.set_params((warmed if is_warm else start).params)
            edit = Palette.steering({**fitted, "length": length}, model.tokenizer, None).edit
            sampling = Sampling(budget, temperature)
            requests = [
                Request((n, k, 0), model.encode(row["prompt"], budget), sampling, seed)
                for n, row in enumerate(asked)
                for k in range(SAMPLES)
            ]
            replies = sampler.complete(list(map(edit, requests)) if edit and length else requests)
            texts = [model.tokenizer.decode_reply(reply.tokens) for reply in replies]
            for name, value in scores(asked, np.reshape(texts, (PROMPTS, SAMPLES))).items():
                found[name][is_warm, length, temperature].append(value)
    for name, by_setting in found.items():
        for setting, values in by_setting.items():
            title = "{}, warm {}, {} vectors, temperature {}".format(name, *setting)
            paired.show(title, values, {"plain": by_setting[SETTINGS[0]]})


def scores(rows: Any, groups: np.ndarray) -> dict[str, float]:
    pairs = zip(rows, groups, strict=True)
    right = np.array([[orders.is_solved(row["prompt"], t) for t in texts] for row, texts in pairs])
    styles = [len({text[:1] for text in texts} & orders.ORDERS.keys()) for texts in groups]
    return {
        "pass@1": right.mean(),
        "pass@8": right.any(axis=1).mean(),
        "strategies": np.mean(styles),
    }


if __name__ == "__main__":
    main(*sys.argv[1:])
