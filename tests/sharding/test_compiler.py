"""What is done to steer XLA changes no result, and needs no particular XLA."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from jaxrl4llm.models.config import RopeConfig
from jaxrl4llm.models.rope import stored_rotation
from jaxrl4llm.sharding import compiler


@pytest.mark.parametrize("positions", [[[0, 0]], [[0, 7]], [[300], [1]]])
def test_a_stored_rotation_follows_the_formula(positions):
    turn = jax.jit(stored_rotation, static_argnums=1)
    cos, sin = turn(np.array(positions), RopeConfig(tuple(100.0 ** (-np.arange(4) / 4))))
    angles = np.array(positions)[..., None, None] * 100.0 ** (-np.arange(4) / 4) * [[-1], [1]]
    np.testing.assert_allclose(cos + 1j * sin, np.exp(1j * angles), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        (compiler._PRODUCTS_ALONE, True),
        ({"xla_cpu_option_since_removed": True}, False),
        ({"xla_cpu_experimental_ynn_fusion_type": "SINCE_RENAMED"}, False),
    ],
)
def test_an_option_that_xla_refuses_is_left_out(monkeypatch, options, kept):
    monkeypatch.setattr(compiler, "_PRODUCTS_ALONE", options)
    monkeypatch.setattr(compiler, "_is_understood", compiler._is_understood.__wrapped__)
    mesh = Mesh(np.array(jax.devices("cpu")[:1]), ("data",))
    assert compiler.learner_options(mesh) == (options if kept else {})


def test_a_gpu_tunes_no_float32_product_unless_the_user_asks(monkeypatch):
    monkeypatch.setattr(compiler, "platform", lambda mesh: "gpu")
    mesh, flag = Mesh(np.array(jax.devices("cpu")[:1]), ("data",)), "xla_gpu_enable_triton_gemm"
    assert compiler.sampler_options(mesh, np.dtype("float32")) == {flag: False}
    assert compiler.sampler_options(mesh, np.dtype("float16")) == {}
    monkeypatch.setenv("XLA_FLAGS", f"--{flag}=true")
    assert compiler.learner_options(mesh) == {}
