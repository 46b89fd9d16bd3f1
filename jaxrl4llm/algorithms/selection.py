"""Which samples are trained on: credit stages that drop rows, and a filter for whole groups."""

import jax.numpy as jnp

from jaxrl4llm.advantages.groups import Groups
from jaxrl4llm.base.batch import Batch
from jaxrl4llm.base.errors import require
from jaxrl4llm.base.records import Group


def drop_truncated(batch: Batch) -> Batch:
    """DAPO's overlong filter. Put it after the advantages, so that baselines count every reply."""
    return batch.keep(~batch.truncated)


def keep_best(batch: Batch, *, above: float = 0.0) -> Batch:
    """RAFT: each group's best replies get an advantage of 1, if their reward exceeds `above`."""
    best = batch.rewards == Groups(batch.rewards, batch.group_ids, batch.valid).best()
    kept = batch.keep(best & (batch.rewards > above))
    return kept.with_columns(advantages=kept.mask.astype(jnp.float32))


def keep_extremes(batch: Batch, *, each_end: int = 2) -> Batch:
    """Trains on only each group's best and worst replies (after PODS, arXiv:2504.13818)."""
    require(each_end > 0, f"keep_extremes.each_end is {each_end}; set it to 1 or more.")
    groups = Groups(batch.rewards, batch.group_ids, batch.valid)
    return batch.keep((groups.rank() < each_end) | (groups.rank() >= groups.size - each_end))


def pair_up(batch: Batch) -> Batch:
    """Keeps each untied group's best and worst reply, with 1 and -1 in the column `preference`."""
    groups = Groups(batch.rewards, batch.group_ids, batch.valid)
    rank, counts = groups.rank(), batch.valid & (groups.std(ddof=0) > 0)
    preference = jnp.where(counts, 1.0 * (rank == groups.size - 1) - (rank == 0), 0)
    return batch.keep(preference != 0).with_columns(preference=preference)


def rewards_differ(group: Group) -> bool:
    """DAPO's dynamic sampling. It sees the rewards before any shaping."""
    return len(set(group.rewards)) > 1
