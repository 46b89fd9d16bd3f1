"""Weight sync: the sampler's weights, from wherever the learner has them.

Whole weights are copied, since the learner donates them. A frozen base is shared, as far as the
sampler would place it alike.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrl4llm.base.protocols import Params
from jaxrl4llm.models.config import Mixer
from jaxrl4llm.models.decoder import Decoder
from jaxrl4llm.models.freezing import folded, weight_shapes
from jaxrl4llm.models.logit_transfer import LogitTransferDecoder
from jaxrl4llm.models.own.decoder import FlaxDecoder
from jaxrl4llm.models.params import (
    places_in_stacks,
    select,
    unstack,
    with_matrices_in,
    without_tower,
)
from jaxrl4llm.models.quantization import Quantization
from jaxrl4llm.models.rounding import rounded_weights
from jaxrl4llm.sharding.memory import bytes_per_device, program_bytes
from jaxrl4llm.sharding.mesh import device_memory
from jaxrl4llm.sharding.rules import param_shardings, placed_shapes, replicated
from jaxrl4llm.sharding.transfer import from_host, mesh_of, move, same_device_order
from jaxrl4llm.sharding.waiting import paced

# Gathering weights for every token is slow, so they are split only beyond this share of a device.
_WEIGHT_SHARE = 0.35


@functools.lru_cache(maxsize=16)
def sampler_weights(decoder: Decoder) -> Params:
    """Returns the shapes and shardings of the sampler's weights."""
    if isinstance(decoder, LogitTransferDecoder):
        scale = jax.ShapeDtypeStruct((), np.float32, sharding=replicated(decoder.mesh))
        return decoder.join(map(sampler_weights, decoder.members), scale)
    if isinstance(decoder, FlaxDecoder):
        return weight_shapes(decoder)
    if decoder.frozen:
        return _placed(decoder, _frozen_shapes(decoder, weight_shapes(decoder)))
    convert = functools.partial(
        unstack, decoder.config, dtype=decoder.dtype, quantization=decoder.quantization
    )
    return _placed(decoder, jax.eval_shape(convert, without_tower(decoder.shapes())))


def unshared_bytes(decoder: Decoder, source: Decoder) -> int:
    """Returns the bytes of the sampler's weights that it does not share with those of `source`."""
    if isinstance(decoder, LogitTransferDecoder):
        return sum(unshared_bytes(one, replace(one, mesh=source.mesh)) for one in decoder.members)
    target = sampler_weights(decoder)
    if not decoder.frozen:
        return bytes_per_device(target)
    given = dict(jax.tree.leaves_with_path(_listed(weight_shapes(source))))
    return sum(
        bytes_per_device(like)
        for path, like in jax.tree.leaves_with_path(target)
        if path[-1].key in ("a", "b") or not (path in given and _is_like(given[path], like))
    )


def copy_for_sampling(decoder: Decoder, params: Params) -> Params:
    """Returns the sampler's weights, made a layer at a time, so that little is ever held twice.

    Matrices are rounded before anything travels, and adapters stay unmerged.
    """
    if isinstance(decoder, LogitTransferDecoder):
        scale = from_host(params["shift"]["scale"], replicated(decoder.mesh))
        return decoder.join((copy_for_sampling(*member) for member in decoder.split(params)), scale)
    if "frozen" in params:
        return _shared_for_sampling(decoder, folded(params))
    decoder = replace(decoder, frozen=None)
    converter = _converter(decoder, mesh_of(params) or decoder.mesh)
    stacked, rest = _split_layers(params)
    layers = [
        paced(decoder.mesh, converter.layers[mixer](*_layer_inputs(decoder, stacked, index)))
        for index, mixer in enumerate(decoder.config.mixers)
    ]
    return {**converter.rest(rest), "layers": layers}


def copying_bytes(decoder: Decoder, params: Params) -> int:
    """Compiles the copy for these shapes, and returns the bytes it needs on their devices."""
    if decoder.frozen or isinstance(decoder, FlaxDecoder):
        # At most one array is gathered at a time.
        largest = max(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(params))
        return 0 if decoder.mesh.size == 1 and mesh_of(params) == decoder.mesh else int(largest)
    converter = _converter(decoder, mesh_of(params) or decoder.mesh)
    stacked, rest = _split_layers(params)
    mixers = decoder.config.mixers
    layers = (
        conversion.working_bytes(*_layer_inputs(decoder, stacked, mixers.index(mixer)))
        for mixer, conversion in converter.layers.items()
    )
    return max(*layers, converter.rest.working_bytes(rest))


def _layer_inputs(decoder: Decoder, stacked: Params, index: int) -> tuple[Params, Any]:
    places = places_in_stacks(decoder.config, stacked, index)
    return {name: stacked[name] for name in places}, jax.tree.map(np.int32, places)


def _placed(decoder: Decoder, shapes: Params) -> Params:
    whole = placed_shapes(shapes, decoder.mesh, fsdp=False)
    fits = bytes_per_device(whole) <= _WEIGHT_SHARE * device_memory(decoder.mesh)
    return dict(whole if fits else placed_shapes(shapes, decoder.mesh))


def _listed(params: Params) -> Params:
    """Returns a frozen base as the decoder unrolls it."""
    rest = {name: tree for name, tree in without_tower(params).items() if name != "frozen"}
    return rest | {"layers": params["frozen"]}


def _frozen_shapes(decoder: Decoder, params: Params) -> Params:
    """Returns the shapes of the sampler's weights, given a frozen base with folded adapters."""
    listed = _listed(params)
    if decoder.quantization:
        listed["layers"] = list(map(_rounder(decoder.quantization).eval_shape, listed["layers"]))

    def narrowed(leaf: Any) -> jax.ShapeDtypeStruct:
        is_wide = leaf.ndim > 1 and leaf.dtype.itemsize > decoder.dtype.itemsize
        return jax.ShapeDtypeStruct(leaf.shape, decoder.dtype if is_wide else leaf.dtype)

    return dict(jax.tree.map(narrowed, listed))


def _shared_for_sampling(decoder: Decoder, params: Params) -> Params:
    def placed(array: jax.Array, like: jax.ShapeDtypeStruct) -> Any:
        if _is_like(array, like):
            return array
        if same_device_order(mesh_of(array) or decoder.mesh, decoder.mesh):
            return paced(decoder.mesh, _caster(like.dtype, like.sharding)(array))
        return move(rounded_weights(array, like.dtype), like.sharding)

    target, listed = _placed(decoder, _frozen_shapes(decoder, params)), _listed(params)
    if decoder.quantization:
        listed["layers"] = list(map(_rounder(decoder.quantization), listed["layers"]))
    return dict(jax.tree.map(placed, listed, target))


def _is_like(array: Any, like: jax.ShapeDtypeStruct) -> bool:
    return bool(
        (array.dtype, mesh_of(array)) == (like.dtype, mesh_of(like))
        and array.sharding.is_equivalent_to(like.sharding, like.ndim)
    )


@functools.lru_cache(maxsize=8)
def _rounder(quantization: Quantization) -> Any:
    return jax.jit(quantization.stored)


@functools.lru_cache(maxsize=64)
def _caster(dtype: Any, sharding: Any) -> Any:
    return jax.jit(lambda array: rounded_weights(array, dtype), out_shardings=sharding)


class _Conversion:
    """A jitted function that runs on the `source` mesh, with results placed like `target`."""

    def __init__(self, function: Callable[..., Params], source: Mesh, target: Params) -> None:
        self._target, self._shardings = target, jax.tree.map(lambda leaf: leaf.sharding, target)
        self._changes_devices = not same_device_order(source, mesh_of(target) or source)
        placed = param_shardings(target, source) if self._changes_devices else self._shardings
        self._run = jax.jit(
            lambda *inputs: jax.tree.map(jnp.copy, function(*inputs)), out_shardings=placed
        )

    def __call__(self, *inputs: Any) -> Params:
        converted = self._run(*inputs)
        return dict(move(converted, self._shardings) if self._changes_devices else converted)

    def working_bytes(self, held: Params, *others: Any) -> int:
        size = program_bytes(self._run.lower(held, *others).compile(), held)
        if not self._changes_devices:  # The result takes the old copy's place.
            return max(size - bytes_per_device(self._target), 0)
        leaves = jax.tree.leaves(self._target)  # Each is gathered, and then cut.
        return int(size + 2 * max(leaf.size * leaf.dtype.itemsize for leaf in leaves))


class _Converter(NamedTuple):
    """The programs of a copy: one for each kind of layer, and one for all other weights."""

    layers: dict[Mixer, _Conversion]
    rest: _Conversion


@functools.lru_cache(maxsize=16)
def _converter(decoder: Decoder, source: Mesh) -> _Converter:
    rounded = functools.partial(with_matrices_in, dtype=decoder.dtype)

    def layer(stacked: Params, places: Any) -> Params:
        selected = select(stacked, places)
        return rounded(decoder.quantization.stored(selected) if decoder.quantization else selected)

    layers, rest = _split_layers(sampler_weights(decoder))
    targets = dict(zip(decoder.config.mixers, layers, strict=True))
    conversions = {mixer: _Conversion(layer, source, target) for mixer, target in targets.items()}
    return _Converter(conversions, _Conversion(rounded, source, rest))


def _split_layers(params: Params) -> tuple[Any, Params]:
    return params["layers"], {
        name: tree for name, tree in without_tower(params).items() if name != "layers"
    }
