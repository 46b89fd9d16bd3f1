"""Decoding attention on one CPU, where reading the cache would cost as much as all the weights.

Replies that began together read their prompt once, from the slot of the first of them. The rest is
read for a few slots at a time, only as far as those have come, and not at all for idle slots.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import dynamic_slice, dynamic_slice_in_dim, dynamic_update_slice_in_dim

from jaxrl4llm.base.sizes import ceil_div
from jaxrl4llm.models.attention import Attend, Softmax
from jaxrl4llm.models.cache import KV, Queries, earliest_seen, even_block
from jaxrl4llm.models.quantization import narrowed

# A CPU copies a block before it multiplies, which is cheap only if that fits its own cache.
_PROMPT_BLOCK, _REPLY_BLOCK, _TILE = 128, 32, 8


class Rows(NamedTuple):
    """`[B]` each, with the active ones first and those of a family side by side.

    Attributes:
        slots: Where each is in the cache.
        positions: Of the new token.
        active: What the others get is finite, and means nothing.
        families: Ids. A family's slots begin with the same keys and values.
        shared: How many of those are read together, if any.
    """

    slots: jax.Array
    positions: jax.Array
    active: jax.Array
    families: jax.Array
    shared: jax.Array


def cached_for_siblings(rows: Rows, largest_family: int) -> Attend:
    """Like `cached`, for one new token in each of some slots."""
    sharing = rows.active & (rows.shared > 0)
    is_first = sharing & (jnp.diff(rows.families, prepend=-1) != 0)
    firsts = jnp.flatnonzero(is_first, size=len(is_first))

    def attend(
        q: jax.Array, k: jax.Array, v: jax.Array, cache: KV, window: Any
    ) -> tuple[jax.Array, KV]:
        def write(kept: jax.Array, new: jax.Array) -> jax.Array:
            place = kept.at[rows.slots, :, rows.positions]
            return place.set(narrowed(new[:, 0], kept.dtype), unique_indices=True)

        cache = jax.tree.map(write, cache, KV(k, v))
        latest = rows.positions[:, None]
        queries = Queries(q[:, 0], earliest_seen(latest, window), latest)
        prompts = _read_prompts(queries, rows, firsts, is_first.sum(), largest_family, cache)
        empty = Softmax.empty(queries.vectors.shape)
        begun = jax.tree.map(lambda a, b: _for_rows(sharing, a, b), prompts, empty)
        mixed = _for_rows(rows.active, _read_replies(queries, rows, begun, cache), 0)
        return mixed.astype(q.dtype)[:, None], cache

    return attend


def _read_prompts(
    queries: Queries, rows: Rows, firsts: jax.Array, count: jax.Array, size: int, cache: KV
) -> Softmax:
    """A family's `size` rows may reach into those of later ones, which then overwrite them."""
    total, heads, group, width = queries.vectors.shape
    queries, block = _padded(queries, total + size), even_block(cache.length, _PROMPT_BLOCK, 16)

    def family(index: jax.Array, results: Softmax) -> Softmax:
        first = firsts[index]
        own, slot, length = _part(queries, first, size), rows.slots[first], rows.shared[first]
        together = Queries(
            own.vectors.swapaxes(0, 1).reshape(1, heads, size * group, width),
            jnp.repeat(own.earliest.T, group, axis=1),
            jnp.full((1, 1), length - 1),
        )

        def visit(at: jax.Array, running: Softmax) -> Softmax:
            start = jnp.minimum(at * block, cache.length - block)
            corner, shape = (slot, 0, start, 0), (1, heads, block, width)
            part = KV(*(dynamic_slice(kept, corner, shape) for kept in cache))
            return together.add(running, part, start, at * block)

        def put(whole: jax.Array, new: jax.Array) -> jax.Array:
            by_row = new.reshape(heads, size, group, -1).swapaxes(0, 1)
            return dynamic_update_slice_in_dim(whole, by_row, first, axis=0)

        # Siblings are at the same position, so their windows begin at the same place.
        blocks = own.earliest[0, 0] // block, (length - 1) // block + 1
        read = jax.lax.fori_loop(*blocks, visit, Softmax.empty(together.vectors.shape))
        return Softmax(*map(put, results, read))

    results = jax.lax.fori_loop(0, count, family, Softmax.empty(queries.vectors.shape))
    return Softmax(*(column[:total] for column in results))


def _read_replies(queries: Queries, rows: Rows, begun: Softmax, cache: KV) -> jax.Array:
    total, heads, _, width = queries.vectors.shape
    tiles = ceil_div(total, _TILE)
    size, block = ceil_div(total, tiles), min(_REPLY_BLOCK, cache.length)
    queries = queries._replace(earliest=jnp.maximum(queries.earliest, rows.shared[:, None]))
    unread = jnp.where(rows.active, rows.positions + 1 - queries.earliest[:, 0], 0)

    def tile(own: tuple[Queries, jax.Array, jax.Array, Softmax]) -> jax.Array:
        asking, slots, lengths, running = own

        def block_of(slot: jax.Array, start: jax.Array) -> KV:
            corner, shape = (slot, 0, start, 0), (1, heads, block, width)
            return KV(*(dynamic_slice(kept, corner, shape)[0] for kept in cache))

        def visit(at: jax.Array, running: Softmax) -> Softmax:
            wanted = asking.earliest + at * block
            starts = jnp.minimum(wanted, cache.length - block)
            part = jax.vmap(block_of)(slots, starts[:, 0])
            return asking.add(running, part, starts[..., None], wanted)

        blocks = (lengths.max() + block - 1) // block
        return jnp.asarray(jax.lax.fori_loop(0, blocks, visit, running).result)

    columns = _padded((queries, rows.slots, unread, begun), tiles * size)
    split = jax.tree.map(lambda column: column.reshape(tiles, size, *column.shape[1:]), columns)
    return jnp.asarray(jax.lax.map(tile, split).reshape(-1, *queries.vectors.shape[1:])[:total])


def _for_rows(chosen: jax.Array, own: jax.Array, other: Any) -> jax.Array:
    return jnp.where(chosen[:, None, None, None], own, other)


def _padded(columns: Any, rows: int) -> Any:
    return jax.tree.map(
        lambda x: jnp.pad(x, [(0, rows - len(x))] + [(0, 0)] * (x.ndim - 1)), columns
    )


def _part(queries: Queries, first: jax.Array, size: int) -> Queries:
    return Queries(*(dynamic_slice_in_dim(column, first, size) for column in queries))
