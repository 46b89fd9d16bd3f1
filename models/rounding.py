"""Rounds float32 weights to 16 bits, in a way that keeps small updates on average.

Published weights lie exactly on 16-bit numbers, and RL often moves them by less than half the gap
to the next. Rounding to the nearest would hide such a change from the model. Here each weight has
a threshold of its own within the gap, so a move of a tenth of the gap changes a tenth of them.

The threshold depends only on the weight's row and column. So the sampler and the learner round
alike, on any mesh, and nothing need be stored.
"""

from functools import partial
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
    if not _is_narrowed(weights, dtype := jnp.dtype(dtype)):
        return weights if weights.dtype == dtype else weights.astype(dtype)
    return (_dithered if isinstance(weights, np.ndarray) else _on_device)(weights, dtype)


def rounded_rows(table: jax.Array, rows: jax.Array, dtype: Any) -> jax.Array:
    """Looks up `rounded_weights(table, dtype)[rows]` in float32, without rounding the others."""
    found = jnp.asarray(table[rows], jnp.float32)
    if not _is_narrowed(table, dtype := jnp.dtype(dtype)):
        return found
    fixed = jax.lax.stop_gradient(found)
    return jnp.asarray(_dithered(fixed, dtype, rows) + (found - fixed))


def _is_narrowed(weights: Any, dtype: Any) -> bool:
    return bool(weights.dtype == np.float32 and dtype.itemsize == 2 and weights.ndim)


def _dithered(weights: Any, dtype: Any, rows: Any = None) -> Any:
    """Adds a fixed fraction of the gap to each weight's magnitude, and then cuts off the rest.

    `rows` numbers the rows, if they were taken from a larger matrix.
    """
    library: Any = np if isinstance(weights, np.ndarray) else jnp
    spare = int(jnp.finfo(jnp.float32).nmant - jnp.finfo(dtype).nmant)
    if rows is None:
        rows = library.arange(weights.shape[-2]) if weights.ndim > 1 else 0
    columns = library.arange(weights.shape[-1], dtype=np.uint32)
    fractions = library.asarray(rows, np.uint32)[..., None] * _ROW_STEP + columns * _COLUMN_STEP
    bits = weights.view(np.uint32) + (fractions >> (32 - spare))
    rounded = (bits >> spare << spare).view(np.float32)
    # The sum may carry a NaN's bits over into a number's.
    return library.where(library.isnan(weights), weights, rounded).astype(dtype)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _differentiable(weights: jax.Array, dtype: Any) -> jax.Array:
    return jnp.asarray(_dithered(weights, dtype))


@_differentiable.defjvp
def _as_a_cast(dtype: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _differentiable(primals[0], dtype), tangents[0].astype(dtype)


# Outside a program, each operation would otherwise allocate a whole array.
_on_device = jax.jit(_differentiable, static_argnums=1)
