"""Loss terms, each a loss per token."""

import jax
import jax.numpy as jnp

from jaxrl4llm import losses
from jaxrl4llm.algorithms.algorithm import Outputs, PerToken, scales_with_advantage
from jaxrl4llm.base.batch import Batch


@scales_with_advantage
def ppo_clip(
    batch: Batch,
    outputs: Outputs,
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float | None = None,
) -> tuple[jax.Array, PerToken]:
    """`losses.clipped_surrogate` against the policy as it was before this step's updates."""
    log_ratio, advantages = outputs.logp - batch["old_logp"], batch["advantages"]
    loss = losses.clipped_surrogate(
        log_ratio, advantages, clip_low=clip_low, clip_high=clip_high, dual_clip=dual_clip
    )
    ratio = jnp.exp(log_ratio)
    clipped = (advantages > 0) & (ratio > 1 + clip_high) | (advantages < 0) & (ratio < 1 - clip_low)
    return loss, {"clip_fraction": clipped}


def kl_penalty(
    batch: Batch, outputs: Outputs, *, coef: float = 0.0, estimator: losses.Estimator = "k3"
) -> tuple[jax.Array, PerToken] | None:
    """Holds the policy near the model that the run began with. At 0, none is loaded."""
    if coef == 0:
        return None
    kl = losses.kl(outputs.logp, batch["ref_logp"], estimator=estimator)
    return coef * kl, {"kl": kl}


def entropy_bonus(batch: Batch, outputs: Outputs, *, coef: float = 0.0) -> jax.Array | None:
    return None if coef == 0 else -coef * outputs.entropy
