"""Compares methods over several seeds. Run again, it goes on from where it stopped."""

import argparse
import json
from pathlib import Path

import jaxrl4llm
from experiments import running_sums, summary

# Each recipe as it is shipped, but for what a three-layer model and a 16-token reply require.
METHODS = {
    "grpo": [],
    "lite_ppo": [],
    "ppo": ["critic_learning_rate = 1e-3"],
    "asyppo": ["critic_learning_rate = 1e-3", "Critics.layers = 2"],
    "attention_coupled": ["attention_scores.nearest = 2"],
    "palette": [],
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/comparison"))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--pretraining-steps", type=int, default=600)
    options = parser.parse_args(argv)
    if options.seeds < 2:
        parser.error("an interval needs --seeds of 2 or more")

    out = options.out
    out.mkdir(parents=True, exist_ok=True)
    running_sums.write_data(out)
    start = running_sums.pretrain(out, options.pretraining_steps)
    curves = {
        method: [_curve(method, seed, start, options) for seed in range(options.seeds)]
        for method in options.methods
    }
    (out / "curves.json").write_text(json.dumps(curves))
    summary.plot(curves, out / "comparison.svg")
    print(summary.table(curves))


def _curve(method: str, seed: int, start: Path, options: argparse.Namespace) -> summary.Curve:
    run = jaxrl4llm.train(
        method,
        model=start,
        data=options.out / "train.jsonl",
        eval_data=options.out / "test.jsonl",
        reward="exact",
        max_new_tokens=running_sums.REPLY_TOKENS,
        steps=options.steps,
        lr=options.lr,
        seed=seed,
        eval_every=max(options.steps // 5, 1),
        save_every=0,
        bindings=[*METHODS[method], "Evaluation.examples = None"],
        out=options.out / f"{method}-{seed}",
    )
    return {result["step"]: result["reward"] for result in run.evaluations}


if __name__ == "__main__":
    main()
