"""The modules that hold a layer's weights. Each is one level below its layer in `params`."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh

from jaxrl4llm.models.config import DecoderConfig
from jaxrl4llm.models.matmul import SAVED_FOR_BACKWARD, project
from jaxrl4llm.models.quantization import Quantization
from jaxrl4llm.models.rounding import rounded_weights
from jaxrl4llm.sharding.rules import constrain, token_axes

initial = nn.initializers.normal(0.02)


class Linear(nn.Module):
    """A sharded linear layer, which may be quantised or have a LoRA adapter.

    It keeps its kernel as `[out, in]`, like the checkpoints, and computes in the input's type.
    `split` is the mesh axis of its output's features.
    """

    mesh: Mesh
    features: int
    use_bias: bool
    split: str | None
    quantization: Quantization | None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", initial, (self.features, x.shape[-1]))
        # Added to a product that is rounded to 16 bits already, a young adapter would vanish.
        total = jnp.float32 if (has_adapter := self.has_variable("params", "a")) else x.dtype
        # What joins the residual stream can pass float16's largest number.
        result = jnp.float32 if x.dtype == jnp.float16 and not self.split else x.dtype
        if self.quantization:
            scales: Any = self.get_variable("params", "scales")
            y = self.quantization.project(self.mesh, x, kernel, scales)
        else:
            y = project(self.mesh, x, kernel, jnp.promote_types(total, result))
        if has_adapter:
            low = checkpoint_name(
                project(self.mesh, x, self.get_variable("params", "a")), SAVED_FOR_BACKWARD
            )
            y += project(self.mesh, low, self.get_variable("params", "b"), total)
        y = y.astype(result)
        y = checkpoint_name(
            constrain(y, self.mesh, *token_axes(y.shape), self.split), SAVED_FOR_BACKWARD
        )
        if self.use_bias:
            bias = self.param("bias", nn.initializers.zeros, (self.features,))
            y += rounded_weights(bias, x.dtype)
        return y


class Norm(nn.Module):
    """A normalisation layer. Its scale is as checkpoints store it, so exports lose no bit."""

    config: DecoderConfig
    dtype: Any
    has_offset: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        style, eps = self.config.style, self.config.norm_eps
        weights = {"scale": self.param("scale", nn.initializers.ones, x.shape[-1:])}
        if self.has_offset and style.norm_offset:
            weights["scale"] += style.norm_offset
        norm: nn.Module = nn.RMSNorm(eps, dtype=self.dtype, parent=None)
        if style.layer_norm:
            weights["bias"] = self.param("bias", nn.initializers.zeros, x.shape[-1:])
            norm = nn.LayerNorm(eps, dtype=self.dtype, use_fast_variance=False, parent=None)
        return jnp.asarray(norm.apply({"params": weights}, x))


class Vector(nn.Module):
    """A small weight of any shape. It is kept flat, and so is never rounded as matrices are."""

    @nn.compact
    def __call__(self, *shape: int) -> jax.Array:
        return self.param("vector", nn.initializers.zeros, (math.prod(shape),)).reshape(shape)


class Parts(nn.Module):
    """The base of a layer, which makes its modules by name."""

    config: DecoderConfig
    mesh: Mesh
    dtype: Any
    quantization: Quantization | None = None

    def linear(self, name: str, features: int, bias: bool, split: str | None = None) -> Linear:
        return Linear(self.mesh, features, bias, split, self.quantization, name=name)

    def norm(self, name: str, x: jax.Array, *, has_offset: bool = True) -> jax.Array:
        return Norm(self.config, self.dtype, has_offset, name=name)(x)

    def vector(self, name: str, *shape: int) -> jax.Array:
        return Vector(name=name)(*shape)
