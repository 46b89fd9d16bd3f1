"""The critic's loss."""

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from jaxrl4llm.base.arrays import masked
from jaxrl4llm.losses.aggregation import Aggregation, aggregate


def value(
    values: ArrayLike,
    old_values: ArrayLike,
    returns: ArrayLike,
    mask: ArrayLike,
    *,
    clip: float | None = 0.5,
    agg: Aggregation = "token_mean",
) -> jax.Array:
    """`agg(max((V - R)^2, (V_c - R)^2)) / 2`, from `[B, T]` (arXiv:2005.12729, section 3).

    `V_c` is `V` held to within `clip` of the old value. `clip=None` leaves the plain squared error.

    >>> value([[1.0]], [[0.0]], [[1.0]], [[1]], clip=0.5).item()
    0.125
    """
    keep, values, old_values, returns = masked(mask, values, old_values, returns)
    return aggregate(value_error(values, old_values, returns, clip), keep, agg)


def value_error(
    values: jax.Array, old_values: jax.Array, returns: jax.Array, clip: float | None
) -> jax.Array:
    old_values, returns = stop_gradient((old_values, returns))
    free = 0.5 * (values - returns) ** 2
    if clip is None:
        return free
    held = 0.5 * (old_values + jnp.clip(values - old_values, -clip, clip) - returns) ** 2
    return jnp.where(held > free, held, free)
