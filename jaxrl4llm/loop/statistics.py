"""Summaries of a step's scored groups."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from jaxrl4llm.base.records import Group


def rollout_metrics(groups: Sequence[Group], version: int) -> dict[str, Any]:
    """`version` is that of the weights that are about to be updated. Dropped groups count too."""
    if not all(group.sampled for group in groups):
        return {"tokens": 0, "reward": None, "reward_errors": 0, "staleness": None}
    oldest = min(min(turn.completion.versions) for group in groups for turn in group.turns)
    metrics = _summary(groups) | {"staleness": version - oldest}
    if names := sorted({group.task.domain for group in groups} - {""}):
        own = {name: [group for group in groups if group.task.domain == name] for name in names}
        metrics["domains"] = {name: _summary(chosen) for name, chosen in own.items()}
    return metrics


def part_means(groups: Sequence[Group]) -> dict[str, Any]:
    """Under `rewards`, each term's mean over the replies that it scored, if there are several."""
    values = defaultdict(list)
    for turn in (turn for group in groups for turn in group.turns):
        for name, value in turn.score.parts.items():
            values[name].append(value)
    means = {name: statistics.fmean(found) for name, found in values.items()}
    return {"rewards": means} if len(means) > 1 else {}


def commonest_error(groups: Sequence[Group]) -> str | None:
    errors = Counter(turn.score.error for group in groups for turn in group.turns)
    return next((error for error, _ in errors.most_common() if error), None)


def unscored(groups: Sequence[Group]) -> int:
    return sum(len(group.trajectories) - len(group.rewards) for group in groups)


def _summary(groups: Sequence[Group]) -> dict[str, Any]:
    replies = [turn.completion for group in groups for turn in group.turns]
    rewards = [reward for group in groups for reward in group.rewards]
    tokens = sum(len(reply.tokens) for reply in replies)
    return {
        "tokens": tokens,
        "reward": statistics.fmean(rewards) if rewards else None,
        "reward_errors": unscored(groups),
        "tied_groups": statistics.fmean(len(set(group.rewards)) == 1 for group in groups),
        "sampled_groups": len(groups),
        "kept_groups": sum(group.kept for group in groups),
        "reply_length": tokens / len(replies),
        "truncated": statistics.fmean(reply.finish == "length" for reply in replies),
        **part_means(groups),
    }
