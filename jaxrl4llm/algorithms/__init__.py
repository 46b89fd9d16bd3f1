"""An algorithm is a record of small pure functions over a `Batch`."""

from collections.abc import Callable
from typing import Any

from jaxrl4llm.algorithms.algorithm import Algorithm, Outputs, scales_with_advantage
from jaxrl4llm.algorithms.credit import (
    batch_normalized,
    group_normalized,
    keep_extremes,
    overlong_penalty,
)
from jaxrl4llm.algorithms.terms import entropy_bonus, kl_penalty, ppo_clip
from jaxrl4llm.algorithms.weights import seq_mean_token_mean, seq_mean_token_sum, token_mean

__all__ = [
    "Algorithm",
    "Outputs",
    "batch_normalized",
    "entropy_bonus",
    "group_normalized",
    "keep_extremes",
    "kl_penalty",
    "overlong_penalty",
    "ppo_clip",
    "scales_with_advantage",
    "seq_mean_token_mean",
    "seq_mean_token_sum",
    "token_mean",
]

# The stages that a recipe can name.
STAGES: tuple[Callable[..., Any], ...] = (
    batch_normalized,
    entropy_bonus,
    group_normalized,
    keep_extremes,
    kl_penalty,
    overlong_penalty,
    ppo_clip,
    seq_mean_token_mean,
    seq_mean_token_sum,
    token_mean,
)
