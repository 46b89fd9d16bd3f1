"""The language-model head, from hidden states to the logits of the whole vocabulary."""

import functools

import jax
import jax.numpy as jnp

from jaxrl4llm.base.protocols import Params
from jaxrl4llm.models.attention.core import capped
from jaxrl4llm.models.decoder import Decoder
from jaxrl4llm.models.matmul import project
from jaxrl4llm.models.rounding import rounded_weights

# Finite, so that an entropy's `0 * logit` is 0, and it stays finite under a temperature.
MASKED_LOGIT = -1e20


@functools.singledispatch
def logits(decoder: Decoder, params: Params, hidden: jax.Array) -> jax.Array:
    """Returns float32 logits `[..., V]`. Ids that the tokenizer lacks get no probability."""
    table = head_matrix(decoder, params)
    scores = capped(project(decoder.mesh, hidden, table, jnp.float32), decoder.config.logit_cap)
    if decoder.token_count == len(table):
        return scores
    return jnp.where(jnp.arange(len(table)) < decoder.token_count, scores, MASKED_LOGIT)


def without_forbidden(scores: jax.Array, forbidden: jax.Array | None) -> jax.Array:
    """Masks `[..., V]` scores where `[..., words]` has their bit set, as in `Completion.masks`."""
    if forbidden is None:
        return scores
    bits = (forbidden[..., None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
    bits = bits.reshape(*forbidden.shape[:-1], -1)[..., : scores.shape[-1]]
    padding = [(0, 0)] * (bits.ndim - 1) + [(0, scores.shape[-1] - bits.shape[-1])]
    return jnp.where(jnp.pad(bits, padding), MASKED_LOGIT, scores)


def head_matrix(decoder: Decoder, params: Params) -> jax.Array:
    """Returns the head's `[V, D]` matrix, which may be the tied embedding table.

    It has the values that the sampler's does, whatever chunks it is then cut into.
    """
    table = params["embedding" if decoder.config.tied else "head"]
    return jnp.asarray(rounded_weights(table, decoder.dtype), table.dtype)
