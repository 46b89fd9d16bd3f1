"""Conversions of a decoder's parameters between the forms that training and decoding use."""

from collections.abc import Iterator, Mapping
from operator import itemgetter
from typing import Any

import jax

from jaxrl4llm.base.protocols import Params
from jaxrl4llm.models.config import DecoderConfig
from jaxrl4llm.models.quantization import Quantization
from jaxrl4llm.models.rounding import rounded_weights


def without_tower(params: Params) -> Params:
    """Returns the parameters without those of the vision tower."""
    return {name: tree for name, tree in params.items() if name != "vision"}


def depth(params: Params) -> int:
    """Returns the number of layers in parameters that are stacked or frozen."""
    return len(params.get("frozen", ())) or max(map(len, jax.tree.leaves(params["layers"])))


def places_in_stacks(config: DecoderConfig, stacked: Params, layer: int) -> dict[str, int]:
    """Returns each module that a layer has, with the layer's index in that module's arrays."""
    having = {name: config.layers_with(name) for name in stacked}
    return {name: layers.index(layer) for name, layers in having.items() if layer in layers}


def select(stacked: Params, places: Mapping[str, Any]) -> Params:
    """Returns one layer's modules, given its `places_in_stacks`."""
    return {name: jax.tree.map(itemgetter(at), stacked[name]) for name, at in places.items()}


def each_layer(config: DecoderConfig, stacked: Params) -> Iterator[Params]:
    for layer in range(config.layers):
        yield select(stacked, places_in_stacks(config, stacked, layer))


def unstack(
    config: DecoderConfig, params: Params, dtype: Any, quantization: Quantization | None = None
) -> Params:
    """Converts parameters for decoding: a list of layers, with matrices in `dtype`."""
    layers = list(each_layer(config, params["layers"]))
    layers = [quantization.stored(layer) for layer in layers] if quantization else layers
    return with_matrices_in({**params, "layers": layers}, dtype)


def with_matrices_in(params: Params, dtype: Any) -> Params:
    def cast(leaf: jax.Array) -> jax.Array:
        return rounded_weights(leaf, dtype) if leaf.ndim > 1 and leaf.dtype.itemsize > 1 else leaf

    return dict(jax.tree.map(cast, params))


def for_inference(params: Params, dtype: Any) -> Params:
    """Converts a model that is not trained: stacked layers get matrices in the compute type."""
    if "layers" not in params or "frozen" in params:
        return params
    layers = jax.tree.map(
        lambda x: rounded_weights(x, dtype) if x.ndim > 2 else x, params["layers"]
    )
    return params | {"layers": layers}


def first_layers(config: DecoderConfig, params: Params) -> Params:
    """Returns the parameters of as many layers as `config` has, without a head."""
    counts = {name: len(config.layers_with(name)) for name in params["layers"]}
    layers = select(params["layers"], {name: slice(n) for name, n in counts.items() if n})
    others = ("head", "score", "value", "vision", "frozen")
    return {name: tree for name, tree in params.items() if name not in others} | {"layers": layers}


def parameter_count(params: Params) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(params))
