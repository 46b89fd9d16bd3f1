"""Advantage estimators as pure functions of arrays. They need JAX and chex alone.

Group ids are any integers, in any order, and groups may differ in size. A group whose rewards are
all equal, such as a group of one, gets exactly 0. Rows outside `valid` get 0 and affect no other.
"""

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

__all__ = ["grpo", "lite_ppo"]


def grpo(
    rewards: ArrayLike,
    group_ids: ArrayLike,
    *,
    eps: float = 1e-6,
    ddof: int = 1,
    valid: ArrayLike | None = None,
) -> jax.Array:
    """`(R - mean of the group) / (std of the group + eps)`, all `[B]` (arXiv:2402.03300)."""
    groups = _Groups(rewards, group_ids, valid)
    return _divide(groups.centered(), groups.std(ddof) + eps)


def lite_ppo(
    rewards: ArrayLike,
    group_ids: ArrayLike,
    *,
    eps: float = 1e-6,
    ddof: int = 1,
    valid: ArrayLike | None = None,
) -> jax.Array:
    """`(R - mean of the group) / (std of the batch + eps)`, all `[B]` (arXiv:2508.08221)."""
    batch = _Groups(rewards, jnp.zeros_like(jnp.asarray(group_ids)), valid)
    return _divide(_Groups(rewards, group_ids, valid).centered(), batch.std(ddof) + eps)


class _Groups:
    """Statistics of each row's group, as `[B]` arrays."""

    def __init__(self, rewards: ArrayLike, group_ids: ArrayLike, valid: ArrayLike | None) -> None:
        rewards, ids = jnp.asarray(rewards), jnp.asarray(group_ids)
        self.valid = jnp.ones(ids.shape, bool) if valid is None else jnp.asarray(valid) != 0
        chex.assert_rank(rewards, 1)
        chex.assert_equal_shape([rewards, ids, self.valid])
        self.rewards = rewards.astype(jnp.promote_types(rewards.dtype, jnp.float32))
        self.index = jnp.searchsorted(jnp.sort(ids), ids)
        self.size = self.sum(jnp.ones_like(self.rewards))

    def sum(self, values: jax.Array) -> jax.Array:
        counted = jnp.where(self.valid, values, 0)
        return jax.ops.segment_sum(counted, self.index, len(values))[self.index]

    def centered(self) -> jax.Array:
        # Measured from the group's best, tied rewards are exact zeros. A rounded mean would leave
        # noise, which dividing by a tiny deviation turns into an advantage.
        counted = jnp.where(self.valid, self.rewards, -jnp.inf)
        best = jax.ops.segment_max(counted, self.index, len(counted))[self.index]
        shifted = jnp.where(self.valid, self.rewards - best, 0)
        return jnp.where(self.valid, shifted - self.sum(shifted) / jnp.maximum(self.size, 1), 0)

    def std(self, ddof: int) -> jax.Array:
        variance = self.sum(self.centered() ** 2) / jnp.maximum(self.size - ddof, 1)
        return jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))


def _divide(centered: jax.Array, scale: jax.Array) -> jax.Array:
    return centered / jnp.where(scale == 0, 1, scale)
