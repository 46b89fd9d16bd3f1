"""The learner's updates against plain JAX on unpacked rows, and the packing itself."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import jaxrl4llm
from jaxrl4llm import BatchShape, Completion, Group, Request, UsageError, collate, losses
from jaxrl4llm.algorithms import (
    Algorithm,
    cispo,
    cross_entropy,
    entropy_bonus,
    gspo,
    kl_penalty,
    normalized,
    ppo_clip,
    seq_mean_token_mean,
    tis,
    topr,
)
from jaxrl4llm.learner.packing.pack import Layout, pack
from tests.accelerator import only_on_cpu
from tests.reference.unpacked import unpacked_logp
from tests.support import ONE_DEVICE
from tests.support.comparing import assert_trees_close, assert_trees_identical
from tests.support.learners import GRPO, learner, random_groups, reply
from tests.support.lowering import compilations

SHAPE = BatchShape(groups=4, rows=16, prompt_length=24, reply_length=40)
GROUPS = random_groups()
BATCH = collate(GROUPS, SHAPE)
plain_logp = jax.jit(partial(unpacked_logp, batch=BATCH), static_argnums=0)


def plain_loss(decoder, params, old_params, agg="token_mean", batch=BATCH):
    per_group = [np.array(group.rewards) for group in GROUPS]
    advantages = np.concatenate([(r - r.mean()) / (r.std(ddof=1) + 1e-6) for r in per_group])
    logp, old_logp = (unpacked_logp(decoder, p, batch) for p in (params, old_params))
    return losses.ppo(logp, old_logp, advantages[:, None] * batch.mask, batch.mask, agg=agg)


def step(policy, batch=BATCH, *args, reference=None, **updates):
    trainer = learner(policy.model, *args, **updates)
    state, metrics = trainer.update(trainer.init(policy.params), batch, reference=reference)
    return state.params, metrics


@pytest.fixture(scope="module")
def one_micro_batch(policy):
    return step(policy, row_length=512)


@pytest.mark.slow
def test_packed_logp_equals_unpacked(policy):
    want = plain_logp(policy.model.decoder, policy.params) * BATCH.mask
    np.testing.assert_allclose(learner(policy.model).logp(policy.params, BATCH), want, atol=2e-5)


def with_common_beginnings(batch):
    """Prompts of 24 tokens at most, which part after 9, or for odd groups after 15."""
    common = np.arange(batch.prompts.shape[1]) < 9 + 6 * (batch.group_ids[:, None] % 2)
    return replace(batch, prompts=np.where(common, 7, batch.prompts))


@pytest.mark.slow
def test_prompts_that_begin_alike_share_it_and_give_the_unpacked_update(policy):
    batch = with_common_beginnings(BATCH)
    (micro,) = pack(batch, batch.valid, learner(policy.model, row_length=512).prepare(SHAPE))
    assert np.sum((micro.packed.positions == 5) & (micro.packed.targets < 0)) == 1
    gradient = jax.jit(jax.grad(partial(plain_loss, policy.model.decoder, batch=batch)))
    want = jax.tree.map(jnp.subtract, policy.params, gradient(policy.params, policy.params))
    assert_trees_close(step(policy, batch, row_length=512)[0], want)


@pytest.mark.slow
def test_packed_update_equals_unpacked(policy, one_micro_batch):
    loss = jax.jit(jax.value_and_grad(partial(plain_loss, policy.model.decoder)))
    value, grads = loss(policy.params, policy.params)
    params, metrics = one_micro_batch
    assert_trees_close(params, jax.tree.map(jnp.subtract, policy.params, grads))
    assert metrics["loss"] == pytest.approx(float(value), abs=1e-6)
    assert metrics["grad_norm"] == pytest.approx(float(optax.tree.norm(grads)), rel=1e-5)


@pytest.mark.slow
def test_many_micro_batches_equal_one(policy, one_micro_batch):
    for row_length, counts in [(512, [1]), (64, range(6, 17))]:
        layout = learner(policy.model, row_length=row_length).prepare(SHAPE)
        assert len(pack(BATCH, BATCH.valid, layout)) in counts
    assert_trees_close(step(policy, row_length=64, remat=True), one_micro_batch)


@pytest.mark.slow
def test_rows_of_several_lengths_equal_one_and_all_compile_at_once(
    policy, one_micro_batch, monkeypatch
):
    monkeypatch.setattr("jaxrl4llm.models.decoder._TINY", 0)
    trainer = learner(policy.model, row_length=192)
    assert trainer.prepare(SHAPE).lengths == (64, 128, 192)
    state, metrics = trainer.update(trainer.init(policy.params), BATCH)
    assert_trees_close((state.params, metrics), one_micro_batch)
    with compilations() as names:
        for rows in (2, 4, 7):
            state, _ = trainer.update(state, BATCH.keep(np.arange(16) < rows))
    assert not names


@pytest.mark.slow
@pytest.mark.parametrize(
    "mesh", ["data=2,fsdp=2,tensor=2", None, "data=2,tensor=4", "data=2,expert=2,sequence=2"]
)
def test_eight_devices_equal_one(model_folder, one_micro_batch, mesh):
    params, metrics = step(jaxrl4llm.load(model_folder, mesh=mesh), row_length=64)
    assert_trees_close((params, metrics), one_micro_batch)
    kernel = params["layers"]["up"]["kernel"]
    assert kernel.addressable_shards[0].data.size == kernel.size // (4 if mesh else 8)


@pytest.mark.slow
def test_every_term_gives_groups_of_eight_the_same_update_a_reply_at_a_time(policy, model_folder):
    random = np.random.default_rng(0)
    replies = [reply([n // 8] * 24, random.integers(0, 260, 25 + n).tolist()) for n in range(16)]
    groups = [Group.of(replies[n : n + 8], random.normal(size=8).tolist()) for n in (0, 8)]
    batch = collate(groups, replace(SHAPE, groups=2))
    batch = replace(batch, behavior_logp=np.float32(-6) * batch.mask)
    terms = [ppo_clip, gspo, cispo, tis, topr, cross_entropy, partial(entropy_bonus, coef=0.1)]
    algorithm = Algorithm([normalized], seq_mean_token_mean, [*terms, partial(kl_penalty, coef=1)])
    assert len(pack(batch, batch.valid, Layout(1, (64,), 4, 64, 64, False))) == 16
    found = []
    for loaded, length in [(policy, 640), (jaxrl4llm.load(model_folder, mesh="data=2"), 64)]:
        reference = jax.tree.map(lambda x: 0.9 * x, loaded.params)
        found.append(step(loaded, batch, algorithm, reference=reference, row_length=length))
    assert_trees_close(*found, atol=1e-5)


def test_optimiser_moments_are_sharded_like_the_weights(model_folder):
    policy = jaxrl4llm.load(model_folder, mesh="fsdp=4,tensor=2")
    state = learner(policy.model, optimizer=optax.adam(0.1)).init(policy.params)
    placed = [jax.tree.map(lambda x: x.sharding, t) for t in (state.opt_state[0].nu, state.params)]
    assert placed[0] == placed[1]


@pytest.mark.slow
def test_several_updates_clip_against_the_weights_before_the_first(policy):
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(lambda n: 0.3 / (n + 1)))
    gradient = jax.jit(
        jax.grad(partial(plain_loss, policy.model.decoder, agg="seq_mean_token_mean"))
    )
    want, opt_state = policy.params, optimizer.init(policy.params)
    for _ in range(3):
        changes, opt_state = jax.jit(optimizer.update)(gradient(want, policy.params), opt_state)
        want = jax.jit(optax.apply_updates)(want, changes)
    algorithm = replace(GRPO, weights=seq_mean_token_mean)
    settings = {"optimizer": optax.sgd(lambda n: 0.3 / (n + 1)), "max_grad_norm": 0.5}
    got, metrics = step(policy, BATCH, algorithm, epochs=3, row_length=64, **settings)
    assert_trees_close(got, want)
    assert metrics["updates"] == 3 and metrics["clip_fraction"] > 0


@pytest.mark.slow
def test_minibatches_take_each_group_once_and_are_averaged_alone(policy):
    def mean_reward(batch, outputs):
        return batch.rewards[:, None] + 0 * outputs.logp

    algorithm = Algorithm([], seq_mean_token_mean, [mean_reward])
    _, metrics = step(policy, BATCH, algorithm, minibatches=4, row_length=64)
    assert metrics["loss"] == pytest.approx(np.mean([np.mean(g.rewards) for g in GROUPS]), abs=1e-6)
    assert (metrics["updates"], metrics["trained_tokens"]) == (4, BATCH.mask.sum())


def replies_of(group):
    return [turn.completion for turn in group.turns]


def test_an_unscored_sample_is_left_out_and_not_counted_as_zero(policy):
    lite = replace(GRPO, credit=[partial(normalized, std="batch")])
    replies, rewards = replies_of(GROUPS[0]), GROUPS[0].rewards
    padded = [Group.of([*replies, replies[0]], [*rewards, None]), *GROUPS[1:]]
    got = step(policy, collate(padded, SHAPE), lite, row_length=64)
    assert_trees_close(got, step(policy, BATCH, lite, row_length=64))


@pytest.mark.parametrize("junk", [np.nan, np.inf])
@only_on_cpu("a GPU sums gradients in no fixed order")
def test_junk_in_masked_slots_reaches_no_weight_or_metric(policy, junk):
    batch = BATCH.keep(np.arange(16) != 5)
    spoiled = replace(
        batch,
        behavior_logp=np.where(batch.mask, batch.behavior_logp, np.float32(junk)),
        rewards=np.where(batch.valid, batch.rewards, np.float32(junk)),
    )
    got, want = (step(policy, each, row_length=64) for each in (spoiled, batch))
    assert_trees_identical(got[0], want[0])
    assert got[1] == want[1] and want[1]["logp_gap"] > 0 < want[1]["grad_norm"]


def test_a_batch_without_any_reward_changes_nothing(policy):
    params, metrics = step(policy, collate([Group.of(replies_of(GROUPS[0]), [None] * 4)]))
    assert_trees_identical(params, policy.params)
    assert (metrics["updates"], metrics["loss"]) == (0, None)


@pytest.mark.slow
def test_skipping_tied_groups_is_exact(policy):
    batch = collate([Group.of(replies_of(GROUPS[0]), [0.3] * 4), *GROUPS[1:]], SHAPE)
    unmarked = replace(GRPO, terms=[lambda batch, outputs: ppo_clip(batch, outputs)])
    skipped, computed = (step(policy, batch, a, row_length=64) for a in (GRPO, unmarked))
    assert_trees_close(skipped[0], computed[0])
    assert skipped[1]["trained_tokens"] == batch.mask[4:].sum() < computed[1]["trained_tokens"]


@pytest.mark.slow
def test_kl_is_measured_from_the_reference_on_tied_groups_too(policy):
    batch = replace(BATCH, rewards=BATCH.rewards * 0)
    algorithm = replace(GRPO, terms=[ppo_clip, partial(kl_penalty, coef=0.5, estimator="k2")])
    other = jax.tree.map(lambda x: 0.9 * x, policy.params)
    live, frozen = (plain_logp(policy.model.decoder, p) for p in (policy.params, other))
    want = 0.5 * float(np.mean((live - frozen)[batch.mask] ** 2))
    _, metrics = step(policy, batch, algorithm, reference=other, row_length=64)
    assert (metrics["kl"], metrics["loss"]) == pytest.approx((want, 0.5 * want), rel=1e-4)
    with pytest.raises(UsageError, match="reference"):
        step(policy, batch, algorithm)


@pytest.mark.slow
def test_an_entropy_bonus_raises_entropy(policy):
    algorithm = replace(GRPO, terms=[partial(entropy_bonus, coef=0.1)])
    trainer = learner(policy.model, algorithm, row_length=64)
    state, before = trainer.update(trainer.init(policy.params), BATCH)
    assert trainer.update(state, BATCH)[1]["entropy"] > before["entropy"]


@pytest.mark.slow
def test_a_non_finite_gradient_changes_nothing(policy):
    algorithm = replace(GRPO, terms=[lambda batch, out: out.logp / batch.rewards[:, None]])
    trainer = learner(policy.model, algorithm, optimizer=optax.adamw(0.1), row_length=64)
    state, _ = trainer.update(trainer.init(policy.params), BATCH)
    before = jax.tree.map(np.array, state)
    state, metrics = trainer.update(state, replace(BATCH, rewards=BATCH.rewards * 0))
    assert_trees_identical(state, before)
    assert (metrics["updates"], metrics["skipped_updates"]) == (0, 1)


def test_missing_log_probabilities_are_refused_by_a_loss_that_reads_them(policy):
    batch = replace(BATCH, behavior_logp=BATCH.behavior_logp * np.nan)
    with pytest.raises(UsageError, match="some are NaN"):
        step(policy, batch, replace(GRPO, terms=[tis]))


def test_update_donates_the_state_and_spares_the_sampler_and_the_initial_weights(policy):
    trainer = learner(policy.model, row_length=64)
    state = trainer.init(policy.params)
    sampler = jaxrl4llm.Sampler(policy.model, replies=1, prompt_length=1, max_new_tokens=2)
    sampler.set_params(state.params)
    trainer.update(state, BATCH)
    assert state.params["embedding"].is_deleted() and not policy.params["embedding"].is_deleted()
    assert sampler.complete([jaxrl4llm.Request((0,), (1,), jaxrl4llm.Sampling(2))])[0].tokens


@pytest.mark.slow
def test_bfloat16_compute_keeps_float32_weights(model_folder, policy, one_micro_batch):
    halved = jaxrl4llm.load(model_folder, mesh=ONE_DEVICE, dtype="bfloat16")
    params, _ = step(halved, row_length=64)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(params)} == {"float32"}
    error = optax.tree.norm(optax.tree.sub(params, one_micro_batch[0]))
    assert 1e-4 < error / one_micro_batch[1]["grad_norm"] < 0.1


@pytest.mark.slow
def test_a_hundred_tiny_steps_in_bfloat16_move_the_weights_as_in_float32(model_folder, policy):
    batch, moves = BATCH.keep(np.arange(16) < 2), []
    for loaded in (policy, jaxrl4llm.load(model_folder, mesh=ONE_DEVICE, dtype="bfloat16")):
        trainer = learner(loaded.model, optimizer=optax.adam(1e-6), row_length=64)
        state = trainer.init(loaded.params)
        for _ in range(100):
            state, _ = trainer.update(state, batch)
        moves.append(ravel_pytree(state.params)[0] - ravel_pytree(policy.params)[0])
    # Under a steady gradient Adam moves each weight by its rate, far less than bfloat16 can tell.
    assert [np.median(np.abs(move)) for move in moves] == pytest.approx([1e-4] * 2, rel=0.05)
    assert np.mean(np.abs(moves[1] - moves[0]) < 1e-5) > 0.9


@pytest.mark.parametrize(
    ("term", "message"),
    [
        (lambda batch, out: batch["advantage"], "Did you mean 'advantages'"),
        (lambda batch, out: out.logp.mean(), "a loss for each token"),
    ],
)
def test_a_faulty_term_is_refused_at_once(policy, term, message):
    with pytest.raises(UsageError, match=message):
        learner(policy.model, replace(GRPO, terms=[term]))


@pytest.mark.parametrize("seed", range(20))
def test_packing_places_each_reply_once_after_its_own_prompt(seed):
    random = np.random.default_rng(seed)
    batch = collate(random_groups(seed, random.integers(1, 9, 5), random.integers(1, 25, 5)))
    if seed % 2:
        batch = with_common_beginnings(batch)
    layout = Layout(seed % 3 + 1, (64, 64 * (seed % 4 + 1)), seed % 7 + 1, 64, 64, False)
    seen = []
    for micro in pack(batch, batch.valid, layout):
        (replies,) = micro.buckets
        for index in np.flatnonzero(replies.sources >= 0):
            source, start = replies.sources[index], replies.columns[index, 0]
            row = jax.tree.map(lambda column, i=index: column[i // layout.replies], micro.packed)
            targets = batch.tokens[source][batch.mask[source]]
            span, columns = slice(start, start + len(targets)), np.arange(len(row.ends))
            visible = (columns < span.stop) & (span.stop <= row.ends)
            sequence = np.r_[batch.prompts[source, : batch.prompt_lengths[source]], targets[:-1]]
            assert row.tokens[visible].tolist() == sequence.tolist()
            assert row.positions[visible].tolist() == list(range(len(sequence)))
            assert row.targets[span].tolist() == targets.tolist()
            seen.append(source)
    assert sorted(seen) == list(range(len(batch.mask)))


def test_a_group_that_fits_a_row_holds_its_prompt_once():
    batch = collate(GROUPS[2:3])
    (micro,) = pack(batch, batch.valid, Layout(1, (256,), 8, 64, 64, False))
    assert np.sum(micro.packed.positions == 1) == 1


def test_a_reply_moves_to_another_row_if_that_saves_padding():
    """Two groups of 68 tokens would each need a row of 128."""
    replies = [
        Completion(Request((0,), (n,)), (1,) * 17, (0.0,) * 17, (0,) * 17, "stop") for n in (1, 2)
    ]
    batch = collate([Group.of([reply] * 4, [0.0] * 4) for reply in replies])
    micros = pack(batch, batch.valid, Layout(1, (64, 128), 8, 64, 64, False))
    assert [micro.packed.tokens.size for micro in micros] == [128, 64]


def test_a_group_that_no_row_holds_is_split_so_that_it_fills_rows():
    """Taking the longest first would need three: 30 + 24, 20 + 18 + 16, and 12."""
    request = Request((0,), (1,) * 5)
    replies = [Completion.given(request, (2,) * n) for n in (30, 24, 20, 18, 16, 12)]
    batch = collate([Group.of(replies, [0.0] * 6)])
    assert len(pack(batch, batch.valid, Layout(1, (64,), 8, 64, 64, False))) == 2
