"""Stages that turn rewards into the `advantages` column."""

from dataclasses import replace

import jax
import jax.numpy as jnp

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


def keep_extremes(batch: Batch, *, each_end: int = 2) -> Batch:
    """Trains on only each group's best and worst replies (after PODS, arXiv:2504.13818)."""
    rewards, order = batch.rewards, jnp.arange(len(batch.rewards))
    peers = (batch.group_ids[:, None] == batch.group_ids) & batch.valid
    below = (rewards < rewards[:, None]) | (rewards == rewards[:, None]) & (order < order[:, None])
    rank = (peers & below).sum(axis=1)
    return batch.keep((rank < each_end) | (rank >= peers.sum(axis=1) - each_end))


def overlong_penalty(batch: Batch, *, buffer: float = 0.2, factor: float = 1.0) -> Batch:
    """Lowers rewards evenly, by up to `factor`, over the budget's last `buffer` share (DAPO)."""
    used = batch.mask.sum(axis=1) / batch.mask.shape[1]
    return replace(batch, rewards=batch.rewards - factor * jnp.maximum(1 - (1 - used) / buffer, 0))


def _spread(batch: Batch, per_row: jax.Array) -> Batch:
    return batch.with_columns(advantages=per_row[:, None] * batch.mask)
