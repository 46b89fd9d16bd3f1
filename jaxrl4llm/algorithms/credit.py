"""Stages that turn rewards into the `advantages` column."""

import jax

from jaxrl4llm import advantages
from jaxrl4llm.base.batch import Batch


def group_normalized(batch: Batch, *, eps: float = 1e-6, ddof: int = 1) -> Batch:
    """GRPO's advantage: centred and scaled within each group."""
    per_row = advantages.grpo(batch.rewards, batch.group_ids, eps=eps, ddof=ddof, valid=batch.valid)
    return _spread(batch, per_row)


def batch_normalized(batch: Batch, *, eps: float = 1e-6, ddof: int = 1) -> Batch:
    """Lite PPO's advantage: centred within each group and scaled over the batch."""
    rewards, ids = batch.rewards, batch.group_ids
    return _spread(batch, advantages.lite_ppo(rewards, ids, eps=eps, ddof=ddof, valid=batch.valid))


def _spread(batch: Batch, per_row: jax.Array) -> Batch:
    return batch.with_columns(advantages=per_row[:, None] * batch.mask)
