"""A forward pass without packing, blocks or a cache, as a reference for those."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl4llm.models.params import unstack
from tests.support import tiny


@jax.default_matmul_precision("highest")
def unpacked_hidden(decoder, params, batch, watch=lambda weights: None):
    """Returns the hidden states that predict the replies' tokens, with one sequence in each row.

    It uses ordinary causal attention, whose weights it passes to `watch`.
    """
    rows = [
        np.r_[p[:n], t]
        for p, n, t in zip(batch.prompts, batch.prompt_lengths, batch.tokens, strict=True)
    ]
    width = batch.prompts.shape[1] + batch.tokens.shape[1]
    tokens = np.array([np.pad(row, (0, width - len(row))) for row in rows])
    inputs = params["embedding"][tokens]
    if (marks := np.nonzero(tokens < 0))[0].size:
        inputs = inputs.at[marks].set(
            batch.embeddings[marks[0], np.cumsum(tokens < 0, 1)[marks] - 1]
        )

    def attend(q, k, v, cache, window, cap):
        distance = np.arange(width)[:, None] - np.arange(width)
        visible = (distance >= 0) & (distance < (width if window is None else window))
        scores = jnp.einsum("bthgd,bshd->bhgts", q, k) / np.sqrt(q.shape[-1])
        weights = jax.nn.softmax(jnp.where(visible, scores, -np.inf))
        watch(weights.reshape(len(q), -1, width, width))
        return jnp.einsum("bhgts,bshd->bthgd", weights, v), cache

    positions = np.broadcast_to(np.arange(width), tokens.shape)
    hidden, _ = decoder.apply(
        unstack(decoder.config, params, np.float32), inputs, positions, attend
    )
    places = batch.prompt_lengths[:, None] - 1 + np.arange(batch.tokens.shape[1])
    return hidden[np.arange(len(tokens))[:, None], places]


@jax.default_matmul_precision("highest")
def unpacked_logp(decoder, params, batch):
    """Returns the log-probabilities of the replies' tokens, from whole logits."""
    logits = unpacked_hidden(decoder, params, batch) @ params["embedding"][: tiny.TOKEN_COUNT].T
    logp = jax.nn.log_softmax(logits / batch.temperatures[:, None, None])
    return jnp.take_along_axis(logp, batch.tokens[..., None], axis=-1)[..., 0]
