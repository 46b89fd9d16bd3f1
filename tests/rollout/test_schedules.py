"""Schedules on the real engine and learner."""

import json
import random
import shutil
import threading
import time
from dataclasses import replace
from unittest import mock

import jax
import numpy as np
import pytest

import jaxrl4llm
from jaxrl4llm import (
    BatchShape,
    Group,
    Request,
    Rollout,
    Sampler,
    Sampling,
    UsageError,
    collate,
    rewards,
)
from jaxrl4llm.api import check
from jaxrl4llm.checkpoint.store import read_progress
from jaxrl4llm.config.build import build_run
from jaxrl4llm.learner.streaming import PartialStep, streaming_obstacle
from jaxrl4llm.rewards.coding import reward as coding
from jaxrl4llm.rewards.coding.timeouts import AdaptiveTimeouts
from jaxrl4llm.rollout.pools.elastic import ElasticSampler
from jaxrl4llm.rollout.pools.router import PoolRouter
from jaxrl4llm.rollout.source import RolloutSource
from tests.reference.unpacked import unpacked_logp
from tests.support import SHORT_ROWS
from tests.support.comparing import assert_trees_close, assert_trees_identical, without_timing
from tests.support.files import read_lines
from tests.support.learners import learner, random_groups
from tests.support.marks import needs_sandbox
from tests.support.reward_scores import values
from tests.support.steps import compilations_by_step
from tests.support.toy_envs import Signals

REQUESTS = [
    Request(
        (prompt_id, sample, 0),
        tuple(range(10 * prompt_id, 10 * prompt_id + 9)),
        Sampling(budget),
        tag="t",
    )
    for prompt_id, budgets in enumerate([(40, 3, 9), (5, 40, 2), (4, 6, 21)])
    for sample, budget in enumerate(budgets)
]
# Replies then stop at lengths of their own.
RAGGED = [SHORT_ROWS, f"Sampling.stop_ids = {list(range(14))}", "Rollout.tokens_per_dispatch = 2"]
# So that a run of a few steps has stale samples.
AHEAD = [*RAGGED, "Schedule.warm_up = 0"]


def sampler_for(policy, slots):
    sizes = {"replies": slots, "prompt_length": 9, "max_new_tokens": 40, "resumes": True}
    return Sampler(policy.model, **sizes, rollout=Rollout(slots, 4))


def sample_all(sampler, policy, requests=REQUESTS, between=lambda: None):
    sampler.set_params(policy.params, 0)
    for request in requests:
        sampler.submit(request)
    ended = []
    while sampler.busy:
        ended += sampler.step()
        between()
    return sorted(ended, key=lambda completion: completion.request.id)


@pytest.fixture(scope="module")
def unbroken(policy):
    return sample_all(sampler_for(policy, 8), policy)


def assert_same_replies(got, want):
    assert [(reply.tokens, reply.finish) for reply in got] == [
        (reply.tokens, reply.finish) for reply in want
    ]
    logp = [np.concatenate([reply.logp for reply in replies]) for replies in (got, want)]
    np.testing.assert_allclose(*logp, atol=1e-4)


@pytest.mark.slow
def test_an_interrupted_reply_equals_an_unbroken_one(policy, unbroken):
    sampler = sampler_for(policy, 8)
    assert_same_replies(sample_all(sampler, policy, between=sampler.interrupt), unbroken)
    assert sampler.counters["prefilled"] > 100 and sampler._state is None


@pytest.mark.slow
def test_each_token_has_the_probability_that_its_own_version_gave_it(policy, unbroken):
    sampler, weights = sampler_for(policy, 8), [policy.params]
    weights.append(jax.tree.map(lambda leaf: 1.1 * leaf, policy.params))
    sampler.set_params(weights[0], 0)
    sampler.submit(max(unbroken, key=lambda reply: len(reply.tokens)).request)
    assert not sampler.step()
    sampler.interrupt()
    sampler.set_params(weights[1], 1)
    while not (ended := sampler.step()):
        pass
    batch = collate([Group.of(ended, [0.0])])
    by_version = [unpacked_logp(policy.model.decoder, params, batch) for params in weights]
    assert ended[0].versions == (0,) * 4 + (1,) * (len(ended[0].tokens) - 4)
    wanted = np.where(batch.versions, by_version[1], by_version[0]) * batch.mask
    np.testing.assert_allclose(batch.behavior_logp, wanted, atol=1e-4)


@pytest.mark.slow
def test_a_new_episode_inherits_no_cache_from_older_weights(policy):
    sizes = {"replies": 2, "episodes": 2, "prompt_length": 80, "max_new_tokens": 4}
    sampler, newer = Sampler(policy.model, **sizes), jax.tree.map(lambda x: 1.1 * x, policy.params)
    old = Request((0, 0, 0), tuple(range(70)), Sampling(4), goes_on=True)
    (first,) = sample_all(sampler, policy, [old])
    sampler.set_params(newer, 1)
    going_on = replace(old, id=(0, 0, 1), prompt=(*old.prompt, *first.tokens, 1))
    _, new = sampler.complete([going_on, Request((1, 0, 0), (*old.prompt, 7), Sampling(4))])
    batch = collate([Group.of([new], [0.0])])
    wanted = unpacked_logp(policy.model.decoder, newer, batch) * batch.mask
    np.testing.assert_allclose(batch.behavior_logp, wanted, atol=1e-4)


@pytest.mark.slow
def test_layouts_follow_the_load_and_change_no_reply(policy, unbroken):
    small, large = sampler_for(policy, 2), sampler_for(policy, 8)
    elastic = ElasticSampler([large, small])
    assert_same_replies(sample_all(elastic, policy), unbroken)
    assert elastic.counters["moved_requests"] == 2 and small._params is large._params
    assert small.counters["decode_steps"] > 0 and large.counters["decode_steps"] < 30


def test_pools_take_the_tasks_that_suit_them_and_change_no_reply(policy, unbroken):
    parts = {"prefill": sampler_for(policy, 2), "decode": sampler_for(policy, 8)}
    pools = PoolRouter(parts, prefill_ratio=2, lockstep=False)
    assert_same_replies(sample_all(pools, policy), unbroken)
    # By its budget, only the last group reads twice what it may sample.
    counts = [sum(len(reply.tokens) for reply in part) for part in (unbroken[6:], unbroken[:6])]
    assert [pool.counters["decoded"] for pool in parts.values()] == counts
    # What the domain has been seen to do then replaces the budget.
    sample_all(pools, policy, REQUESTS[6:])
    assert [pool.counters["decoded"] for pool in parts.values()] == [counts[0], sum(counts)]
    assert not pools._assigned and not pools._lengths


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "bindings"),
    [("grpo", ["kl_penalty.coef = 0.1"]), ("dapo", []), ("dr_grpo", []), ("raft", []), ("dpo", [])],
)
def test_a_streamed_gradient_equals_the_one_shot_gradient(policy, recipe, bindings):
    run, groups = build_run([recipe], {}, bindings)[0], random_groups()
    assert streaming_obstacle(run.algorithm, run.updates) is None
    trainer, shape = learner(policy.model, run.algorithm), BatchShape(4, 20, 24, 40)
    reference = jax.tree.map(lambda leaf: 0.9 * leaf, policy.params)
    whole, once = trainer.update(
        trainer.init(policy.params), collate(groups, shape), reference=reference
    )
    for parts in ([[2], [0, 3, 1]], [[3, 0], [1], [2]]):
        state, partial_step = trainer.init(policy.params), PartialStep()
        for part in parts:
            batch = collate([groups[number] for number in part], shape)
            trainer.accumulate(state, batch, partial_step, reference=reference)
        state, metrics = trainer.finish(state, partial_step)
        assert_trees_close(state.params, whole.params, atol=1e-5)
        assert metrics == pytest.approx(once, rel=1e-4, abs=1e-6) and once["grad_norm"] > 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "bindings", "reason"),
    [
        ("lite_ppo", [], "compares groups"),
        ("reinforce_pp", [], "compares groups"),
        ("rebn", [], "compares groups"),
        ("starpo", ["keep_varied.share = 0.5"], "compares groups"),
        ("rloo", ["kl_in_reward.coef = 0.1", "kl_in_reward.target = 0.1"], "compares groups"),
        ("ppo", [], "critics"),
        ("grpo", ["Updates.epochs = 2"], "several updates"),
    ],
)
def test_what_needs_the_whole_batch_is_not_streamed(recipe, bindings, reason):
    run = build_run([recipe], {}, bindings)[0]
    assert reason in streaming_obstacle(run.algorithm, run.updates)


@pytest.mark.slow
def test_the_correction_without_its_clip_is_decoupled_ppo_and_is_never_made_twice(policy):
    batch = collate(random_groups())
    stale = learner(policy.model).logp(policy.params, batch) + np.linspace(
        -1, 1, 40, dtype=np.float32
    )

    def updated(*recipes, bindings=()):
        run = build_run(recipes, {}, ["Algorithm.weights = @token_mean()", *bindings])[0]
        trainer = learner(policy.model, run.algorithm)
        return trainer.update(trainer.init(policy.params), replace(batch, behavior_logp=stale))

    wanted, plain = updated("decoupled_ppo"), updated("grpo")
    unclipped = updated("flash", "grpo", bindings=["importance_weights.clip = None"])
    for state, _ in (unclipped, updated("decoupled_ppo", "april")):
        assert_trees_close(state.params, wanted[0].params)
    assert 0.1 < updated("flash", "grpo")[1]["mismatch_clipped"] < 0.9
    assert abs(wanted[1]["grad_norm"] / plain[1]["grad_norm"] - 1) > 0.01


@pytest.mark.slow
def test_age_0_and_factor_1_reproduce_the_synchronous_run(flags, finished, tmp_path):
    bindings = ["Schedule.max_age = 0", "Algorithm.correction = None"]
    run = jaxrl4llm.train("flash", **flags, bindings=bindings, out=tmp_path)
    assert_trees_identical(run.params, finished.params)
    assert run.evaluations == finished.evaluations
    for step, plain in zip(
        without_timing(run.metrics), without_timing(finished.metrics), strict=True
    ):
        assert step.items() >= plain.items()


@pytest.mark.learning
@pytest.mark.parametrize("recipe", ["flash", "areal", "april", "rollpacker", "disaggregated"])
def test_a_tiny_model_learns_within_the_age_bound(flags, tmp_path, recipe):
    changes = {"steps": 50, "eval_every": 25, "save_every": 0, "prompts": 4, "lr": 0.006}
    with compilations_by_step() as (on_log, compiled):
        run = jaxrl4llm.train(
            recipe, **flags | changes, bindings=RAGGED, out=tmp_path, on_log=on_log
        )
    assert run.evaluations[0]["reward"] < 0.3 and run.evaluations[-1]["reward"] > 0.7
    ages, last = [step["staleness"] for step in run.metrics], run.metrics[-1]["prompts"]
    assert (
        max(ages) == 0 if recipe == "rollpacker" else 0 < max(ages) <= 4 + 4 * (recipe == "april")
    )
    assert (
        last["trained"] == 200 == last["drawn"] - last["pending"] and compiled[15] == compiled[-1]
    )
    events = json.loads((tmp_path / "timeline.json").read_text())
    spans = [event for event in events if event["ph"] == "X"]
    updating = sum(span["dur"] for span in spans if span["name"] == "update") / 1e6
    assert updating == pytest.approx(sum(step["update_seconds"] for step in run.metrics), abs=0.001)
    assert {"rollout", "decoding", "publish", "evaluation"} <= {span["name"] for span in spans}
    phases = [event["ph"] for event in events]
    assert phases.count("b") == phases.count("e") >= 200


def erratic(completion):
    time.sleep(random.random() / 200)
    return sum(character.islower() for character in completion) // 2


class Erratic(Signals):
    def step(self, action):
        time.sleep(random.random() / 200)
        return super().step(action)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipes", "changes"),
    [
        (["dapo", "flash"], {"reward": erratic}),
        (["gigpo", "areal"], {"env": Erratic, "reward": None, "max_context": 64, "max_turns": 3}),
    ],
    ids=["filtered", "episodes"],
)
def test_lockstep_repeats_whatever_the_timing(flags, tmp_path, recipes, changes):
    bindings = [*AHEAD, "Schedule.lockstep = True", "Schedule.sample_factor = 1.5"]
    first, other = (
        jaxrl4llm.train(*recipes, **flags | changes, bindings=bindings, out=tmp_path / name)
        for name in "ab"
    )
    assert_trees_identical(first.params, other.params)
    assert without_timing(first.metrics) == without_timing(other.metrics)
    assert (
        max(step["staleness"] for step in first.metrics) > 0 < first.metrics[0]["discarded_tokens"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["rollpacker", "flash"])
def test_a_resumed_run_trains_on_each_prompt_once(flags, tmp_path, recipe):
    options = flags | {"prompts": 4, "steps": 6, "eval_every": 0, "out": tmp_path}
    bindings = [*AHEAD, "Run.keep_checkpoints = 3"]
    first = jaxrl4llm.train(recipe, **options, bindings=bindings)
    for step in "46":
        shutil.rmtree(tmp_path / "checkpoints" / step)
    resumed = jaxrl4llm.train(recipe, **options, bindings=bindings)
    prompt_ids = [
        line["id"][0] for file in (tmp_path / "samples").iterdir() for line in read_lines(file)
    ]
    progress = read_progress(tmp_path / "checkpoints/6")["source"]
    pending = [job[0] for job in progress["started"] + progress["late"]]
    assert sorted(prompt_ids[::4] + pending) == list(range(resumed.metrics[-1]["prompts"]["drawn"]))
    if recipe == "rollpacker":
        assert [step["long_round"] for step in resumed.metrics] == [False] * 4 + [True, False]
        assert_trees_identical(resumed.params, first.params)


@pytest.mark.slow
def test_freed_devices_stream_the_same_gradient(flags, tmp_path, capsys):
    options = flags | {"mesh": "devices=0; rollout: devices=0-1", "prompts": 8, "steps": 2}
    options |= {"eval_every": 0, "lr": None, "max_new_tokens": 40}
    bindings = [*RAGGED, "Updates.optimizer = @optax.sgd()", "optax.sgd.learning_rate = 0.1"]
    bindings.append("Schedule.layouts = ['devices=1,slots=50%']")
    streamed, once = (
        jaxrl4llm.train(
            "rollpacker",
            **options,
            bindings=[*bindings, f"Schedule.stream = {on}"],
            out=tmp_path / str(on),
        )
        for on in (True, False)
    )
    assert all(step["streamed_groups"] and step["moved_requests"] for step in streamed.metrics)
    assert_trees_close(streamed.params, once.params)
    assert "Stream training is off" not in capsys.readouterr().err
    notices = "\n".join(check("lite_ppo", "rollpacker", **flags))
    assert "Stream training is off, since the algorithm's credit" in notices
    assert "as layout slots=25%" in notices


@pytest.mark.slow
def test_decoding_goes_on_while_the_learner_has_not_answered(flags, tmp_path):
    sources, overlap = [], RolloutSource.overlap

    def noted(self):
        sources.append(self.sampler.counters["decoded"])
        return overlap(self)

    options = flags | {"mesh": "devices=0; rollout: devices=1", "steps": 2, "eval_every": 0}
    with (
        mock.patch("jaxrl4llm.sharding.waiting.is_ready", lambda tree: False),
        mock.patch.object(RolloutSource, "overlap", noted),
    ):
        bindings = [*AHEAD, "Rollout.slots = 4", "Run.reward = 'last_number'"]
        run = jaxrl4llm.train("flash", **options, bindings=bindings, out=tmp_path)
    assert sources[-1] > sources[0] and run.metrics[1]["waited_seconds"]["decoding"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("error", [RuntimeError("the device is lost"), KeyboardInterrupt()])
def test_what_stops_the_sampler_reaches_the_caller_and_leaves_no_thread(flags, tmp_path, error):
    def failing(self, step=Sampler.step):
        if (tmp_path / "samples/000002.jsonl").exists():
            raise error
        return step(self)

    before, options = set(threading.enumerate()), flags | {"prompts": 4, "steps": 50, "lr": 0.006}
    with mock.patch.object(Sampler, "step", failing), pytest.raises(type(error)) as raised:
        jaxrl4llm.train("flash", **options, bindings=AHEAD, out=tmp_path)
    assert raised.value is error and len(read_lines(tmp_path / "metrics.jsonl")) < 8
    # The process has one event loop, which later runs use too.
    for thread in set(threading.enumerate()) - before:
        if thread.name != "jaxrl4llm-events":
            thread.join(5)
            assert not thread.is_alive(), thread.name


def test_time_limits_follow_the_slowest_right_program():
    anchors = AdaptiveTimeouts()
    anchors.note("abc", [0.1, 4, 100])
    anchors.note("b", [1])
    assert [anchors.limit(test, 30) for test in "abcd"] == [2, 6, 30, 30]


@needs_sandbox
def test_only_a_right_program_shortens_a_tests_limit(monkeypatch):
    limits, passes = [], coding._passes
    monkeypatch.setattr(coding, "_TIMEOUTS", AdaptiveTimeouts())
    monkeypatch.setattr(coding, "_passes", lambda *a: limits.append(a[2].seconds) or passes(*a))
    row = {"tests": [{"input": "", "output": "1"}]}
    for text, reward in (("print(2)", 0), ("print(1)", 1), ("print(2)", 0)):
        assert values("code(seconds=30)", [text], row, adaptive_timeouts=True) == [reward]
    assert rewards.code("print(1)", **row, seconds=30) == 1
    assert limits[:2] == [30, 30] and limits[2] < 30 == limits[3]


@pytest.mark.parametrize(
    ("recipes", "changes", "message"),
    [
        (["rollpacker", "flash"], {}, "name one schedule"),
        (["sft", "april"], {}, "reads replies from its data"),
        (["flash"], {"bindings": "Schedule.prompt_factor = 0.5"}, "set it to 1 or more"),
        (["rollpacker"], {"pools": {"a": ""}}, "pools have fixed shapes"),
        (["april"], {"pools": {"a": "http://127.0.0.1:1"}}, "cannot be kept in lockstep"),
        (["flash"], {"pools": {"a": "http://me:key@127.0.0.1:1"}}, "with no key in it"),
        (["flash"], {"pools": {"a": "localhost:1"}}, "write http://localhost:1"),
        (["flash"], {"pools": {"a": "device=1"}}, "unknown mesh axis"),
        (["flash"], {"pools": {"a": "devices=9"}}, "names device 9"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused(flags, tmp_path, recipes, changes, message):
    with pytest.raises(UsageError, match=message):
        jaxrl4llm.train(*recipes, **flags | changes, out=tmp_path / "run")
    assert not (tmp_path / "run/run.json").exists()


def test_a_schedules_correction_reports_the_share_that_it_capped(policy):
    batch = collate(random_groups())
    gap = np.linspace(-1, 1, 40, dtype=np.float32) * np.ones_like(batch.behavior_logp)
    stale = learner(policy.model).logp(policy.params, batch) - gap
    run = build_run(["flash"], {}, ["Algorithm.weights = @token_mean()"])[0]
    trainer = learner(policy.model, run.algorithm)
    _, metrics = trainer.update(trainer.init(policy.params), replace(batch, behavior_logp=stale))
    assert metrics["mismatch_capped"] == pytest.approx(np.mean(gap[batch.mask] > np.log(2)))
