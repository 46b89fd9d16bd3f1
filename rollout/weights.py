"""The sampler's own copy of a policy's weights, from wherever the learner keeps them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl4llm.base.protocols import Params
from jaxrl4llm.models.decoder import Decoder, unstack
from jaxrl4llm.models.lora import merged
from jaxrl4llm.sharding.mesh import device_memory
from jaxrl4llm.sharding.room import bytes_per_device
from jaxrl4llm.sharding.rules import param_shardings, placed_shapes
from jaxrl4llm.sharding.transfer import in_step, mesh_of, move

# Gathering weights for every token is slow, so they are split only beyond this share of a device.
_WEIGHT_SHARE = 0.35


@functools.lru_cache(maxsize=16)
def sampler_weights(decoder: Decoder) -> Params:
    """Their shapes and shardings."""
    shapes = jax.eval_shape(lambda params: unstack(params, decoder.dtype), decoder.shapes())
    whole = placed_shapes(shapes, decoder.mesh, fsdp=False)
    fits = bytes_per_device(whole) <= _WEIGHT_SHARE * device_memory(decoder.mesh)
    return dict(whole if fits else placed_shapes(shapes, decoder.mesh))


def copy_for_sampling(decoder: Decoder, params: Params) -> Params:
    """Adapters are merged, and matrices rounded, before anything travels."""
    source = mesh_of(params) or decoder.mesh
    converted = converter(decoder, source)(params)
    return dict(converted if in_step(source, decoder.mesh) else move(converted, _targets(decoder)))


@functools.lru_cache(maxsize=16)
def converter(decoder: Decoder, source: jax.sharding.Mesh) -> Any:
    def convert(params: Params) -> Any:
        return jax.tree.map(jnp.copy, unstack(merged(params), decoder.dtype))

    if in_step(source, decoder.mesh):
        return jax.jit(convert, out_shardings=_targets(decoder))
    return jax.jit(convert, out_shardings=param_shardings(sampler_weights(decoder), source))


def _targets(decoder: Decoder) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, sampler_weights(decoder))
