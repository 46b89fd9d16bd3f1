"""Conversions between whole float32 weights and a frozen base with adapters (`frozen.py`).

Those to a frozen base go a layer at a time, so a device never has to hold the float32 model.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrl4llm.base.errors import unknown
from jaxrl4llm.base.protocols import Params
from jaxrl4llm.models.config import has_module
from jaxrl4llm.models.decoder import Decoder
from jaxrl4llm.models.frozen import (
    INTEGER_TYPES,
    FrozenForm,
    dequantized,
    is_quantized,
    joined,
    quantize,
    with_frozen,
)
from jaxrl4llm.models.importance import mean_squares, random_inputs
from jaxrl4llm.models.matmul import contract
from jaxrl4llm.models.params import each_layer, select
from jaxrl4llm.models.rounding import rounded_weights
from jaxrl4llm.sharding.mesh import on_cpu
from jaxrl4llm.sharding.rules import param_shardings, placed_shapes
from jaxrl4llm.sharding.transfer import from_host, mesh_of, stored_on
from jaxrl4llm.sharding.waiting import paced

_BASE_DTYPES = (*INTEGER_TYPES, "bfloat16", "float16", "float32")
_FACTORS = ("a", "b")
_TABLES = ("embedding", "layer_embedding", "head")


def check_base_dtype(dtype: str | None) -> None:
    if dtype is not None and dtype not in _BASE_DTYPES:
        raise unknown("base dtype", dtype, _BASE_DTYPES)


def choose_form(decoder: Decoder, wanted: str | None, published: str = "float32") -> FrozenForm:
    """Returns the form of a frozen base that is made from this decoder's weights.

    Matrices stay as published, unless the device could not multiply them so: a CPU has no mixed
    products, and a GPU that computes in float16 has no bfloat16.
    """
    old, compute = decoder.frozen, decoder.dtype.name
    if old and wanted in (None, old.dtype):
        return old
    widens = compute == "float32" and on_cpu(decoder.mesh)
    lacks_it = (published, compute) == ("bfloat16", "float16")
    usual = compute if widens or lacks_it else published
    tables = compute if wanted in INTEGER_TYPES else wanted or usual
    return FrozenForm(wanted or usual, tables, old.ranks if old else ())


@functools.lru_cache(maxsize=32)
def weight_shapes(decoder: Decoder) -> Params:
    """Returns the shapes and shardings of the decoder's weights, in the form that it has."""
    shapes, form = decoder.shapes(), decoder.frozen
    if not form:
        return dict(placed_shapes(shapes, decoder.mesh))
    one = jax.tree.map(lambda leaf: leaf.update(shape=leaf.shape[1:]), shapes["layers"])
    for name, rank in form.ranks:
        kernel = one[name]["kernel"]
        out, width = kernel.shape
        one[name] |= {
            "a": kernel.update(shape=(rank, width)),
            "b": kernel.update(shape=(out, rank)),
        }
    modules = jax.eval_shape(functools.partial(_frozen_layer, form), one)
    layers = [
        {name: module for name, module in modules.items() if has_module(mixer, name)}
        for mixer in decoder.config.mixers[: decoder.config.layers]
    ]
    rest = jax.eval_shape(functools.partial(_frozen_rest, form), _rest(shapes))
    return dict(placed_shapes(rest | {"frozen": layers}, decoder.mesh))


def converted(decoder: Decoder, params: Params) -> Params:
    """Returns weights of any form in the decoder's. Adapters stay unmerged if that is frozen."""
    form = decoder.frozen
    if not form:
        return stored_on(decoder.mesh, merged(params))  # type: ignore[no-any-return]
    if "frozen" not in params:
        return freeze(decoder, _rest(params), each_layer(decoder.config, params["layers"]))
    params, like = folded(params), weight_shapes(replace(decoder, frozen=replace(form, ranks=())))
    bare = params | {"frozen": [_without_factors(layer) for layer in params["frozen"]]}
    if jax.tree.map(_dtype, bare) == jax.tree.map(_dtype, like):
        return stored_on(decoder.mesh, params)  # type: ignore[no-any-return]
    return freeze(decoder, _rest(params), params["frozen"])


def freeze(decoder: Decoder, rest: Params, layers: Iterable[Params]) -> Params:
    """Builds a frozen base from layers, and all other weights, on the host or on devices."""

    mesh, form = decoder.mesh, decoder.frozen

    def convert(function: Any, tree: Params, *more: Any) -> Params:
        return dict(paced(mesh, _converter(function, form, mesh)(tree, *more)))

    # The tables come one by one and first, since they are the largest arrays.
    base: Params = {"frozen": []}
    for name, tree in rest.items():
        base |= convert(_frozen_rest, _on_mesh(mesh, {name: tree}))
    rounds = form and form.dtype in INTEGER_TYPES
    x, importance = random_inputs(decoder, _rest(base)) if rounds else None, None
    for *kind, stored in zip(decoder.config.mixers, decoder.config.ropes, layers, strict=False):
        layer = _on_mesh(mesh, stored)
        if rounds:
            x, importance = mean_squares(decoder, *kind, layer, x)
        base["frozen"].append(convert(_frozen_layer, layer, importance))
    return base


def folded(params: Params) -> Params:
    """Returns the same model with its attached adapters moved, unmerged, into the frozen layers.

    It shares the base's arrays, and none of the attached ones. Other weights are returned as given.
    """
    if not {"frozen", "layers"} <= params.keys():
        return params
    factors = _fold([_factors(layer) for layer in params["frozen"]], params["layers"])
    layers = map(joined, map(_without_factors, params["frozen"]), factors)
    return _rest(params) | {"frozen": list(layers)}


def merged(params: Params, layers: int | None = None) -> Params:
    """Returns the same model as stacked float32 weights, with its adapters added in.

    A frozen base gives only its first `layers`, if that is set.
    """
    if "frozen" not in params:
        return params
    params = folded(params)
    whole = _merge(_rest(params), params["frozen"][:layers])
    return dict(_on_mesh(mesh, whole, exactly=True) if (mesh := mesh_of(params)) else whole)


def merged_part(params: Params, path: tuple[str, ...], layer: tuple[int, ...]) -> jax.Array:
    """Returns `merged(params)` at a path, and there at `layer`, without computing the rest.

    Attached adapters must be `folded` first.
    """
    if "frozen" in params and path[0] == "layers":
        modules = [each[path[1]] for each in params["frozen"] if path[1] in each]
        return jnp.asarray(_merge_module(modules[layer[0]], path[2]))
    return jnp.asarray(functools.reduce(dict.__getitem__, path, params)[layer], jnp.float32)  # type: ignore[index]


def _frozen_layer(form: FrozenForm, layer: Params, importance: Params | None = None) -> Params:
    def kept(module: str, name: str, node: Any) -> Any:
        if is_quantized(node) and form.dtype in node:
            return node
        array = dequantized(node, jnp.float32)
        if name == "router":
            return rounded_weights(array, form.table_dtype)
        if name in _FACTORS or array.ndim == 1:
            return array
        if form.dtype not in INTEGER_TYPES:
            return rounded_weights(array, form.dtype)
        # What an expert's last matrix is given stays inside the grouped product.
        is_known = (module, name) != ("experts", "down")
        return quantize(array, form.dtype, importance[module] if importance and is_known else None)

    return {
        module: {name: kept(module, name, node) for name, node in parts.items()}
        for module, parts in layer.items()
    }


def _frozen_rest(form: FrozenForm, rest: Params) -> Params:
    tables = (name for name in rest if name in _TABLES)
    return rest | {name: rounded_weights(rest[name], form.table_dtype) for name in tables}


@functools.lru_cache(maxsize=32)
def _converter(function: Any, form: FrozenForm, mesh: Mesh) -> Any:
    def convert(*inputs: Any) -> Any:
        result = function(form, *inputs)
        return jax.lax.with_sharding_constraint(result, param_shardings(result, mesh))

    jitted = jax.jit(convert)
    return lambda *inputs: _on_mesh(mesh, jitted(*inputs), exactly=True)


def _on_mesh(mesh: Mesh, tree: Params, *, exactly: bool = False) -> Any:
    """Puts arrays on the mesh. With `exactly` they are there, and need only their shardings."""
    shardings = param_shardings(tree, mesh)
    if exactly:
        return jax.device_put(tree, shardings)
    if isinstance(jax.tree.leaves(tree)[0], np.ndarray):
        return jax.tree.map(from_host, tree, shardings)
    return stored_on(mesh, tree)


@jax.jit
def _fold(earlier: list[Params], attached: Params) -> list[Params]:
    def places(index: int) -> dict[str, int]:
        names = attached.keys() & earlier[index].keys()
        return {name: sum(name in layer for layer in earlier[:index]) for name in sorted(names)}

    return [joined(layer, select(attached, places(n))) for n, layer in enumerate(earlier)]


@jax.jit
def _merge(rest: Params, frozen: list[Params]) -> Params:
    def layer(alike: list[Params], index: jax.Array) -> Params:
        return {
            name: {part: _merge_module(module, part) for part in module if part not in _FACTORS}
            for name, module in with_frozen(alike, index, {}).items()
        }

    # The modules that the same layers have are merged in one loop.
    groups, stacks = defaultdict[tuple[int, ...], list[str]](list), dict[str, Any]()
    for name in dict.fromkeys(name for each in frozen for name in each):
        groups[tuple(n for n, each in enumerate(frozen) if name in each)].append(name)
    for layers, names in groups.items():
        alike = [{name: frozen[n][name] for name in names} for n in layers]
        stacks |= jax.lax.map(functools.partial(layer, alike), jnp.arange(len(alike)))
    return dict(jax.tree.map(lambda array: array.astype(jnp.float32), rest)) | {"layers": stacks}


@functools.partial(jax.jit, static_argnums=1)
def _merge_module(module: Params, part: str) -> Any:
    array = dequantized(module[part], jnp.float32).astype(jnp.float32)
    if part == "kernel" and "a" in module:
        return array + contract("or,ri->oi", module["b"], module["a"])
    return array


def _rest(params: Params) -> Params:
    return {name: tree for name, tree in params.items() if name not in ("layers", "frozen")}


def _factors(layer: Params) -> Params:
    return {name: {k: v for k, v in each.items() if k in _FACTORS} for name, each in layer.items()}


def _without_factors(layer: Params) -> Params:
    return {
        name: {k: v for k, v in each.items() if k not in _FACTORS} for name, each in layer.items()
    }


def _dtype(array: Any) -> Any:
    return array.dtype
