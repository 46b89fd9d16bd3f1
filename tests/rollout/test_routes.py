"""The routes that a sampler records, against one plain pass over each whole sequence."""

import json
import pickle
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl4llm
from jaxrl4llm import Request, Rollout, Sampler, Sampling
from jaxrl4llm.rollout.pools import wire

pytestmark = pytest.mark.slow
LONGEST = 256
BASE = tuple(np.random.default_rng(0).integers(0, 256, 140).tolist())
# Pages have 64 tokens, so these share none, one and two.
PROMPTS = [BASE[:70], (*BASE[:64], 1, 2), BASE, (*BASE[:130], 3), BASE[:1]]


@pytest.fixture(scope="module")
def assert_recorded(mixture):
    def attend(q, k, v, cache, window, cap):
        return jax.nn.dot_product_attention(
            q.reshape(1, LONGEST, -1, 12), k, v, is_causal=True
        ), cache

    @jax.jit
    @jax.default_matmul_precision("highest")
    def routes(params, tokens):
        decoder, positions = mixture.model.decoder, jnp.arange(LONGEST)[None]
        return decoder.apply_with_routes(params, decoder.embed(params, tokens), positions, attend)[
            2
        ]

    def check(*replies):
        for reply in replies:
            read = (*reply.request.prompt, *reply.tokens[:-1])
            wanted = routes(mixture.params, np.pad(read, (0, LONGEST - len(read)))[None])
            np.testing.assert_array_equal(joined(reply), np.asarray(wanted)[0, : len(read)])

    return check


def joined(reply):
    return np.concatenate(reply.valid_routes())


def sampler_for(policy, lookahead=0, **rollout):
    sizes = {"replies": 4, "prompt_length": 140, "max_new_tokens": 100, "episodes": 2}
    sampler = Sampler(policy.model, **sizes, rollout=Rollout(cache_tokens=5 * 64, **rollout))
    sampler.engine.sizes = replace(sampler.engine.sizes, lookahead=lookahead)
    sampler.set_params(policy.params)
    return sampler


def requests(budget):
    return [
        Request((p, s), prompt, Sampling(budget, 0.5))
        for p, prompt in enumerate(PROMPTS)
        for s in (0, 1)
    ]


def finish(sampler):
    return [reply for _ in iter(lambda: sampler.busy, False) for reply in sampler.step()]


@pytest.mark.parametrize("lookahead", [0, 1])
def test_shared_prefixes_and_preempted_replies_have_every_route(
    mixture, assert_recorded, lookahead
):
    sampler = sampler_for(mixture, lookahead)
    assert_recorded(*sampler.complete(requests(5)))
    assert sampler.counters["prefilled"] < sum(map(len, PROMPTS)) - 128
    # Each is expected to need two pages, and needs three.
    growing = [Request((n,), BASE[n : n + 35], Sampling(100, 0.3)) for n in range(4)]
    assert_recorded(*sampler.complete(growing))
    assert sampler.counters["preempted"]


def test_each_replica_records_its_own_replies(mixture_folder, assert_recorded):
    sampler = sampler_for(jaxrl4llm.load(mixture_folder, mesh="data=2,expert=2"))
    assert sampler.engine.sizes.replicas > 1
    assert_recorded(*sampler.complete(requests(20)))


def test_a_turn_has_the_routes_of_the_cache_that_it_takes_over(mixture, assert_recorded):
    sampler = sampler_for(mixture)
    (first,) = sampler.complete([Request((0, 0), BASE[:30], Sampling(20, 0.0), goes_on=True)])
    prompt = (*BASE[:30], *first.tokens, 7, 8)
    assert_recorded(first, *sampler.complete([Request((0, 1), prompt, Sampling(9))]))
    assert sampler.counters["prefilled"] == 30 + 3


def test_a_resumed_reply_keeps_the_routes_that_its_tokens_were_sampled_with(
    mixture, assert_recorded
):
    sampler = sampler_for(mixture)
    sampler.submit(request := Request((0,), BASE[:30], Sampling(40, 0.0)))
    sampler.step()
    assert_recorded(so_far := sampler.abort(request.id))
    sampler.submit(request, replace(so_far, routes=None))
    assert_recorded(*finish(sampler))
    sampler.set_params(jax.tree.map(np.negative, mixture.params), 1)
    sampler.submit(request, so_far)
    (whole,) = finish(sampler)
    assert len(joined(whole)) == 30 + len(whole.tokens) - 1 > 30 + 15
    np.testing.assert_array_equal(joined(whole)[: 30 + 15], joined(so_far))


def test_siblings_share_their_prompts_routes_on_other_hosts_and_from_a_pool(
    mixture, assert_recorded
):
    replies = sampler_for(mixture).complete(requests(5)[:2])
    sent = [json.loads(json.dumps(wire.write_completion(reply))) for reply in replies]
    from_pool = list(map(wire.read_completion, requests(5), sent))
    for one, other in (replies, pickle.loads(pickle.dumps(replies)), from_pool):
        assert_recorded(one, other)
        assert one.routes.parts[0] is other.routes.parts[0]
        assert one.routes.parts[0].nbytes == 69 * 2 * 3


def test_a_record_holds_only_up_to_the_first_token_that_was_edited(mixture):
    (reply,) = sampler_for(mixture).complete([Request((0,), BASE[:30], Sampling(9, 0.0))])
    edited = replace(reply, tokens=(*reply.tokens[:4], reply.tokens[4] ^ 1, *reply.tokens[5:]))
    moved = replace(reply, request=replace(reply.request, prompt=BASE[:20]))
    prefixed = replace(reply, request=reply.request.with_prefix(np.zeros((1, 32))))
    np.testing.assert_array_equal(joined(edited), joined(reply)[:34])
    np.testing.assert_array_equal(joined(moved), joined(reply)[:20])
    assert prefixed.valid_routes() == ()


def test_nothing_is_recorded_for_a_dense_model_or_without_replay(policy, mixture):
    for sampler in (sampler_for(policy), sampler_for(mixture, replay_routes=False)):
        assert sampler.complete(requests(2)[:1])[0].routes is None
