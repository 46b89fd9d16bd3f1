"""How a layer's queries meet keys, and the way that goes through a cache.

Axes: `H` key-value heads, `G` query heads for each of them, `d` a head's width, `L` cached tokens.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl4llm.models.products import contract

# (queries [B, T, H, G, d], keys [B, T, H, d], values, the layer's cache, its window)
# -> (like queries, cache). A window counts the query's own token, and `None` is no limit.
Attend = Callable[[jax.Array, jax.Array, jax.Array, Any, Any], tuple[jax.Array, Any]]


class KV(NamedTuple):
    """One layer's cache: keys `[B, H, d, L]` and values `[B, H, L, d]`, as they are multiplied."""

    keys: jax.Array
    values: jax.Array


def cached(positions: jax.Array) -> Attend:
    """Writes keys and values at `positions` `[B, T]`, then sees the cache up to each of them."""

    def attend(
        q: jax.Array, k: jax.Array, v: jax.Array, cache: KV, window: Any
    ) -> tuple[jax.Array, KV]:
        write = jax.vmap(jax.lax.dynamic_update_slice_in_dim, (0, 0, 0, None))
        cache = KV(
            write(cache.keys, k.transpose(0, 2, 3, 1), positions[:, 0], 2),
            write(cache.values, v.swapaxes(1, 2), positions[:, 0], 1),
        )
        distance = positions[:, :, None] - jnp.arange(cache.values.shape[2])
        visible = distance >= 0 if window is None else (distance >= 0) & (distance < window)
        return _mix(q, cache, visible), cache

    return attend


def _mix(q: jax.Array, kv: KV, visible: jax.Array) -> jax.Array:
    rows, length, heads, group, width = q.shape
    # As plain batched matrix products, which every backend has a fast kernel for.
    queries = q.swapaxes(1, 2).reshape(rows, heads, length * group, width)
    scores = contract("bhqd,bhdl->bhql", queries, kv.keys, jnp.float32) * width**-0.5
    scores = jnp.where(jnp.repeat(visible, group, axis=1)[:, None], scores, -jnp.inf)
    mixed = contract("bhql,bhld->bhqd", jax.nn.softmax(scores).astype(q.dtype), kv.values)
    return mixed.reshape(rows, heads, length, group, width).swapaxes(1, 2)
