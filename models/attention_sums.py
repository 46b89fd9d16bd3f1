"""Packed attention that also reports where each head looks, a pair of blocks at a time."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl4llm.models.attention import Attend
from jaxrl4llm.models.packed_attention import (
    Plan,
    block_scores,
    from_blocks,
    make_plan,
    mix,
    narrowed,
    to_blocks,
)


class Sums(NamedTuple):
    """`[B, T, H, G]` each, with `P[t, s]` a head's attention of position `t` on `s`.

    Attributes:
        reach: At `t`, the sum over `s` of `P[t, s] (t - s)`.
        near_reach: The same, with the distance capped at the window.
        received: At `s`, the sum of `P[t, s]` over the `t` that are within the horizon.
    """

    reach: jax.Array
    near_reach: jax.Array
    received: jax.Array


def summing(
    segments: jax.Array,
    parents: jax.Array,
    positions: jax.Array,
    block: int,
    window: int,
    horizon: tuple[int, int],
) -> Attend:
    """Like `packed`. A layer's cache goes in as whether `Sums` are wanted, and out as those."""
    whole = make_plan(segments, parents, positions, block)

    def attend(
        q: jax.Array, k: jax.Array, v: jax.Array, wanted: Any, sliding: Any
    ) -> tuple[jax.Array, Sums]:
        plan = narrowed(whole, sliding)
        queries, keys = to_blocks(q, block), to_blocks(k, block)
        mixed, log_total = mix(queries, keys, to_blocks(v, block), plan)

        def measure() -> Sums:
            sums = _sums(queries, keys, log_total, plan, window, horizon)
            return Sums(*(from_blocks(part, q.shape[:-1]) for part in sums))

        sums = jax.lax.cond(wanted, measure, lambda: Sums(*jnp.zeros((3, *q.shape[:-1]))))
        return from_blocks(mixed, q.shape), sums

    return attend


def _sums(
    q: jax.Array,
    k: jax.Array,
    log_total: jax.Array,
    plan: Plan,
    window: int,
    horizon: tuple[int, int],
) -> Sums:
    """In blocks, `[n, B, H, S, G]`."""
    (count, rows, heads, block, _), places = k.shape, plan.positions
    zeros = jnp.zeros((rows, heads, block, q.shape[3] // block))

    def query_block(received: jax.Array, i: jax.Array) -> tuple[jax.Array, Any]:
        def visit(step: jax.Array, running: Sums) -> Sums:
            j = plan.order[i, step]
            weights = jnp.exp(block_scores(q[i], k[j], plan, i, j) - log_total[i])
            weights = weights.reshape(*zeros.shape, block)
            distance = (places[i][:, :, None] - places[j][:, None, :])[:, None, :, None]
            ahead = (distance >= horizon[0]) & (distance <= horizon[1])
            return Sums(
                running.reach + (weights * distance).sum(axis=-1),
                running.near_reach + (weights * jnp.minimum(distance, window)).sum(axis=-1),
                running.received.at[j].add((weights * ahead).sum(axis=2).mT),
            )

        sums = jax.lax.fori_loop(0, plan.visits[i], visit, Sums(zeros, zeros, received))
        return sums.received, (sums.reach, sums.near_reach)

    received, reaches = jax.lax.scan(
        query_block, jnp.zeros((count, *zeros.shape)), jnp.arange(count)
    )
    return Sums(reaches[0], reaches[1], received)
