"""The one table that places parameters on the mesh."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

ROWS = ("data", "fsdp")

# The end of a parameter's path, and the mesh axes of its last dimensions. Matching on the ends
# also places stacked layers and the optimiser's moments. Anything else is replicated.
_RULES: dict[str, tuple[str | None, ...]] = {
    "embedding": ("tensor", "fsdp"),
    "head": ("tensor", "fsdp"),
    "qkv/kernel": ("tensor", "fsdp"),
    "qkv/bias": ("tensor",),
    "out/kernel": ("fsdp", "tensor"),
    "gate/kernel": ("tensor", "fsdp"),
    "gate/bias": ("tensor",),
    "up/kernel": ("tensor", "fsdp"),
    "up/bias": ("tensor",),
    "down/kernel": ("fsdp", "tensor"),
}


def param_shardings(tree: Any, mesh: Mesh, *, fsdp: bool = True) -> Any:
    """A sharding for each array of parameters, or of a state that mirrors them."""

    def place(path: Sequence[Any], leaf: Any) -> NamedSharding:
        name = "/" + jax.tree_util.keystr(tuple(path), simple=True, separator="/")
        axes = next((axes for end, axes in _RULES.items() if name.endswith("/" + end)), ())
        if len(axes) > leaf.ndim:
            return replicated(mesh)
        axes = tuple(None if axis == "fsdp" and not fsdp else axis for axis in axes)
        return fitted(mesh, leaf.shape, *[None] * (leaf.ndim - len(axes)), *axes)

    return jax.tree.map_with_path(place, tree)


def placed_shapes(shapes: Any, mesh: Mesh) -> Any:
    """The same shapes, each with its sharding."""
    return jax.tree.map(
        lambda leaf, at: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=at),
        shapes,
        param_shardings(shapes, mesh),
    )


def fitted(mesh: Mesh, shape: Sequence[int], *axes: str | tuple[str, ...] | None) -> NamedSharding:
    """Splits the leading dimensions over `axes`, leaving whole any that does not divide."""

    def fit(size: int, axis: str | tuple[str, ...] | None) -> str | tuple[str, ...] | None:
        ways = 1
        for name in (axis,) if isinstance(axis, str) else axis or ():
            ways *= mesh.shape[name]
        return axis if ways > 1 and size % ways == 0 else None

    return NamedSharding(mesh, PartitionSpec(*map(fit, shape, axes)))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def constrain(array: jax.Array, mesh: Mesh, *axes: str | tuple[str, ...] | None) -> jax.Array:
    """Inside a jitted function, pins `array` to `fitted` axes."""
    if mesh.size == 1:
        return array
    return jax.lax.with_sharding_constraint(array, fitted(mesh, array.shape, *axes))
