"""Rounds float32 weights to 16 bits, in a way that keeps small updates on average.

Published weights lie exactly on 16-bit numbers, and RL often moves them by less than half the gap
to the next. Rounding to the nearest would hide such a change from the model. Here each weight has
a threshold of its own within the gap, so a move of a tenth of the gap changes a tenth of them.

The threshold depends only on the weight's row and column. So the sampler and the learner round
alike, on any mesh, and nothing need be stored.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Steps of the R2 sequence, as fractions of 2**32. They spread thresholds evenly along both axes.
_ROW_STEP, _COLUMN_STEP = np.uint32(0xC13FA9A9), np.uint32(0x91E10DA5)


def rounded_weights(weights: Any, dtype: Any) -> Any:
    """Returns weights in `dtype`. Gradients pass through, as in a cast.

    A NumPy array stays on the host.
    """
    dtype = jnp.dtype(dtype)
    if weights.dtype == dtype:
        return weights
    if weights.dtype != np.float32 or dtype.itemsize != 2 or not weights.ndim:
        return weights.astype(dtype)
    return (_dithered if isinstance(weights, np.ndarray) else _differentiable)(weights, dtype)


def _dithered(weights: Any, dtype: Any) -> Any:
    """Adds a fixed fraction of the gap to each weight's magnitude, and then cuts off the rest."""
    library: Any = np if isinstance(weights, np.ndarray) else jnp
    spare = int(jnp.finfo(jnp.float32).nmant - jnp.finfo(dtype).nmant)
    rows, columns = (library.arange(size, dtype=np.uint32) for size in (1, *weights.shape)[-2:])
    fractions = (rows[:, None] * _ROW_STEP + columns * _COLUMN_STEP) >> (32 - spare)
    bits = weights.view(np.uint32) + fractions.reshape(weights.shape[-2:])
    rounded = (bits >> spare << spare).view(np.float32)
    # The sum may carry a NaN's bits over into a number's.
    return library.where(library.isnan(weights), weights, rounded).astype(dtype)


_differentiable = jax.custom_jvp(_dithered, nondiff_argnums=(1,))


@_differentiable.defjvp
def _as_a_cast(dtype: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _differentiable(primals[0], dtype), tangents[0].astype(dtype)
