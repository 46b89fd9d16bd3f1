"""Runs the real rollout source over a `FakeEngine`, and a learner that only takes time."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, cast

from jaxrl4llm.base.records import Group, Reply, Sampling, Score, Task
from jaxrl4llm.base.timeline import Timeline
from jaxrl4llm.rollout.launcher import Launcher, RolloutSpec
from jaxrl4llm.rollout.runner import Runner
from jaxrl4llm.rollout.schedule import Schedule
from jaxrl4llm.rollout.simulator.fake_engine import FakeEngine
from jaxrl4llm.rollout.simulator.workload import Cluster, Workload
from jaxrl4llm.rollout.source import RolloutSource

_SHARES = (0.5, 0.625, 0.75, 0.875, 1.0)


class EmptyTasks:
    """An endless `TaskStream` of tasks that have no content."""

    def assign(self, first: int, count: int) -> list[tuple[str, int]]:
        return [("", first + number) for number in range(count)]

    def item(self, domain: str, number: int) -> Task:
        return Task({}, (), number, domain)


class NullScorer:
    """The `Scorer` of a runner in which no domain has a reward."""

    def submit(
        self, row: Mapping[str, Any], domain: str, replies: Sequence[Future[Reply | None]]
    ) -> Future[list[Score]]:
        raise AssertionError(f"the domain {domain!r} has no reward")

    def wait(self, futures: Collection[Future[Any]], seconds: float) -> bool:
        return True


def simulate(
    schedule: Schedule, workload: Workload, cluster: Cluster, chips: int, **run: int
) -> dict[str, Any]:
    """Returns a schedule's throughput and waste, by default at the best split of the chips.

    `run` has the keywords `prompts`, `samples`, `steps` and `seed`.
    """
    schedule = replace(schedule, warm_up=0)  # What counts is the speed of a long run.
    shares: Sequence[float] = _SHARES if schedule.decodes_during_updates else [1.0]
    shares = [cluster.rollout_share] if cluster.rollout_share else shares
    counts = {min(max(round(share * chips), 1), chips) for share in shares}
    results = (_simulate(schedule, workload, cluster, chips, n, **run) for n in sorted(counts))
    return max(results, key=lambda result: result["tokens_per_second"])


def _simulate(
    schedule: Schedule,
    workload: Workload,
    cluster: Cluster,
    chips: int,
    sampling_chips: int,
    *,
    prompts: int,
    samples: int,
    steps: int,
    seed: int,
) -> dict[str, Any]:
    """Simulates one split of the chips. If all of them sample, sampling and updates take turns."""
    engine = FakeEngine(workload, cluster, sampling_chips)
    # The engine has those of a sampler's methods that the source calls on a virtual clock.
    runner = Runner(cast(Launcher, engine), NullScorer(), (), Timeline(lambda: engine.now))
    spec = RolloutSpec(Sampling(), samples, seed)
    source = RolloutSource(runner, EmptyTasks(), prompts, spec, schedule=schedule)
    speed = cluster.update_tokens_per_second * (chips - sampling_chips or chips)
    totals, ages, skipped = defaultdict[str, float](float), list[int](), warm_up_steps(schedule)
    for step in range(skipped + steps):
        source.publish({}, step)
        began, groups = engine.now, source.take()
        tokens = sum(len(turn.completion.tokens) for group in groups for turn in group.turns)
        until = engine.now + (tokens + _read_tokens(groups, workload)) / speed
        overlaps = schedule.decodes_during_updates and sampling_chips < chips
        while overlaps and engine.now < until and source.overlap():
            pass
        engine.now = max(engine.now, until) + cluster.publish_seconds
        runner.timeline.take()
        if step >= skipped:
            report = source.report()
            totals["decode_steps"] += report["decode_steps"]
            totals["discarded_tokens"] += report["discarded_tokens"]
            totals["slot_steps"] += report["decode_steps"] * (report["occupancy"] or 0)
            totals["tokens"] += tokens
            totals["seconds"] += engine.now - began
            ages += [step - turn.completion.versions[0] for g in groups for turn in g.turns]
    return {
        "chips": chips,
        "sampling_chips": sampling_chips,
        "seconds_per_step": totals["seconds"] / steps,
        "tokens_per_second": totals["tokens"] / totals["seconds"],
        "decode_steps_per_token": totals["decode_steps"] / totals["tokens"],
        "occupancy": totals["slot_steps"] / max(totals["decode_steps"], 1),
        "discarded": totals["discarded_tokens"] / (totals["discarded_tokens"] + totals["tokens"]),
        "mean_staleness": statistics.fmean(ages),
    }


def warm_up_steps(schedule: Schedule) -> int:
    """Returns the steps that fill the pipeline. They get quicker groups, so are not counted."""
    return schedule.max_age + 1 if schedule.max_age else 0


def _read_tokens(groups: Sequence[Group], workload: Workload) -> int:
    later_turns = sum(len(episode.turns) - 1 for g in groups for episode in g.trajectories)
    return len(groups) * workload.prompt_tokens + later_turns * workload.observation_tokens
