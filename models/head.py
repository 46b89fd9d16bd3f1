"""From hidden states to the vocabulary: whole logits for sampling, chunked ones for training."""

import jax
import jax.numpy as jnp

from jaxrl4llm.base.protocols import Params
from jaxrl4llm.base.sizes import ceil_div
from jaxrl4llm.models.decoder import Decoder
from jaxrl4llm.models.products import project
from jaxrl4llm.sharding.rules import constrain, token_axes

# Finite, so that an entropy's `0 * logit` is 0, and it stays finite under a temperature.
_IMPOSSIBLE = -1e20


def logits(decoder: Decoder, params: Params, hidden: jax.Array) -> jax.Array:
    """Float32 `[..., V]`."""
    table = _table(decoder, params)
    scores = project(decoder.mesh, hidden, table, jnp.float32)
    if decoder.token_count == len(table):
        return scores
    return jnp.where(jnp.arange(len(table)) < decoder.token_count, scores, _IMPOSSIBLE)


def logp_and_entropy(
    decoder: Decoder,
    params: Params,
    hidden: jax.Array,
    targets: jax.Array,
    temperatures: jax.Array,
    chunk: int,
) -> tuple[jax.Array, jax.Array]:
    """`[B, T]` each. Logits exist for about `chunk` ids at a time, in the backward pass too."""

    @jax.checkpoint
    def summarize(part: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
        table, ids = part
        scores = project(decoder.mesh, hidden, table, jnp.float32)
        scores = constrain(scores, decoder.mesh, *token_axes(hidden.shape), "tensor")
        scores = jnp.where(ids < decoder.token_count, scores / temperatures[..., None], _IMPOSSIBLE)
        peak = jax.lax.stop_gradient(scores.max(axis=-1))
        shifted = scores - peak[..., None]
        mass = jnp.exp(shifted)
        # A select, since a gather's gradient is a scatter, which shards badly.
        chosen = jnp.where(ids == targets[..., None], scores, 0).sum(axis=-1)
        return peak, mass.sum(axis=-1), (mass * shifted).sum(axis=-1), chosen

    parts = _split(_table(decoder, params), chunk, decoder.mesh.shape["tensor"])
    peaks, masses, moments, chosen = jax.lax.map(summarize, parts)
    offsets = peaks - peaks.max(axis=0)
    total = (jnp.exp(offsets) * masses).sum(axis=0)
    mean = (jnp.exp(offsets) * (moments + offsets * masses)).sum(axis=0) / total
    return chosen.sum(axis=0) - peaks.max(axis=0) - jnp.log(total), jnp.log(total) - mean


def _table(decoder: Decoder, params: Params) -> jax.Array:
    return jnp.asarray(params["embedding" if decoder.config.tied else "head"])


def _split(table: jax.Array, chunk: int, shards: int) -> tuple[jax.Array, jax.Array]:
    """Chunks of the table with their ids. Each draws on every tensor shard alike."""
    count = ceil_div(len(table), chunk)
    size = ceil_div(len(table), count * shards)
    padded = jnp.pad(table, [(0, shards * count * size - len(table)), (0, 0)])

    def deal(rows: jax.Array) -> jax.Array:
        rest = rows.shape[1:]
        return rows.reshape(shards, count, size, *rest).swapaxes(0, 1).reshape(count, -1, *rest)

    return deal(padded), deal(jnp.arange(len(padded)))
