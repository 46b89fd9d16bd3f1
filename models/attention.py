"""How a layer's queries meet keys, and the way that goes through a cache.

Axes: `H` key-value heads, `G` query heads for each of them, `d` a head's width, `L` cached tokens.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import dynamic_slice
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxrl4llm.base.sizes import ceil_div, round_up
from jaxrl4llm.models.products import contract
from jaxrl4llm.sharding.mesh import platform
from jaxrl4llm.sharding.rules import fitted, token_axes

# (queries [B, T, H, G, d], keys [B, T, H, d], values, the layer's cache, its window)
# -> (like queries, cache). A window counts the query's own token, and `None` is no limit.
Attend = Callable[[jax.Array, jax.Array, jax.Array, Any, Any], tuple[jax.Array, Any]]
# The score of a key that is not seen. It is finite, so that a block of only these gives no NaN.
HIDDEN = -1e30
_LANES = 128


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


def cached(positions: jax.Array, mesh: Mesh, active: jax.Array | None = None) -> Attend:
    """Writes keys and values at `positions` `[B, T]`, then sees the cache up to each of them.

    A device reads only the blocks that its `[B]` active rows need. What the other rows get is
    finite, and means nothing.
    """
    needed = jnp.ones(len(positions), bool) if active is None else active

    def attend(
        q: jax.Array, k: jax.Array, v: jax.Array, cache: KV, window: Any
    ) -> tuple[jax.Array, KV]:
        local: Any = partial(_write_and_read, platform(mesh))
        if mesh.size > 1:
            rows, tokens, heads = fitted(mesh, q.shape, *token_axes(q.shape), "tensor").spec
            queries, new, kept = P(rows, tokens, heads), P(rows, None, heads), P(rows, heads)
            specs = (queries, new, new, kept, P(rows), P(rows, tokens), P(rows), P())
            local = jax.shard_map(
                local, mesh=mesh, in_specs=specs, out_specs=(queries, kept), check_vma=False
            )
        mixed, cache = local(q, k, v, cache, positions[:, 0], positions, needed, window)
        return mixed, cache

    return attend


def _write_and_read(
    on: str,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    cache: KV,
    starts: jax.Array,
    positions: jax.Array,
    active: jax.Array,
    window: Any,
) -> tuple[jax.Array, KV]:
    write = jax.vmap(jax.lax.dynamic_update_slice_in_dim, (0, 0, 0, None))
    keys = write(cache.keys, k.transpose(0, 2, 3, 1), starts, 2)
    if on == "tpu" and v.shape[-1] % _LANES:
        # A TPU stores narrow values transposed. Written upright, they would be copied and padded.
        values = write(cache.values.mT, v.transpose(0, 2, 3, 1), starts, 2).mT
    else:
        values = write(cache.values, v.swapaxes(1, 2), starts, 1)
    cache = KV(keys, values)
    rows, length, heads, group, width = q.shape
    latest = jnp.repeat(positions, group, axis=1)
    earliest = jnp.zeros_like(latest) if window is None else jnp.maximum(latest - window + 1, 0)
    # As plain batched matrix products, which every backend has a fast kernel for.
    vectors = q.swapaxes(1, 2).reshape(rows, heads, length * group, width)
    mixed = _read(_Queries(vectors, earliest, latest), active, cache, on == "cpu").astype(q.dtype)
    return mixed.reshape(rows, heads, length, group, width).swapaxes(1, 2), cache


class _Queries(NamedTuple):
    """`[B, H, Q, d]`, and the `[B, Q]` first and last places of the cache that each sees."""

    vectors: jax.Array
    earliest: jax.Array
    latest: jax.Array

    def scores(self, keys: jax.Array, start: Any = 0) -> jax.Array:
        places = start + jnp.arange(keys.shape[3])
        visible = (self.earliest[..., None] <= places) & (places <= self.latest[..., None])
        products = contract("bhqd,bhdl->bhql", self.vectors, keys, jnp.float32)
        return jnp.where(visible[:, None], products * keys.shape[2] ** -0.5, HIDDEN)


def _read(queries: _Queries, active: jax.Array, cache: KV, cpu: bool) -> jax.Array:
    most, multiple = (256, 16) if cpu else (512, _LANES)
    length = cache.values.shape[2]
    if length <= most:
        weights = jax.nn.softmax(queries.scores(cache.keys)).astype(cache.values.dtype)
        return contract("bhql,bhld->bhqd", weights, cache.values)
    block = round_up(ceil_div(length, ceil_div(length, most)), multiple)
    if not cpu:
        return _read_blocks(queries, active, cache, block, 0)

    # A CPU copies a block before it multiplies, which is cheap only if that fits its own cache.
    def alone(row: jax.Array) -> jax.Array:
        own = _Queries(*(column[row][None] for column in queries))
        return _read_blocks(own, active[row][None], cache, block, row)[0]

    return jnp.asarray(jax.lax.map(alone, jnp.arange(len(active))))


def _read_blocks(
    queries: _Queries, active: jax.Array, cache: KV, block: int, first_row: Any
) -> jax.Array:
    (rows, heads, _, width), length = queries.vectors.shape, cache.values.shape[2]

    def visit(index: jax.Array, running: Softmax) -> Softmax:
        # The last block ends with the cache, so it may repeat places that must not count twice.
        start = jnp.minimum(index * block, length - block)
        unseen = queries._replace(earliest=jnp.maximum(queries.earliest, index * block))
        keys = dynamic_slice(cache.keys, (first_row, 0, 0, start), (rows, heads, width, block))
        values = dynamic_slice(cache.values, (first_row, 0, start, 0), (rows, heads, block, width))
        return running.add(unseen.scores(keys, start), values)

    first = queries.earliest.min(where=active[:, None], initial=length) // block
    last = queries.latest.max(where=active[:, None], initial=-1) // block
    done = jax.lax.fori_loop(first, last + 1, visit, Softmax.empty(queries.vectors.shape))
    return jnp.asarray(done.mixed / done.total)
