"""Schedules against the synchronous one on the real engine, and what the simulator says of each.

Usage: python -m benchmarks.schedules [environments | lengths]
"""

import random
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jaxrl4llm
from experiments.scratch import write_untrained
from jaxrl4llm import Request
from jaxrl4llm.config.build import build_run
from jaxrl4llm.rollout.launcher import RolloutSpec, SingleTurnLauncher
from jaxrl4llm.rollout.runner import Runner
from jaxrl4llm.rollout.schedule import Schedule
from jaxrl4llm.rollout.simulator.simulate import EmptyTasks, NullScorer, simulate, warm_up_steps
from jaxrl4llm.rollout.simulator.workload import Cluster, Workload
from jaxrl4llm.rollout.source import RolloutSource

_SYMBOLS = [*"abcdefghijklmnopqrstuvwxyz:", "</s>"]
_TEMPLATE = (
    "{% for m in messages %}{{ m.content }}{{ ':' if m.role == 'user' else '</s>' }}{% endfor %}"
)
_TURNS, _REPLY = 3, 6


@dataclass
class Slow:
    """An environment in which each call takes `usual` seconds, or with the chance `share`, 3."""

    usual: float
    share: float

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        self._left = _TURNS
        return "go", {}

    def step(self, action: str) -> tuple[Any, ...]:
        time.sleep(3 if random.random() < self.share else self.usual)
        self._left -= 1
        return "go", action.count("a") / _REPLY, not self._left, False, {}


def environments(model: Path, scratch: Path, usual: float, share: float) -> Iterator[str]:
    """Yields a table of whole steps' times. Every schedule may have 320 episodes and 64 slots."""
    sizes = {"prompts": 8, "samples": 8}
    bindings = ["Rollout.slots = 64", "Interaction.concurrency = 320", "Updates.row_length = 512"]
    flags = {"model": model, "max_new_tokens": _REPLY, "max_turns": _TURNS, "max_context": 48}
    flags |= {"env": lambda: Slow(usual, share), "eval_every": 0, "save_every": 0, **sizes}
    racing = [
        "Run.schedule = @Schedule()",
        "Schedule.lockstep = False",
        "Schedule.sample_factor = 2.0",
    ]
    workload = Workload(_REPLY, 0, prompt_tokens=3, turns=_TURNS, observation_tokens=4)
    workload = replace(workload, call_seconds=usual, slow_share=share, slow_seconds=3.0)
    yield f"\nCalls of {usual} s, and {share:.0%} of 3 s\n"
    yield (
        "| Schedule | Seconds a step | Speed-up | Simulated | Discarded | Mean age |\n"
        + "|---" * 6
        + "|"
    )
    for name, recipe, extra, steps in [
        ("synchronous", "starpo", [], 25),
        ("flash", "flash", ["Schedule.warm_up = 0"], 60),
        ("synchronous, with twice the environments", "starpo", racing, 25),
    ]:
        schedule = build_run([recipe], {}, extra)[0].schedule or Schedule(lockstep=False)
        skipped, out = 1 + warm_up_steps(schedule), scratch / f"{name}-{share}"
        options = flags | {"steps": skipped + steps, "bindings": [*bindings, *extra], "out": out}
        metrics = jaxrl4llm.train("starpo", recipe, **options).metrics[skipped:]
        seconds = _total(metrics, "seconds") / steps
        if name == "synchronous":
            baseline, cluster = seconds, _calibrated(metrics)
        guess = simulate(schedule, workload, cluster, 1, **sizes, steps=200, seed=0)
        if name == "synchronous":
            guessed = guess["seconds_per_step"]
        ratios = f"{baseline / seconds:.2f} | {guessed / guess['seconds_per_step']:.2f}"
        age = _total(metrics, "mean_staleness") / steps
        cells = f"{seconds:.2f} | {ratios} | {_discarded(metrics):.0%} | {age:.1f}"
        yield f"| {name} | {cells} |"


def _calibrated(metrics: list[dict[str, Any]]) -> Cluster:
    """Returns the synchronous run's costs, taking half of its decoding time for prefill."""
    decoding = sum(step["waited_seconds"]["decoding"] for step in metrics)
    return Cluster(
        slots_per_chip=64,
        decode_seconds=decoding / 2 / _total(metrics, "decode_steps"),
        prefill_tokens_per_second=_total(metrics, "prefill_tokens") / (decoding / 2),
        update_tokens_per_second=2 * _total(metrics, "tokens") / _total(metrics, "update_seconds"),
        publish_seconds=_total(metrics, "publish_seconds") / len(metrics),
        rollout_share=1.0,
    )


def lengths(model: Path, sigma: float, prompts: int, slots: int) -> Iterator[str]:
    """Yields a table of the real sampler's decode steps, on replies of random budgets."""
    policy, samples, steps = jaxrl4llm.load(model), 8, 10
    workload, sampling = (
        Workload(median=15.0, sigma=sigma, prompt_tokens=1),
        jaxrl4llm.Sampling(240),
    )
    policy.model.tokenizer.stop_ids = ()
    rollout = jaxrl4llm.Rollout(slots, tokens_per_dispatch=1)
    cluster = Cluster(slots_per_chip=slots, tokens_per_dispatch=1)

    class Prompts(EmptyTasks):
        """Tasks whose prompt is one letter."""

        def item(self, domain: str, number: int) -> jaxrl4llm.Task:
            return jaxrl4llm.Task({}, (number % 26,))

    def budgeted(request: Request) -> Request:
        ((length, _),) = workload.episode(0, *request.id[:2])
        return replace(request, sampling=jaxrl4llm.Sampling(length))

    yield f"\nLengths with sigma {sigma}, {prompts} x {samples} replies and {slots} slots\n"
    yield (
        "| Schedule | Decode steps for 1,000 trained tokens | Fewer by | Simulated | Discarded |\n"
        + "|---" * 5
        + "|"
    )
    for name in ("grpo", "rollpacker", "april"):
        schedule = build_run([name], {})[0].schedule or Schedule()
        schedule = replace(schedule, interrupt=False)
        sampler = jaxrl4llm.Sampler(
            policy.model, replies=slots, prompt_length=1, max_new_tokens=240, rollout=rollout
        )
        runner = Runner(SingleTurnLauncher(sampler, lambda tokens: ""), NullScorer(), ())
        spec = RolloutSpec(sampling, samples, 0, edit=budgeted)
        source, metrics = RolloutSource(runner, Prompts(), prompts, spec, schedule=schedule), []
        for step in range(warm_up_steps(schedule) + steps):
            source.publish(policy.params, step)
            tokens = sum(len(turn.completion.tokens) for g in source.take() for turn in g.turns)
            metrics.append(source.report() | {"tokens": tokens})
        metrics = metrics[-steps:]
        cost = _total(metrics, "decode_steps") / _total(metrics, "tokens")
        run = {"prompts": prompts, "samples": samples, "steps": 50, "seed": 1}
        guess = simulate(schedule, workload, cluster, 1, **run)["decode_steps_per_token"]
        if name == "grpo":
            name, baseline, guessed = "synchronous", cost, guess
        cells = f"{1000 * cost:.2f} | {baseline / cost:.2f} | {guessed / guess:.2f}"
        yield f"| {name} | {cells} | {_discarded(metrics):.0%} |"


def _total(metrics: list[dict[str, Any]], name: str) -> float:
    return float(sum(step[name] for step in metrics))


def _discarded(metrics: list[dict[str, Any]]) -> float:
    wasted = _total(metrics, "discarded_tokens")
    return wasted / (wasted + _total(metrics, "tokens"))


def main(parts: list[str]) -> None:
    with tempfile.TemporaryDirectory() as name:
        small = {"hidden_size": 32, "num_hidden_layers": 2, "max_position_embeddings": 256}
        write_untrained(scratch := Path(name), _SYMBOLS, _TEMPLATE, **small)
        model = scratch / "untrained"
        tables = {
            "environments": [
                environments(model, scratch, 0.05, 0.05),
                environments(model, scratch, 0, 0),
            ],
            "lengths": [lengths(model, 1.0, 128, 2048), lengths(model, 0.0, 16, 128)],
        }
        for table in (table for part in parts or tables for table in tables[part]):
            for line in table:
                print(line, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
