"""Summaries of scored groups, for the step's metrics and for evaluation."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from jaxrl4llm.base.records import Group

_Z95 = statistics.NormalDist().inv_cdf(0.975)


def rollout_metrics(groups: Sequence[Group], version: int) -> dict[str, Any]:
    """`version` is that of the weights that are about to be updated. Dropped groups count too."""
    if not all(group.sampled for group in groups):
        return {"tokens": 0, "reward": None, "reward_errors": 0, "staleness": None}
    replies = [turn.completion for group in groups for turn in group.turns]
    rewards = [reward for group in groups for reward in group.rewards]
    tokens = sum(len(reply.tokens) for reply in replies)
    return {
        "tokens": tokens,
        "reward": statistics.fmean(rewards) if rewards else None,
        "reward_errors": _unscored(groups),
        "tied_groups": statistics.fmean(len(set(group.rewards)) == 1 for group in groups),
        "sampled_groups": len(groups),
        "kept_groups": sum(group.kept for group in groups),
        "reply_length": tokens / len(replies),
        "truncated": statistics.fmean(reply.finish == "length" for reply in replies),
        "staleness": version - min(min(reply.versions) for reply in replies),
    }


def evaluation_metrics(groups: Sequence[Group]) -> dict[str, Any]:
    """Each example counts once, however many of its replies were scored."""
    scored = [group.rewards for group in groups if group.sampled and group.rewards]
    means = [statistics.fmean(rewards) for rewards in scored]
    most = max(map(len, scored), default=0)
    ks = sorted({most, *(2**power for power in range(most.bit_length()))} - {0})
    return {
        "examples": len(means),
        "reward": statistics.fmean(means) if means else None,
        "interval": _interval(means),
        "pass_at": {str(k): _pass_at(k, scored) for k in ks},
        "reward_errors": _unscored(groups),
    }


def commonest_error(groups: Sequence[Group]) -> str | None:
    errors = Counter(turn.score.error for group in groups for turn in group.turns)
    return next((error for error, _ in errors.most_common() if error), None)


def _unscored(groups: Sequence[Group]) -> int:
    return sum(len(group.trajectories) - len(group.rewards) for group in groups)


def _interval(means: list[float]) -> list[float] | None:
    """95%. Wilson's for right-or-wrong results, where the normal one fails near 0 and 1."""
    n = len(means)
    if n and set(means) <= {0, 1}:
        share, pull = statistics.fmean(means), _Z95**2 / n
        centre = (share + pull / 2) / (1 + pull)
        radius = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
        return [min(max(centre - radius, 0), share), max(min(centre + radius, 1), share)]
    if n < 2:
        return None
    centre, radius = statistics.fmean(means), _Z95 * statistics.stdev(means) / math.sqrt(n)
    return [centre - radius, centre + radius]


def _pass_at(k: int, scored: list[list[float]]) -> float:
    """The unbiased estimate (arXiv:2107.03374, eq. 1). A reward of 1 or more passes."""
    return statistics.fmean(
        1 - math.comb(sum(reward < 1 for reward in rewards), k) / math.comb(len(rewards), k)
        for rewards in scored
        if len(rewards) >= k
    )
