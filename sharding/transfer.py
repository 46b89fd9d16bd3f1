"""Puts arrays on a mesh, moves them between meshes and fetches them, on any number of hosts."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxrl4llm.sharding.rules import replicated

# A shard: the indices that it holds of each dimension.
Spans = tuple[range, ...]


def assemble(like: jax.ShapeDtypeStruct, read: Callable[[Spans], Any]) -> jax.Array:
    """An array whose shards come from `read`, one at a time, and once however many hold them."""
    holders = defaultdict(list)
    for device, index in like.sharding.addressable_devices_indices_map(like.shape).items():
        spans = tuple(range(size)[part] for size, part in zip(like.shape, index, strict=True))
        holders[spans].append(device)
    shards = []
    for spans, devices in holders.items():
        shard = read(spans)
        shards += jax.block_until_ready([jax.device_put(shard, device) for device in devices])
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards)


def in_step(one: Mesh, other: Mesh) -> bool:
    """Whether one compiled program can take arrays from the one and leave them on the other."""
    return list(one.devices.flat) == list(other.devices.flat)


def move(tree: Any, shardings: Any) -> Any:
    """A copy on other devices or in another layout, made from device to device.

    `jax.device_put` goes through the host when shards change shape, and cannot cross hosts
    everywhere. So each array in turn is gathered on its own mesh, and each host's devices take
    their shards from that host's copy.
    """

    def one(array: jax.Array, target: NamedSharding) -> jax.Array:
        whole = _gathered(array)
        like = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=target)
        return assemble(like, lambda spans: _cut(whole, tuple(map(len, spans)), _corner(spans)))

    return jax.tree.map(one, tree, shardings)


def to_host(array: jax.Array) -> np.ndarray:
    """The whole array. Every host must ask for it."""
    return np.asarray(array if getattr(array, "is_fully_addressable", True) else _gathered(array))


def _gathered(array: Any) -> jax.Array:
    if not array.is_fully_replicated:
        array = _gather_on(array.sharding.mesh)(array)
    return array.addressable_data(0)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=8)
def _gather_on(mesh: Mesh) -> Any:
    return jax.jit(lambda array: array, out_shardings=replicated(mesh))


def _corner(spans: Spans) -> np.ndarray:
    return np.array([span.start for span in spans], np.int32)


@functools.partial(jax.jit, static_argnums=1)
def _cut(whole: jax.Array, shape: tuple[int, ...], corner: jax.Array) -> jax.Array:
    return jax.lax.dynamic_slice(whole, list(corner), shape)
