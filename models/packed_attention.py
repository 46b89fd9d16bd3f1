"""Attention within packed rows, a pair of blocks at a time.

Pairs in which no query sees a key are skipped, so a row of many replies costs about what its
replies would cost apart. Scores are recomputed in the backward pass (arXiv:2205.14135), so memory
grows with the row's length and not with its square.

Axes: `n` blocks of `S` tokens, and `Q = S * G` queries in each.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxrl4llm.models.attention import Attend
from jaxrl4llm.models.products import COSTLY, contract

_HIDDEN = -1e30


class Plan(NamedTuple):
    """The first three are `[n, B, S]`; query block `i` visits `order[i, :visits[i]]`."""

    segments: jax.Array
    parents: jax.Array
    positions: jax.Array
    window: Any
    order: jax.Array
    visits: jax.Array


def packed(segments: jax.Array, parents: jax.Array, positions: jax.Array, block: int) -> Attend:
    """Each token sees its own segment up to itself, and all of its parent segment, within a window.

    Args:
        segments: `[B, T]` ids, with `T` a multiple of `block`.
        parents: `[B, T]` the id of an earlier segment, or one that no segment has.
        positions: `[B, T]` each token's place in its own sequence.
        block: The tokens in a block.
    """
    plan = make_plan(segments, parents, positions, block)

    def attend(
        q: jax.Array, k: jax.Array, v: jax.Array, cache: None, window: Any
    ) -> tuple[jax.Array, None]:
        mixed = _attention(*(to_blocks(x, block) for x in (q, k, v)), narrowed(plan, window))
        return from_blocks(mixed, q.shape), cache

    return attend


def to_blocks(x: jax.Array, block: int) -> jax.Array:
    """From `[B, T, H, (G,) d]` to `[n, B, H, S (* G), d]`."""
    rows, length, heads = x.shape[:3]
    split = x.reshape(rows, length // block, block, heads, -1).transpose(1, 0, 3, 2, 4)
    return split.reshape(length // block, rows, heads, -1, x.shape[-1])


def from_blocks(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    split = x.reshape(*x.shape[:3], shape[1] // len(x), -1)
    return split.transpose(1, 0, 3, 2, 4).reshape(shape)


def make_plan(segments: jax.Array, parents: jax.Array, positions: jax.Array, block: int) -> Plan:
    columns = [x.reshape(len(x), -1, block).swapaxes(0, 1) for x in (segments, parents, positions)]
    unset = jnp.zeros(())
    return _with_visits(Plan(columns[0], columns[1], columns[2], None, unset, unset))


def narrowed(plan: Plan, window: Any) -> Plan:
    """Also skips the blocks that lie beyond a layer's window."""
    return plan if window is None else _with_visits(plan._replace(window=jnp.asarray(window)))


def _with_visits(plan: Plan) -> Plan:
    blocks = jnp.arange(len(plan.segments))
    live = jax.lax.map(lambda i: jax.vmap(lambda j: _visible(plan, i, j).any())(blocks), blocks)
    return plan._replace(order=jnp.argsort(~live, axis=1), visits=live.sum(axis=1))


def _visible(plan: Plan, i: jax.Array, j: jax.Array) -> jax.Array:
    """`[B, S, S]` whether each token of block `i` sees each token of block `j`."""
    offsets = jnp.arange(plan.segments.shape[2])
    causal = (i * len(offsets) + offsets)[:, None] >= j * len(offsets) + offsets
    seen = plan.segments[j][:, None, :]
    if plan.window is not None:
        causal &= plan.positions[i][..., None] - plan.positions[j][:, None, :] < plan.window
    return causal & ((plan.segments[i][..., None] == seen) | (plan.parents[i][..., None] == seen))


def block_scores(q: jax.Array, k: jax.Array, plan: Plan, i: jax.Array, j: jax.Array) -> jax.Array:
    visible = jnp.repeat(_visible(plan, i, j), q.shape[2] // k.shape[2], axis=1)[:, None]
    scores = contract("bhqd,bhsd->bhqs", q, k, jnp.float32) * q.shape[-1] ** -0.5
    return jnp.where(visible, scores, _HIDDEN)


@jax.custom_vjp
def _attention(q: jax.Array, k: jax.Array, v: jax.Array, plan: Plan) -> jax.Array:
    return _forward(q, k, v, plan)[0]


def mix(q: jax.Array, k: jax.Array, v: jax.Array, plan: Plan) -> tuple[jax.Array, jax.Array]:
    """The mixed values, and the logarithm of each query's softmax denominator."""

    def query_block(i: jax.Array) -> tuple[jax.Array, jax.Array]:
        queries = q[i]

        def visit(step: jax.Array, running: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            mixed, total, peak = running
            j = plan.order[i, step]
            scores = block_scores(queries, k[j], plan, i, j)
            new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            added = contract("bhqs,bhsd->bhqd", weights.astype(v.dtype), v[j], jnp.float32)
            return mixed * decay + added, total * decay + weights.sum(-1, keepdims=True), new_peak

        zeros = jnp.zeros((*queries.shape[:-1], 1))
        start = (jnp.zeros(queries.shape), zeros, zeros + _HIDDEN)
        mixed, total, peak = jax.lax.fori_loop(0, plan.visits[i], visit, start)
        return (mixed / total).astype(q.dtype), peak + jnp.log(total)

    mixed, log_total = jax.lax.map(query_block, jnp.arange(len(q)))
    return mixed, log_total


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, plan: Plan) -> tuple[jax.Array, Any]:
    mixed, log_total = (checkpoint_name(result, COSTLY) for result in mix(q, k, v, plan))
    return mixed, (q, k, v, plan, mixed, log_total)


def _backward(saved: Any, d_mixed: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, None]:
    q, k, v, plan, mixed, log_total = saved
    baseline = jnp.sum(mixed.astype(jnp.float32) * d_mixed, axis=-1, keepdims=True)

    def query_block(d_kv: tuple[jax.Array, jax.Array], i: jax.Array) -> tuple[Any, jax.Array]:
        queries, d_out = q[i], d_mixed[i]
        # Transposed once here, so that no product in the loop sums over its left operand's rows.
        queries_t, d_out_t = jax.lax.optimization_barrier((queries.mT, d_out.mT))

        def visit(step: jax.Array, running: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            d_q, d_k, d_v = running
            j = plan.order[i, step]
            weights = jnp.exp(block_scores(queries, k[j], plan, i, j) - log_total[i])
            d_weights = contract("bhqd,bhsd->bhqs", d_out, v[j], jnp.float32)
            d_scores = (weights * (d_weights - baseline[i]) * q.shape[-1] ** -0.5).astype(q.dtype)
            return (
                d_q + contract("bhqs,bhsd->bhqd", d_scores, k[j], jnp.float32),
                _add_at(d_k, j, _over_queries(queries_t, d_scores)),
                _add_at(d_v, j, _over_queries(d_out_t, weights.astype(q.dtype))),
            )

        start = (jnp.zeros(queries.shape), *d_kv)
        d_q, d_k, d_v = jax.lax.fori_loop(0, plan.visits[i], visit, start)
        return (d_k, d_v), d_q

    zeros = jnp.zeros(k.mT.shape)
    (d_k, d_v), d_q = jax.lax.scan(query_block, (zeros, zeros), jnp.arange(len(q)))
    return d_q.astype(q.dtype), d_k.mT.astype(k.dtype), d_v.mT.astype(v.dtype), None


def _over_queries(by_width: jax.Array, by_key: jax.Array) -> jax.Array:
    return contract("bhdq,bhqs->bhds", by_width, by_key, jnp.float32)


def _add_at(blocks: jax.Array, j: jax.Array, addend: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(blocks, blocks[j] + addend, j, axis=0)


_attention.defvjp(_forward, _backward)
