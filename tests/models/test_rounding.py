"""Weights in 16 bits keep updates that are smaller than the gaps between such numbers."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl4llm
from jaxrl4llm.models.freezing import converted, merged
from jaxrl4llm.models.frozen import FrozenForm
from jaxrl4llm.models.heads.lm_head import head_matrix
from jaxrl4llm.models.matmul import project
from jaxrl4llm.models.rounding import rounded_weights
from jaxrl4llm.rollout.engine.weight_sync import copy_for_sampling
from tests.support import ONE_DEVICE

TYPES = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])


@TYPES
def test_every_16_bit_number_stays_itself(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(256, 256).astype(np.float32)
    every[0, 1] = np.uint32(0x7FFFFFFF).view(np.float32)  # A GPU's NaN.
    np.testing.assert_array_equal(rounded_weights(every, dtype).astype(np.float32), every)


@TYPES
@pytest.mark.parametrize("share", [0.1, -0.03, 0.8])
def test_a_move_of_a_part_of_the_gap_changes_that_part_of_each_row_and_column(dtype, share):
    gap = float(jnp.finfo(dtype).eps)
    moved = np.full((300, 200), -1.5 + share * gap, np.float32)
    steps = (rounded_weights(moved, dtype).astype(np.float32) + 1.5) / gap
    assert set(np.unique(steps)) == {0, np.sign(share)}
    for axis in 0, 1:
        np.testing.assert_allclose(steps.mean(axis=axis), share, atol=0.025)


@TYPES
def test_the_host_a_device_and_a_stack_of_layers_round_alike(dtype):
    stack = np.random.default_rng(0).standard_normal((3, 20, 30), np.float32)
    on_device = jax.jit(rounded_weights, static_argnums=1)(stack, dtype)
    np.testing.assert_array_equal(on_device, [rounded_weights(layer, dtype) for layer in stack])


def test_the_gradient_is_that_of_a_cast():
    weights, d_out = np.random.default_rng(0).standard_normal((2, 4, 5), np.float32)
    d_out = d_out.astype(jnp.bfloat16)
    _, pull_back = jax.vjp(lambda w: rounded_weights(w, jnp.bfloat16), jnp.asarray(weights))
    np.testing.assert_array_equal(pull_back(d_out)[0], d_out.astype(np.float32))


def test_the_sampler_has_the_learners_values_and_they_show_a_small_update(model_folder):
    policy = jaxrl4llm.load(model_folder, mesh=ONE_DEVICE, dtype="bfloat16")
    decoder, change = policy.model.decoder, 2.0**-7 / 10
    params = jax.tree.map(lambda x: jnp.ones_like(x) + change, policy.params)
    copied, identity = copy_for_sampling(decoder, params), jnp.eye(decoder.width, dtype="bfloat16")
    read = project(decoder.mesh, identity, params["layers"]["up"]["kernel"][1]).T
    tokens = jnp.arange(250, 0, -3)[None]
    for sampled, trained in [
        (copied["layers"][1]["up"]["kernel"], read),
        (copied["embedding"], head_matrix(decoder, params)),
        (copied["embedding"][tokens], decoder.embed(params, tokens)),
    ]:
        np.testing.assert_array_equal(np.float32(sampled), np.float32(trained))
        assert np.float32(sampled).mean() - 1 == pytest.approx(change, rel=0.05)


def test_a_frozen_base_in_16_bits_keeps_an_earlier_runs_small_update(policy):
    decoder, change = replace(policy.model.decoder, frozen=FrozenForm("bfloat16", "bfloat16")), 7e-4
    base = merged(converted(decoder, jax.tree.map(lambda x: x * 0 + 1 + change, policy.params)))
    for matrix in base["embedding"], base["layers"]["up"]["kernel"]:
        assert np.float32(matrix).mean() - 1 == pytest.approx(change, rel=0.05)
