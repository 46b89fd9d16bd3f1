"""The frozen base: its integer types, its loading, and who shares it."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxrl4llm
from jaxrl4llm.models.freezing import choose_form, converted, merged, weight_shapes
from jaxrl4llm.models.frozen import FrozenForm, dequantized, quantize
from jaxrl4llm.models.hf.load import published_dtype, read_weights
from jaxrl4llm.models.layers.parts import Linear
from jaxrl4llm.rollout.engine.weight_sync import copy_for_sampling, unshared_bytes
from tests.accelerator import only_on_cpu
from tests.support import ONE_DEVICE, tiny
from tests.support.comparing import assert_trees_close, assert_trees_identical
from tests.support.learners import learner


def unpacked(stored, bits):
    """Reads an integer matrix as its docstring describes it, in NumPy."""
    scales, offsets = (
        np.asarray(stored[name], np.float32)[..., None] for name in ("scales", "offsets")
    )
    levels = np.asarray(stored[f"int{bits}"]).reshape(*scales.shape[:-1], -1)
    if bits == 4:
        levels = np.concatenate([levels % 16, levels // 16], axis=-1)
    return (levels * scales + offsets).reshape(len(levels), -1)


@pytest.mark.parametrize(("bits", "group"), [(8, 128), (4, 32)])
def test_integers_are_nearer_than_rounding_between_a_groups_extremes(bits, group):
    matrix = np.random.default_rng(0).standard_t(4, (48, 384)).astype(np.float32) / 50
    matrix[0], matrix[1] = 0, 0.25
    stored = jax.jit(quantize, static_argnums=1)(matrix, f"int{bits}")
    got = unpacked(stored, bits)
    np.testing.assert_allclose(
        jax.jit(dequantized, static_argnums=1)(stored, "float32"), got, atol=1e-7
    )
    assert sum(array.nbytes for array in stored.values()) == matrix.size * (bits / 8 + 4 / group)
    np.testing.assert_array_equal(got[:2], matrix[:2])
    groups = matrix[2:].reshape(-1, group)
    low, step = groups.min(1, keepdims=True), np.ptp(groups, axis=1, keepdims=True) / (2**bits - 1)
    plain = np.linalg.norm(np.round((groups - low) / step) * step + low - groups)
    assert np.linalg.norm(got - matrix) < plain


def test_weights_whose_inputs_are_large_are_rounded_least():
    random = np.random.default_rng(0)
    matrix, importance = random.normal(size=(64, 64)).astype(np.float32), np.ones(64, np.float32)
    importance[[3, 40]], importance[7] = 1e6, 0
    rounded = jax.jit(quantize, static_argnums=1)
    plain, weighted = (
        (unpacked(rounded(matrix, "int4", given), 4) - matrix) ** 2 for given in (None, importance)
    )
    assert weighted[:, [3, 40]].mean() < 0.01 * plain[:, [3, 40]].mean()
    assert weighted.mean() < 2 * plain.mean()


@pytest.mark.slow
def test_loading_finds_the_inputs_that_are_large(policy):
    layers, form = policy.params["layers"], FrozenForm("int4", "float32")
    norm = {"scale": layers["mlp_norm"]["scale"].at[1, 5].set(1000.0)}
    params = policy.params | {"layers": layers | {"mlp_norm": norm}}
    base = converted(policy.model.with_form(form).decoder, params)
    errors = np.square(merged(base)["layers"]["up"]["kernel"] - layers["up"]["kernel"]).mean(axis=1)
    assert errors[1, 5] < 0.01 * errors[0, 5]


@pytest.mark.parametrize(
    ("compute", "published", "wanted", "form"),
    [
        ("bfloat16", "bfloat16", None, FrozenForm("bfloat16", "bfloat16")),
        ("bfloat16", "float32", None, FrozenForm("float32", "float32")),
        ("float16", "bfloat16", None, FrozenForm("float16", "float16")),
        ("float32", "bfloat16", None, FrozenForm("float32", "float32")),
        ("float16", "float32", "int4", FrozenForm("int4", "float16")),
    ],
)
@only_on_cpu("an accelerator can use more types")
def test_a_base_stays_as_published_where_the_device_can_use_that(
    policy, compute, published, wanted, form
):
    decoder = replace(policy.model.decoder, dtype=jnp.dtype(compute))
    assert choose_form(decoder, wanted, published) == form


def test_the_published_type_is_that_of_the_tensors_whatever_the_config_says(tmp_path):
    folder = tiny.write_model(tmp_path, torch_dtype="bfloat16")
    assert published_dtype(folder) == "float32"
    tensors = load_file(file := folder / "model.safetensors")
    save_file({name: array.astype(np.float16) for name, array in tensors.items()}, file)
    assert published_dtype(folder) == "float16"
    file.unlink()
    assert published_dtype(folder) == "bfloat16"


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [ONE_DEVICE, "expert=2,tensor=2"])
def test_a_base_is_the_same_from_files_devices_and_the_host(tmp_path, mesh):
    loaded = jaxrl4llm.load(
        folder := tiny.write_model(tmp_path, **tiny.VARIANTS["qwen3_moe"]), mesh=mesh
    )
    decoder = loaded.model.with_form(FrozenForm("int8", "float32")).decoder
    read = read_weights(folder, decoder)
    for params in (loaded.params, jax.device_get(loaded.params)):
        assert_trees_identical(converted(decoder, params), read)
    described = jax.tree.map(
        lambda x: (x.shape, x.dtype, x.sharding), (read, weight_shapes(decoder))
    )
    assert described[0] == described[1]
    assert "int8" in read["frozen"][0]["experts"]["down"]
    largest = max(float(abs(leaf).max()) for leaf in jax.tree.leaves(loaded.params["layers"]))
    assert_trees_close(merged(read), loaded.params, atol=2 * largest / 255)


@pytest.mark.parametrize("dtype", [None, "int4"])
def test_the_sampler_reads_the_learners_own_arrays(policy, dtype):
    trainer = learner(policy.model, lora_rank=2, base_dtype=dtype)
    state = trainer.init(policy.params)
    decoder = policy.model.with_form(trainer.policy_form).decoder
    sampled = jax.tree.leaves(copy_for_sampling(decoder, trainer.policy(state)))
    base = {id(array) for array in jax.tree.leaves(state.frozen)}
    assert base <= set(map(id, sampled))
    own = sum(array.nbytes for array in sampled if id(array) not in base)
    assert unshared_bytes(decoder, decoder) == own


def test_in_bfloat16_a_layer_shows_all_of_an_adapter_that_merging_would_hide(policy):
    random, layer = (
        np.random.default_rng(0),
        Linear(policy.model.decoder.mesh, 256, False, None, None),
    )
    x, kernel, a = (random.normal(size=(n, 64)).astype(jnp.bfloat16) for n in (2048, 256, 4))
    b = random.normal(0, 2e-4, (256, 4)).astype(np.float32)
    change = b @ a.astype(np.float32)
    exact = x.astype(np.float32) @ change.T

    def outputs(**weights):
        return np.asarray(layer.apply({"params": weights}, jnp.asarray(x)), np.float32)

    def share_seen(**weights):
        return ((outputs(**weights) - outputs(kernel=kernel)) * exact).sum() / (exact**2).sum()

    assert share_seen(kernel=kernel, a=a, b=b) == pytest.approx(1, abs=0.03)
    assert share_seen(kernel=(kernel.astype(np.float32) + change).astype(kernel.dtype)) < 0.5
