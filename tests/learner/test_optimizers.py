"""Optimisers that read shapes, against the same ones on a checkpoint's tensors, one by one."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict

import jaxrl4llm
from jaxrl4llm import collate
from jaxrl4llm.algorithms import Algorithm, Critics, gae, ppo_clip, token_mean
from jaxrl4llm.config.build import build_run
from jaxrl4llm.learner.hooks import Weights
from jaxrl4llm.learner.optimization.matrices import by_matrix
from jaxrl4llm.learner.optimization.tracing import inputs_read
from jaxrl4llm.models.hf.weight_map import pieces
from jaxrl4llm.models.lora import Lora
from jaxrl4llm.plugins.plasticity.grama import Regrama, reset
from tests.support import ONE_DEVICE, tiny, tiny_vision
from tests.support.comparing import assert_trees_close
from tests.support.learners import learner, random_groups

READ_SHAPES = {
    "muon": optax.contrib.muon,
    "adafactor": partial(optax.adafactor, min_dim_size_to_factor=2),
    "lamb": optax.lamb,
    "unitwise": lambda rate: optax.chain(optax.adaptive_grad_clip(0.1), optax.sgd(rate)),
    "decay_mask": lambda rate: optax.chain(
        optax.add_decayed_weights(0.5, partial(jax.tree.map, lambda x: x.ndim > 1)),
        optax.sgd(rate),
    ),
    "coupled": lambda rate: optax.chain(
        optax.clip_by_global_norm(1.0), optax.lars(rate, 0, True, 1)
    ),
}
EXPERTS = tiny.VARIANTS["qwen3_moe"] | {"num_experts": 2, "num_experts_per_tok": 1}


def random_like(shapes, seed):
    """Each layer has a size of its own, so that a norm over the stack would be no layer's."""
    random = np.random.default_rng(seed)

    def sample(leaf):
        sizes = random.uniform(0.2, 2, leaf.shape[:1] + (1,) * (leaf.ndim - 1))
        return (sizes * random.normal(size=leaf.shape)).astype(np.float32)

    return jax.tree.map(sample, shapes)


def as_checkpoint(params, config):
    """Each tensor that transformers would have, with its matrices as Flax has them."""
    tensors = {}
    for path, array in flatten_dict(jax.device_get(params)).items():
        for piece in pieces(path, array.shape, config):
            tensors |= piece.split(array[piece.index])
    return {name: x if "embed" in name else x.T for name, x in tensors.items()}


def on_checkpoint(name):
    if name != "muon":
        return READ_SHAPES[name](0.1)

    def hidden_matrices(tensors):
        numbers = optax.contrib.MuonDimensionNumbers()
        return {
            name: numbers if "layers" in name and getattr(x, "ndim", 0) == 2 else None
            for name, x in tensors.items()
        }

    return optax.contrib.muon(0.1, muon_weight_dimension_numbers=hidden_matrices)


def changes(optimizer, params, gradients):
    state, update = jax.jit(optimizer.init)(params), jax.jit(optimizer.update)
    for grads in gradients:
        change, state = update(grads, state, params)
    return change


def assert_like_plain(name, shapes, decoder, plain):
    params, *gradients = (random_like(shapes, seed) for seed in range(3))
    got = changes(by_matrix(READ_SHAPES[name](0.1), shapes, decoder), params, gradients)
    want = changes(on_checkpoint(name), plain(params), map(plain, gradients))
    assert_trees_close(plain(got), want, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("muon", EXPERTS | {"tie_word_embeddings": False}),
        ("coupled", EXPERTS),
        ("adafactor", {}),
        ("lamb", {}),
        ("unitwise", {}),
        ("decay_mask", {"model_type": "qwen2"}),
    ],
)
def test_an_update_is_that_of_each_layers_own_matrices(name, variant, tmp_path):
    decoder = jaxrl4llm.load(tiny.write_model(tmp_path, **variant), mesh=ONE_DEVICE).model.decoder
    plain = partial(as_checkpoint, config=decoder.config)
    assert_like_plain(name, decoder.shapes(), decoder, plain)


@pytest.mark.slow
def test_adapters_are_updated_as_pefts_separate_ones(policy):
    lora = Lora(policy.model.decoder, 4, 32.0)

    def plain(adapters):
        return {name: tensor.T for name, tensor in lora.peft_tensors(adapters)}

    assert_like_plain("lamb", lora.shapes(), lora.decoder, plain)


def test_muon_takes_a_towers_matrices_and_leaves_its_positions_to_adam(tmp_path):
    model = jaxrl4llm.load(tiny_vision.write_model(tmp_path, "idefics3"), mesh=ONE_DEVICE).model
    shapes = model.decoder.shapes()
    matrices = by_matrix(optax.contrib.muon(0.1), shapes, model.decoder)
    leaves = jax.tree.leaves_with_path(jax.eval_shape(matrices.init, shapes))
    names = {jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves}
    taken = {name.split("/")[-1] for name in names if "/muon/" in name and "/mu/" in name}
    assert taken == {"kernel", "matrix"}


def test_optimisers_that_read_no_shapes_keep_the_stacked_state(policy):
    adam, decoder = optax.adam(0.1), policy.model.decoder
    by_name = partial(jax.tree.map_with_path, lambda path, _: path[-1].key == "kernel")

    def reads_shapes(optimizer):
        return by_matrix(optimizer, decoder.shapes(), decoder) is not None

    for optimizer in [
        optax.adamw(optax.linear_schedule(0, 1, 9), mask=by_name),
        optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1.0), adam), 3),
        optax.noisy_sgd(0.1, key=0),
        optax.contrib.prodigy(),
    ]:
        assert not reads_shapes(optimizer)
    by_fan_in = optax.stateless_with_tree_map(lambda grad, _: grad / len(grad))
    for first in [optax.clip_by_block_rms(1e9), optax.centralize(), by_fan_in]:
        assert reads_shapes(optax.chain(first, optax.sgd(optax.linear_schedule(0, 1, 9))))


@pytest.mark.slow
def test_the_policy_and_its_critic_are_clipped_layer_by_layer(policy):
    blocks = optax.chain(optax.clip_by_block_rms(1e-6), optax.sgd(1e4))
    algorithm = Algorithm([gae], token_mean, [ppo_clip], Critics(optimizer=blocks))
    trainer = learner(policy.model, algorithm, optimizer=blocks, row_length=64)
    before = jax.device_get(state := trainer.init(policy.params))
    after, _ = trainer.update(state, collate(random_groups()))
    for old, new in [(before, after), (before.critics[0], after.critics[0])]:
        change = jax.tree.map(np.subtract, new.params["layers"], old.params["layers"])
        for tensor in as_checkpoint({"layers": change}, policy.model.decoder.config).values():
            assert np.sqrt(np.mean(tensor**2)) == pytest.approx(0.01, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("first", [optax.identity(), optax.clip_by_global_norm(1.0)])
def test_the_state_is_split_between_devices_as_adams_is(first, tmp_path):
    folder = tiny.write_model(tmp_path, **EXPERTS)
    model = jaxrl4llm.load(folder, mesh="fsdp=2,tensor=2,expert=2").model

    def numbers_on_a_device(optimizer):
        leaves = jax.tree.leaves(learner(model, optimizer=optimizer).state_shapes.opt_state)
        return sum(np.prod(x.sharding.shard_shape(x.shape)) for x in leaves if x.size > 4)

    lamb = optax.chain(first, optax.lamb(0.1))
    assert numbers_on_a_device(lamb) == numbers_on_a_device(optax.adam(0.1))


@pytest.mark.slow
def test_a_reset_clears_its_units_moments_in_a_state_that_goes_by_matrix(tmp_path):
    folder = tiny.write_model(tmp_path, intermediate_size=32)  # Square, so no shape tells the axes.
    policy = jaxrl4llm.load(folder, mesh=ONE_DEVICE)
    lamb = by_matrix(optax.lamb(0.1), policy.params, policy.model.decoder)
    state = optax.tree.ones_like(jax.eval_shape(lamb.init, policy.params))
    chosen = jnp.zeros((2, 32), bool).at[1, 5].set(True)
    state = jax.jit(reset)(Weights(policy.params, state), chosen, jax.random.key(0)).opt_state
    moments = state.by_matrix["(2,)"][0].mu["layers"]
    assert np.array_equal(~moments["up"]["kernel"].any(axis=1), chosen)
    assert np.array_equal(~moments["down"]["kernel"].any(axis=2), chosen)


@pytest.mark.slow
def test_a_stacked_state_is_replaced_but_for_schedules_plug_ins_and_adams_moments(policy):
    rate = optax.linear_schedule(0, 1, 9)
    algorithm = Algorithm([gae], token_mean, [ppo_clip], Critics(optimizer=optax.adam(rate)))
    trainer = learner(policy.model, algorithm, optimizer=optax.lamb(rate), update_hooks=[Regrama()])
    shapes = trainer.stacked_shapes()
    new = trainer.from_stacked(jax.tree.map(lambda x: jnp.full(x.shape, 7, x.dtype), shapes))
    assert jax.tree.structure(new) == jax.tree.structure(trainer.state_shapes)
    moments, *_, schedule = jax.device_get(new.opt_state.optimizer.by_matrix["(2,)"])
    assert not any(leaf.any() for leaf in jax.tree.leaves(moments))
    kept = jax.device_get((schedule, new.opt_state[1:], new.params, new.critics))
    assert all((leaf == 7).all() for leaf in jax.tree.leaves(kept))


@pytest.mark.parametrize("name", ["contrib.muon", "adafactor", "lamb", "lars"])
def test_gin_names_them(name, policy):
    run, _ = build_run(["grpo"], {"lr": 0.5}, [f"Updates.optimizer = @optax.{name}()"])
    assert by_matrix(run.updates.optimizer, policy.params, policy.model.decoder)


def test_what_an_update_reads_is_followed_through_a_jitted_function_of_a_whole_tree():
    inner = jax.jit(lambda a, b, count: (a / count, b / count))
    program = jax.make_jaxpr(lambda a, b, count: inner(b, a + 1, count))(1.0, 1.0, 1.0)
    assert inputs_read(program) == [{1, 2}, {0, 2}]
