"""The sampler on the real engine: what it samples, shares, preempts and compiles."""

import functools
import gc
import weakref
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest

import jaxrl4llm
from jaxrl4llm import Group, Request, Rollout, Sampler, Sampling, UsageError, collate
from jaxrl4llm.algorithms import rewards_to_go
from jaxrl4llm.models.paged.backend import KernelChoice
from jaxrl4llm.models.paged.kernel import NULL_PAGE
from jaxrl4llm.models.paged.plain import PlainKernel
from jaxrl4llm.models.quantization import Quantization
from jaxrl4llm.rollout.engine import engine as engine_module
from jaxrl4llm.rollout.engine.engine import Engine, clear_program_cache
from jaxrl4llm.rollout.engine.token_sampling import settings_for
from tests.accelerator import only_on_cpu
from tests.reference.unpacked import unpacked_logp
from tests.support import ONE_DEVICE, tiny
from tests.support.learners import learner, mesh_for
from tests.support.lowering import compilations

# On either side of a page, which has 64 tokens.
PROMPTS = [
    tuple(np.random.default_rng(n).integers(0, 256, n).tolist()) for n in (1, 63, 64, 65, 70)
]
SETTINGS = [
    Sampling(24, 0.6),
    Sampling(24, 1.0, top_k=5),
    Sampling(17, 1.3, top_p=0.7),
    Sampling(1),
    Sampling(24, 0.0),
    Sampling(24, stop_ids=range(100, 114)),
]
REQUESTS = [
    Request((p, s), prompt, sampling)
    for p, prompt in enumerate(PROMPTS)
    for s, sampling in enumerate(SETTINGS)
]


def sampler_for(policy, slots=4, **rollout):
    sizes = {"replies": slots, "prompt_length": 70, "max_new_tokens": 24}
    sampler = Sampler(policy.model, **sizes, rollout=Rollout(slots, **rollout))
    sampler.set_params(policy.params)
    return sampler


@contextmanager
def watching(sampler, name):
    """Gives a mock that passes calls on to one of the engine's programs."""
    programs = sampler.engine.programs
    watched = mock.Mock(wraps=getattr(programs, name))
    with mock.patch.object(sampler.engine, "programs", programs._replace(**{name: watched})):
        yield watched


@pytest.fixture
def sampler(policy):
    return sampler_for(policy)


@pytest.fixture(scope="module")
def completions(policy):
    return sampler_for(policy).complete(REQUESTS)


def assert_same_replies(got, want):
    assert [c.tokens for c in got] == [c.tokens for c in want]
    np.testing.assert_allclose(
        *(np.concatenate([c.logp for c in x]) for x in (got, want)), atol=3e-5
    )


def assert_read_whole(policy, replies, lengths):
    batch = collate([Group.of(replies, [0.0] * len(replies))])
    plain = jax.jit(lambda params: unpacked_logp(policy.model.decoder, params, batch))
    assert batch.prompt_lengths.tolist() == lengths
    np.testing.assert_allclose(batch.behavior_logp, plain(policy.params) * batch.mask, atol=1e-4)


def test_sampled_logp_equals_the_learners_under_every_setting(policy, completions):
    batch = collate([Group.of([completion], [0.0]) for completion in completions])
    rescored = learner(policy.model).logp(policy.params, batch)
    np.testing.assert_allclose(rescored, batch.behavior_logp, atol=3e-5)


def test_replies_end_at_their_first_stop_token_or_their_budget(completions):
    for completion in completions:
        sampling = completion.request.sampling
        stops = {tiny.EOS, tiny.END, *sampling.stop_ids}
        assert not stops & set(completion.tokens[:-1])
        assert (completion.finish == "stop") == (completion.tokens[-1] in stops)
        assert completion.finish == "stop" or len(completion.tokens) == sampling.max_new_tokens
    assert {completion.finish for completion in completions} == {"stop", "length"}


def test_the_last_token_is_trained_and_paid_whatever_ended_the_reply(completions):
    # Id 0 is also what pads a batch.
    ends = [
        replace(completions[0], tokens=(5, stop), logp=(0, 0), versions=(0, 0), finish="stop")
        for stop in (tiny.EOS, 0)
    ]
    replies = [*completions, *ends]
    assert any(reply.finish == "stop" and 100 <= reply.tokens[-1] < 114 for reply in replies)
    batch = collate([Group.of([reply], [3.0]) for reply in replies])
    paid = np.asarray(jax.jit(partial(rewards_to_go, gamma=0.0))(batch)["advantages"]) * batch.mask
    for row, reply in enumerate(replies):
        assert tuple(batch.tokens[row][batch.mask[row]]) == reply.tokens
        assert paid[row].tolist() == [3 * (t == len(reply.tokens) - 1) for t in range(24)]
        assert batch.truncated[row] == (reply.finish == "length")


@pytest.mark.slow
def test_many_samples_differ_use_both_stop_ids_and_avoid_spare_ids(sampler):
    replies = sampler.complete(Request((n,), PROMPTS[1], Sampling(24, 9.0)) for n in range(150))
    assert len({reply.tokens for reply in replies}) > 140
    assert {reply.tokens[-1] for reply in replies if reply.finish == "stop"} == {tiny.EOS, tiny.END}
    assert max(max(reply.tokens) for reply in replies) == tiny.TOKEN_COUNT - 1


@pytest.mark.slow
def test_a_reply_depends_on_its_request_and_not_on_its_slot(policy, completions):
    other = sampler_for(policy, slots=7, tokens_per_dispatch=3)
    assert_same_replies(other.complete(REQUESTS[::-1])[::-1], completions)
    assert other.complete([replace(REQUESTS[0], seed=1)])[0].tokens != completions[0].tokens


@pytest.mark.slow
def test_decoding_narrows_as_replies_end_and_samples_the_same(policy, completions, monkeypatch):
    monkeypatch.setattr("jaxrl4llm.models.decoder._TINY", 0)
    narrowing = sampler_for(policy, slots=27)
    with watching(narrowing, "decode") as decode:
        assert_same_replies(narrowing.complete(REQUESTS), completions)
        assert_same_replies(narrowing.complete(REQUESTS[6:9:2]), completions[6:9:2])
    assert {len(call.args[3].slots) for call in decode.call_args_list} == {16, 27}


@pytest.mark.slow
def test_eight_devices_sample_what_one_does(model_folder, completions):
    sharded = jaxrl4llm.load(model_folder, mesh="data=2,fsdp=2,tensor=2")
    assert_same_replies(sampler_for(sharded).complete(REQUESTS), completions)


@pytest.fixture
def empty_program_cache(monkeypatch):
    """Sets the process's programs aside, since other tests would have to trace them again."""
    cached = engine_module._jit_programs
    empty = functools.lru_cache(**cached.cache_parameters())(cached.__wrapped__)
    monkeypatch.setattr(engine_module, "_jit_programs", empty)


@pytest.mark.slow
def test_no_setting_prompt_length_or_second_sampler_compiles_anything(policy, empty_program_cache):
    with compilations() as warm_up:
        sampler = sampler_for(policy)
        sampler.complete(REQUESTS[:1])
    with compilations() as later:
        sampler.set_params(policy.params, 1)
        sampler.complete(REQUESTS)
        # Its longest request needs two pages too.
        second = Sampler(policy.model, replies=4, prompt_length=90, max_new_tokens=30)
        second.set_params(policy.params)
        second.complete(REQUESTS)
    assert "jit(decode)" in warm_up and not later


def test_programs_are_shared_only_if_all_that_they_depend_on_is_equal(
    sampler, monkeypatch, empty_program_cache
):
    decoder, sizes = sampler.engine.decoder, sampler.engine.sizes
    programs = Engine(decoder, sizes).programs
    on_the_host = {"prompt_length": 9, "kept_caches": 3, "lookahead": 1, "never_full": False}
    assert Engine(replace(decoder), replace(sizes, **on_the_host)).programs is programs
    for change in (
        {"config": replace(decoder.config, norm_eps=0.1)},
        {"mesh": mesh_for("tensor=2")},
        {"dtype": np.dtype("bfloat16")},
        {"token_count": 100},
        {"quantization": Quantization()},
    ):
        assert Engine(replace(decoder, **change), sizes).programs is not programs
    for name in ("slots", "tokens_per_dispatch", "page_size", "prefill_rows", "prefill_row"):
        doubled = replace(sizes, **{name: 2 * getattr(sizes, name)})
        assert Engine(decoder, doubled).programs is not programs
    assert Engine(decoder, replace(sizes, pages=((0, 5),))).programs is not programs
    with monkeypatch.context() as patch:
        patch.setattr(engine_module, "choose_kernel", lambda *_: KernelChoice(PlainKernel(rows=2)))
        assert Engine(decoder, sizes).programs is not programs
    clear_program_cache()
    assert Engine(decoder, sizes).programs is not programs


@pytest.mark.slow
def test_shared_programs_keep_no_weights_or_pages_alive(policy):
    (sampler := sampler_for(policy)).submit(REQUESTS[0])
    sampler.step()
    arrays = list(map(weakref.ref, jax.tree.leaves((sampler._params, sampler._state.cache))))
    del sampler
    gc.collect()
    assert arrays and all(array() is None for array in arrays)


@only_on_cpu("an accelerator's chunks are larger")
def test_a_prompt_is_prefilled_once_and_prompts_share_chunks(policy):
    sampler = sampler_for(policy, slots=27)
    sampler.complete(REQUESTS[:27])
    assert sampler.counters["prefilled"] == sum(map(len, PROMPTS))
    # All but their last tokens make 0 + 4 + 4 + 4 + 5 rows of 16, and a chunk has 8 rows.
    assert sampler.counters["prefill_chunks"] == 3


def test_a_group_that_outnumbers_the_slots_computes_its_full_pages_once(sampler):
    sampler.complete(Request((n,), PROMPTS[4], Sampling(3, 0.0)) for n in range(12))
    assert sampler.counters["prefilled"] == 64 + 3 * 6


def test_the_pages_that_prompts_begin_with_are_computed_once(policy, sampler):
    base = PROMPTS[4]
    prompts = [base, (*base[:64], 1, 2), base[:20], (*base[:69], 3), (5, *base[1:]), base[:64]]
    requests = [Request((n,), prompt, Sampling(24)) for n, prompt in enumerate(prompts)]
    together = sampler.complete(requests)
    assert sampler.counters["prefilled"] == 70 + 2 + 20 + 6 + 70 + 64
    assert_same_replies(together, [sampler.complete([request])[0] for request in requests])


@only_on_cpu("an accelerator reads results one dispatch later")
def test_new_weights_share_no_page_of_the_old(policy, sampler):
    sampler.submit(Request((0,), PROMPTS[4], Sampling(24, 0.0)))
    sampler.step()
    changed = jaxrl4llm.Policy(policy.model, jax.tree.map(lambda x: 0.5 * x, policy.params))
    sampler.set_params(changed.params, 1)
    sampler.submit(request := Request((1,), PROMPTS[4], Sampling(2)))
    assert_same_replies(
        [reply for reply in sampler.step() if reply.request == request],
        sampler_for(changed).complete([request]),
    )


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["plain", "gemma3"])
@pytest.mark.parametrize("lookahead", [0, 1])
def test_a_full_pool_changes_no_reply_though_freed_pages_hold_nan(tmp_path, variant, lookahead):
    policy = jaxrl4llm.load(tiny.write_model(tmp_path, **tiny.VARIANTS[variant]), mesh=ONE_DEVICE)
    requests = [
        Request((p, s), prompt, Sampling(150, 0.5))
        for p, prompt in enumerate(PROMPTS)
        for s in (0, 1)
    ]
    sizes = {"replies": 6, "prompt_length": 70, "max_new_tokens": 150}
    sampler = Sampler(policy.model, **sizes, rollout=Rollout(cache_tokens=7 * 64))

    sampler.engine.sizes = replace(sampler.engine.sizes, lookahead=lookahead)
    sampler.set_params(policy.params)
    for request in requests:
        sampler.submit(request)
    ended = []
    while sampler.busy:
        ended += sampler.step()
        if state := sampler._state:
            state.cache = [with_nan_in_free_pages(pool, state.pages) for pool in state.cache]
    ended.sort(key=lambda reply: reply.request.id)
    (ample := Sampler(policy.model, **sizes)).set_params(policy.params)
    assert_same_replies(ended, ample.complete(requests))
    assert sampler.counters["preempted"] and not ample.counters["preempted"]
    assert_read_whole(policy, ended, [len(reply.request.prompt) for reply in ended])


def with_nan_in_free_pages(pool, pages):
    """Fills free pages with NaN, but for those that a later prompt may still share."""
    (allocator,) = pages.allocators[pool.layer.window]
    is_free = allocator.references == 0
    is_free[[NULL_PAGE, *allocator._keys]] = False
    dirty = (np.where(is_free[:, None, None, None], np.nan, array) for array in pool.arrays)
    return replace(
        pool, arrays=tuple(map(jax.device_put, dirty, (a.sharding for a in pool.arrays)))
    )


@pytest.mark.slow
def test_a_prompt_may_end_with_an_embedding(policy, sampler):
    plain = Request((0,), PROMPTS[1], Sampling(24))
    row = np.asarray(policy.params["embedding"])[list(plain.prompt[-1:])]
    embedded = replace(plain, prompt=(*plain.prompt[:-1], -1), embeddings=row)
    got = sampler.complete([REQUESTS[0], embedded])[1:]
    assert_same_replies(got, sampler.complete([plain]))


@pytest.mark.slow
def test_a_longer_prompt_that_fits_the_cache_is_not_rounded_past_it(policy):
    (sampler := sampler_for(policy, cache_tokens=120)).reserve(80)
    assert sampler.complete([Request((0,), (1,) * 80, Sampling(24))])[0].tokens


def test_a_request_that_cannot_fit_alone_is_refused_with_its_sizes(policy):
    with pytest.raises(UsageError, match=r"70 prompt tokens and 24 new.*cache_tokens is 90"):
        sampler_for(policy, cache_tokens=90)


@only_on_cpu("an accelerator reads results one dispatch later")
def test_a_freed_slot_is_refilled_before_another_token_is_decoded(sampler):
    for number, budget in enumerate([3, 24, 24, 24, 4]):
        sampler.submit(Request((number,), PROMPTS[1], Sampling(budget, 0.0)))
    assert [completion.request.id for completion in sampler.step()] == [(0,)]
    assert len(sampler.abort((1,)).tokens) == 3
    assert [completion.request.id for completion in sampler.step()] == [(4,)]


@only_on_cpu("an accelerator reads results one dispatch later")
def test_tokens_carry_the_version_that_sampled_them(policy, sampler):
    request = Request((0,), PROMPTS[1], Sampling(24, 0.0))
    sampler.submit(request)
    assert sampler.step() == []
    changed = jax.tree.map(lambda x: 0.5 * x, policy.params)
    sampler.set_params(changed, version=3)
    assert sampler.step()[0].versions == (0,) * 16 + (3,) * 8
    fresh = sampler_for(jaxrl4llm.Policy(policy.model, changed))
    assert_same_replies(sampler.complete([request]), fresh.complete([request]))


@only_on_cpu("an accelerator reads results one dispatch later")
def test_aborted_requests_leave_no_trace(sampler, completions):
    for number in range(6):
        sampler.submit(Request((number,), PROMPTS[1], Sampling(24, 0.0)))
    sampler.step()
    assert [len(sampler.abort((n,)).tokens) for n in range(6)] == [16] * 4 + [0] * 2
    assert_same_replies(sampler.complete(REQUESTS[:6]), completions[:6])


def test_the_engine_can_be_driven_as_jetstream_drives_one(policy, sampler, completions):
    engine, request = sampler.engine, REQUESTS[6]
    params, state = engine.load_params(policy.params), engine.init_decode_state()
    prefix = engine.prefill(
        params=params,
        padded_tokens=np.pad(request.prompt, (0, 5), constant_values=7),
        true_length=len(request.prompt),
        sampler=settings_for([request], [], 1),
    )
    state, results = engine.generate(params, engine.insert(prefix, state, slot=2))
    results.copy_to_host_async()
    on_host = results.convert_to_numpy()
    assert tuple(on_host.get_result_at_slot(2).tokens[0]) == completions[6].tokens[:16]
    assert [on_host.get_result_at_slot(s).valid.sum() for s in range(4)] == [0, 0, 16, 0]
    assert on_host.get_result_at_slot(2).lengths == [16]


def test_a_request_that_does_not_fit_is_refused(sampler):
    with pytest.raises(UsageError, match="71 prompt tokens"):
        sampler.submit(Request((0,), (1,) * 71, Sampling(1)))


@pytest.mark.slow
def test_prompts_around_the_samplers_size_are_read_whole(policy, sampler):
    replies = []
    for length in (69, 70, 71):
        sampler.reserve(length)
        replies += sampler.complete([Request((0,), (*PROMPTS[4], 9)[:length], Sampling(24))])
        assert (sampler.engine.sizes.prompt_length == 70) == (length <= 70)
    assert_read_whole(policy, replies, [69, 70, 71])


@pytest.mark.slow
def test_a_prompt_may_fill_the_models_context_and_one_token_more_is_refused(policy):
    # The template adds six tokens, and the model holds 256.
    replies = [policy.complete("x" * (n - 6), max_new_tokens=8) for n in (247, 248)]
    assert_read_whole(policy, replies, [247, 248])
    with pytest.raises(UsageError, match=r"has 249 tokens.*holds 256"):
        policy.complete("x" * 243, max_new_tokens=8)
