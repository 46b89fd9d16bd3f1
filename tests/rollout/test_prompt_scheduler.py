"""The scheduler on a virtual clock: its promises under any settings, and its simulation."""

import json
import zlib
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrl4llm import Sampling
from jaxrl4llm.base.errors import Interrupted
from jaxrl4llm.base.timeline import Timeline
from jaxrl4llm.cli.main import main
from jaxrl4llm.data.shuffling import DomainMixture, Epochs
from jaxrl4llm.rollout.launcher import EpisodeResult, RolloutSpec
from jaxrl4llm.rollout.runner import Runner
from jaxrl4llm.rollout.schedule import Schedule
from jaxrl4llm.rollout.simulator.fake_engine import FakeEngine
from jaxrl4llm.rollout.simulator.simulate import EmptyTasks, NullScorer, simulate
from jaxrl4llm.rollout.simulator.workload import Cluster, Workload
from jaxrl4llm.rollout.source import DynamicSampling, RolloutSource

ROLLPACKER = Schedule(prompt_factor=1.25, sample_factor=1.25, late="defer")
FLASH = Schedule(max_age=4, overlap=True, lockstep=False, interrupt=False)
SHORT = Workload(median=20.0)

schedules = st.builds(
    Schedule,
    max_age=st.integers(0, 4),
    prompt_factor=st.sampled_from([None, 1.0, 1.25, 2.0, 7.0]),
    sample_factor=st.sampled_from([1.0, 1.5]),
    late=st.sampled_from(["wait", "defer", "drop"]),
    overlap=st.booleans(),
    interrupt=st.booleans(),
    lockstep=st.booleans(),
    warm_up=st.integers(0, 3),
)
workloads = st.builds(
    Workload,
    median=st.just(20.0),
    sigma=st.sampled_from([0.0, 1.0, 3.0]),
    turns=st.integers(1, 3),
    call_seconds=st.sampled_from([0.0, 0.1]),
    slow_share=st.sampled_from([0.0, 0.2]),
    slow_seconds=st.just(30.0),
)


def chance(*facts):
    return zlib.crc32(repr(facts).encode()) / 2**32


class Flaky(FakeEngine):
    """An engine on which a share of the episodes fail. It counts every token that it samples."""

    failing = sampled = 0

    def pump(self, seconds, lockstep):
        ended = super().pump(seconds, lockstep)
        self.sampled += sum(result.tokens for result in ended.values())
        return {
            episode_id: EpisodeResult(replace(result.trajectory, end="error"))
            if chance(episode_id) < self.failing
            else result
            for episode_id, result in ended.items()
        }

    def cancel(self, episode_id):
        self.sampled += (tokens := super().cancel(episode_id))
        return tokens


def source_of(schedule, workload=SHORT, prompts=4, samples=2, slots=64, keep=None, seed=0):
    engine = Flaky(workload, Cluster(slots_per_chip=slots), 1)
    tasks = {name: [EmptyTasks().item(name, number) for number in range(2000)] for name in "ab"}
    streams = {name: Epochs(each, seed=0, shuffle=False) for name, each in tasks.items()}
    runner = Runner(engine, NullScorer(), (), Timeline(lambda: engine.now))
    spec, stream = RolloutSpec(Sampling(), samples, seed), DomainMixture(streams, {"a": 3, "b": 1})
    return RolloutSource(
        runner, stream, prompts, spec, schedule=schedule, dynamic_sampling=DynamicSampling(keep, 2)
    )


def take(source, step, most_polls=20_000, error=AssertionError):
    polls = iter(range(most_polls))

    def poll(done):
        if next(polls, None) is None:
            raise error

    source.publish({}, step)
    return source.take(poll)


@pytest.mark.slow
@settings(max_examples=150)
@given(
    schedules,
    workloads,
    st.integers(1, 5),
    st.sampled_from([1, 3, 200]),
    st.sampled_from([0.0, 0.4, 1.0]),
    st.sampled_from([0.0, 0.3]),
    st.lists(st.sampled_from(["step"] * 4 + ["save", "kill", "stop"]), min_size=10, max_size=16),
    st.integers(0, 99),
)
def test_every_prompt_is_accounted_for_once_and_none_is_too_old(
    schedule, workload, prompts, slots, filtered, failing, events, seed
):
    def start():
        keep = (lambda group: chance(seed, group.prompt_id) >= filtered) if filtered else None
        source = source_of(schedule, workload, prompts, 2, slots, keep, seed)
        source.sampler.failing = failing
        return source

    source, steps = start(), []
    saved = json.dumps(source.state()), []
    for event in events:
        before = source.state()
        if event == "save":
            saved = json.dumps(before), list(steps)
        elif event == "kill":
            (source := start()).restore(json.loads(saved[0]))
            steps = list(saved[1])
        else:
            try:
                stopping = {"most_polls": 3, "error": Interrupted} if event == "stop" else {}
                steps.append(take(source, len(steps), **stopping))
            except Interrupted:
                source.restore(before)
                continue
            for _ in range(20 if schedule.decodes_during_updates else 0):
                source.overlap()
        state, counts = source.state(), source.scheduler.counts()
        trained = [group for groups in steps for group in groups if group.kept]
        pending = [tuple(job) for job in state["started"] + state["late"]]
        alive = [
            (group.prompt_id, group.task.domain, group.task.index) for group in trained
        ] + pending
        assert len({job[0] for job in alive}) == len({job[1:] for job in alive}) == len(alive)
        assert (counts["trained"], counts["pending"]) == (len(trained), len(pending))
        missing = set(range(counts["drawn"])) - {job[0] for job in alive}
        assert len(missing) == sum(counts["dropped"].values())
        if schedule.late != "drop":
            assert all(chance(seed, prompt_id) < filtered for prompt_id in missing)
        assert len(source.scheduler.in_flight) <= schedule.prompts_in_flight(prompts)
    for step, groups in enumerate(steps):
        kept = [group for group in groups if group.kept]
        assert len(kept) == prompts or (filtered and len(kept) < prompts)
        assert all(sum(bool(e.turns) for e in group.trajectories) == 2 for group in kept)
        versions = [v for group in kept for turn in group.turns for v in turn.completion.versions]
        assert all(0 <= step - version <= schedule.max_age for version in versions)


@given(schedules, workloads, st.sampled_from([0.0, 0.3]))
def test_every_token_is_in_a_group_or_counted_as_discarded(schedule, workload, failing):
    source = source_of(schedule, workload)
    source.sampler.failing = failing
    turns = [turn for step in range(6) for group in take(source, step) for turn in group.turns]
    source.runner.abort(*source.scheduler.in_flight)
    kept = sum(len(turn.completion.tokens) for turn in turns)
    assert kept + source.runner.discarded == source.sampler.sampled


@given(workloads, st.integers(1, 4), st.sampled_from([2, 200]))
def test_waiting_without_spares_throws_nothing_away(workload, age, slots):
    source = source_of(replace(FLASH, max_age=age), workload, slots=slots)
    domains = Counter(group.task.domain for step in range(20) for group in take(source, step))
    assert source.runner.discarded == 0 and not source.state()["late"]
    assert abs(domains["b"] - 20) <= age * 3


@pytest.mark.parametrize("factor", [None, 1.0, 1.25])
def test_the_smallest_batch_with_no_age_makes_progress(factor):
    schedule = replace(FLASH, max_age=0, prompt_factor=factor)
    source = source_of(schedule, prompts=1, samples=1, slots=1)
    for step in range(5):
        (group,) = take(source, step)
        assert {v for turn in group.turns for v in turn.completion.versions} == {step}


def test_a_warm_up_allows_one_more_step_of_staleness_at_a_time():
    source, ages = source_of(replace(FLASH, max_age=2, warm_up=3), Workload(20.0, 0.0)), []
    for step in range(13):
        turns = [turn for group in take(source, step) for turn in group.turns]
        ages.append(step - min(turn.completion.versions[0] for turn in turns))
        while source.overlap():
            pass
    # Prompts that start during step 3 are the first to be trained on a step later.
    assert ages == [0] * 4 + [1] * 4 + [2] * 5


def test_four_short_rounds_fill_a_long_one_with_the_slowest_prompts():
    source, rounds = source_of(replace(ROLLPACKER, sample_factor=1.0), prompts=8), []
    for step in range(5):
        rounds.append(
            ([group.prompt_id for group in take(source, step)], source.report()["long_round"])
        )
    assert [is_long for _, is_long in rounds] == [False] * 4 + [True]
    assert sorted(prompt_id for prompt_ids, _ in rounds for prompt_id in prompt_ids) == list(
        range(40)
    )

    def dispatches(prompt_id):
        return (max(SHORT.episode(0, prompt_id, sample)[0][0] for sample in range(2)) + 14) // 16

    for number, (prompt_ids, _) in enumerate(rounds[:4]):
        deferred = set(range(10 * number, 10 * number + 10)) - set(prompt_ids)
        assert min(map(dispatches, deferred)) >= max(map(dispatches, prompt_ids))


@pytest.mark.parametrize(
    ("passing", "sampled", "kept"),
    [
        # The second round is all of domain a, which lacks two. Its third success is surplus.
        ({0, 3, 4, 6, 7}, "aaab" + "aaaa", [0, 3, 4, 6]),
        ({0, 1, 2}, "aaab" + "bbbb" + "bbbb", [0, 1, 2]),
        ({0, 1, 2, 3}, "aaab", [0, 1, 2, 3]),
    ],
    ids=["surplus", "shortfall", "enough"],
)
def test_without_a_schedule_a_step_refills_in_whole_rounds(passing, sampled, kept):
    source = source_of(None, keep=lambda group: group.prompt_id in passing)
    groups = take(source, 0)
    assert "".join(group.task.domain for group in groups) == sampled
    assert [group.prompt_id for group in groups if group.kept] == kept
    assert source.runner.discarded == 0 and not {"prompts", "long_round"} & source.report().keys()


def test_a_state_with_only_its_counts_restores_a_run_without_a_schedule():
    source = source_of(None)
    source.restore({"seats": 4, "drawn": {"a": 7, "b": 1}})
    taken = [(g.prompt_id, g.task.domain, g.task.index) for g in take(source, 1)]
    assert taken == [(8, "a", 7), (9, "a", 8), (10, "a", 9), (11, "b", 1)]
    assert source.state() == {"seats": 8, "drawn": {"a": 10, "b": 2}}


def test_a_spare_environment_outruns_one_that_hangs():
    class OneHangs(Workload):
        def episode(self, seed, prompt_id, sample):
            return [(5, 1e6 if sample == prompt_id % 3 else 0)]

    source = source_of(Schedule(sample_factor=1.5, lockstep=False), OneHangs())
    assert [len(group.rewards) for group in take(source, 0)] == [2] * 4
    assert source.sampler.now < 1 and source.runner.discarded == 4 * 5


def test_the_simulation_adds_up_its_costs():
    even = Workload(median=101.0, sigma=0.0, prompt_tokens=50)
    costs = {"prefill_tokens_per_second": 10.0, "update_tokens_per_second": 100.0}
    cluster = Cluster(slots_per_chip=8, decode_seconds=0.5, publish_seconds=3.0, **costs)
    run = {"prompts": 4, "samples": 4, "steps": 8, "seed": 0}
    # One chip decodes in two waves, and a reply's first token comes from the prefill.
    sampling, learning = 4 * 50 / 10 + 2 * 100 * 0.5, (16 * 101 + 4 * 50) / 100
    in_turn = simulate(Schedule(), even, cluster, 1, **run)
    assert in_turn["seconds_per_step"] == pytest.approx(sampling + learning + 3)
    assert (in_turn["occupancy"], in_turn["discarded"], in_turn["mean_staleness"]) == (1, 0, 0)
    apart = simulate(FLASH, even, replace(cluster, rollout_share=0.5), 2, **run)
    assert apart["seconds_per_step"] == pytest.approx(sampling + 3, rel=0.02)


def test_the_command_simulates_a_runs_own_lengths(finished, capsys):
    small = ["--prompts", "4", "--samples", "4", "--steps", "5", "--chips", "1"]
    assert main(["simulate", "april", *small, "--lengths", str(finished.path), "--json"]) == 0
    plain, april = map(json.loads, capsys.readouterr().out.splitlines())
    mean = sum(step["reply_length"] for step in finished.metrics) / len(finished.metrics)
    assert plain["tokens_per_second"] * plain["seconds_per_step"] == pytest.approx(
        16 * mean, rel=0.1
    )
    assert (plain["speed_up"], april["schedule"]) == (1, "april")
    assert main(["simulate", *small, "-b", "Workload.median=9", "-b", "Schedule.late='drop'"]) == 0
    assert capsys.readouterr().out.startswith("Simulated")
    for arguments, message in [
        (["-b", "Workload.sigm=1"], "Did you mean 'Workload.sigma'"),
        (["-b", "Cluster.slots_per_chip=0"], "set it to 1 or more"),
        (["grpo"], "sets no Run.schedule"),
        (["--lengths", "nowhere"], "has no samples"),
    ]:
        assert main(["simulate", *arguments]) == 2 and message in capsys.readouterr().err
