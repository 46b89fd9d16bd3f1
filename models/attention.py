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
# The score of a key that is not seen. It is finite, so that a block of only these gives no NaN.
HIDDEN = -1e30


class Softmax(NamedTuple):
    """Attention over the blocks of keys so far, which is `mixed / total` (arXiv:2112.05682)."""

    mixed: jax.Array
    total: jax.Array
    peak: jax.Array

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Softmax":
        """For `[B, H, queries, d]`. It holds one hidden value of 0, so `total` is never 0."""
        ones = jnp.ones((*shape[:-1], 1))
        return cls(jnp.zeros(shape), ones, ones * HIDDEN)

    def add(self, scores: jax.Array, values: jax.Array) -> "Softmax":
        peak = jnp.maximum(self.peak, scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - peak), jnp.exp(self.peak - peak)
        added = contract("bhqs,bhsd->bhqd", weights.astype(values.dtype), values, jnp.float32)
        total = self.total * decay + weights.sum(axis=-1, keepdims=True)
        return Softmax(self.mixed * decay + added, total, peak)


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
