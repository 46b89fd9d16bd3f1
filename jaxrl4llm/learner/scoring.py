"""The forward pass of training: packed rows in, each reply's log-probabilities out."""

import jax
import jax.numpy as jnp

from jaxrl4llm.algorithms import Outputs
from jaxrl4llm.base.protocols import Params
from jaxrl4llm.learner.packing import Layout, MicroBatch
from jaxrl4llm.models.decoder import Decoder
from jaxrl4llm.models.head import logp_and_entropy
from jaxrl4llm.models.packed_attention import packed


def score(decoder: Decoder, layout: Layout, params: Params, micro: MicroBatch) -> Outputs:
    """Outputs aligned with `micro.batch`, and 0 outside its mask."""
    rows = micro.packed
    hidden, _ = decoder.apply(
        params,
        decoder.embed(params, rows.tokens),
        rows.positions,
        packed(rows.segments, rows.parents, layout.block),
        remat=layout.remat,
    )
    mask = micro.batch.mask
    places = (micro.starts[:, None] + jnp.arange(mask.shape[1])).reshape(layout.rows, -1)

    def unpack(column: jax.Array) -> jax.Array:
        taken = jnp.take_along_axis(column, places, axis=1, mode="clip")
        return jnp.where(mask, taken.reshape(mask.shape), 0)

    columns = logp_and_entropy(
        decoder, params, hidden, rows.targets, rows.temperatures, layout.logit_chunk
    )
    return Outputs(*map(unpack, columns))
