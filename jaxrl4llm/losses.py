"""Policy losses as pure functions of arrays. They need JAX and chex alone.

Arrays are `[B, T]`, a row per sequence. Whatever a masked position holds, NaN included, reaches
neither the value nor the gradient. Sums are taken in float32 or wider.
"""

from typing import Literal, get_args

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl4llm.base.errors import require, unknown

__all__ = ["aggregation_weights", "clipped_surrogate", "kl", "ppo"]

Aggregation = Literal["token_mean", "seq_mean_token_mean", "seq_mean_token_sum"]
Estimator = Literal["k1", "k2", "k3", "abs"]

# exp(20) is far outside any clip range, and far from overflow.
_MAX_LOG_RATIO = 20.0
_MAX_K3 = 10.0


def ppo(
    logp: ArrayLike,
    old_logp: ArrayLike,
    advantages: ArrayLike,
    mask: ArrayLike,
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float | None = None,
    agg: Aggregation = "token_mean",
) -> jax.Array:
    """The `clipped_surrogate`, reduced to a scalar with `aggregation_weights`."""
    chex.assert_equal_shape([jnp.asarray(x) for x in (logp, old_logp, advantages, mask)])
    keep = jnp.asarray(mask) != 0
    logp, old_logp, advantages = (
        jnp.where(keep, _wide(x), 0) for x in (logp, old_logp, advantages)
    )
    per_token = clipped_surrogate(
        logp - jax.lax.stop_gradient(old_logp),
        advantages,
        clip_low=clip_low,
        clip_high=clip_high,
        dual_clip=dual_clip,
    )
    return jnp.sum(per_token * aggregation_weights(keep.astype(per_token.dtype), agg=agg))


def clipped_surrogate(
    log_ratio: ArrayLike,
    advantages: ArrayLike,
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float | None = None,
) -> jax.Array:
    """PPO's loss per token, `max(-A r, -A clip(r, 1 - low, 1 + high))` (arXiv:1707.06347, eq. 7).

    Args:
        log_ratio: Live minus old log-probabilities.
        advantages: Treated as constants.
        clip_low: How far the ratio may fall below 1 before its gradient stops.
        clip_high: How far it may rise above 1.
        dual_clip: Caps the loss at `-A * dual_clip` where `A < 0` (arXiv:1912.09729).
    """
    if isinstance(dual_clip, int | float):
        require(dual_clip > 1, f"dual_clip is {dual_clip}; set it above 1, or to None for no cap.")
    advantages = jax.lax.stop_gradient(_wide(advantages))
    ratio = jnp.exp(jnp.clip(_wide(log_ratio), -_MAX_LOG_RATIO, _MAX_LOG_RATIO))
    free = -advantages * ratio
    clipped = -advantages * jnp.clip(ratio, 1 - clip_low, 1 + clip_high)
    loss = jnp.where(clipped > free, clipped, free)
    if dual_clip is None:
        return loss
    return jnp.where(advantages < 0, jnp.minimum(loss, -advantages * dual_clip), loss)


def kl(logp: ArrayLike, ref_logp: ArrayLike, *, estimator: Estimator = "k3") -> jax.Array:
    """An estimate of KL(policy || reference) per sampled token, not masked.

    With `d = logp - ref_logp`, `k1` is `d`, `k2` is `d^2 / 2`, `abs` is `|d|`, and `k3` is
    `exp(-d) + d - 1` (arXiv:2402.03300, eq. 4), capped at 10 so that no token swamps a batch.
    """
    chex.assert_equal_shape([jnp.asarray(logp), jnp.asarray(ref_logp)])
    gap = _wide(logp) - jax.lax.stop_gradient(_wide(ref_logp))
    match estimator:
        case "k1":
            return gap
        case "k2":
            return 0.5 * gap**2
        case "abs":
            return gap * jnp.sign(gap)  # Unlike jnp.abs, this has no slope at the reference itself.
        case "k3":
            reverse = jnp.clip(-gap, -_MAX_LOG_RATIO, _MAX_LOG_RATIO)
            return jnp.minimum(jnp.expm1(reverse) - reverse, _MAX_K3)
    raise unknown("KL estimator", estimator, get_args(Estimator))


def aggregation_weights(mask: ArrayLike, *, agg: Aggregation = "token_mean") -> jax.Array:
    """Weights that reduce a per-token loss by a plain sum. Empty rows do not count.

    `token_mean` weighs every token alike. `seq_mean_token_mean` weighs every sequence alike.
    `seq_mean_token_sum` sums within a sequence and averages over sequences.
    """
    mask = _wide(mask)
    chex.assert_rank(mask, 2)
    lengths = mask.sum(axis=1, keepdims=True)
    sequences = jnp.maximum((lengths > 0).sum(), 1)
    match agg:
        case "token_mean":
            return mask / jnp.maximum(lengths.sum(), 1)
        case "seq_mean_token_mean":
            return mask / (jnp.maximum(lengths, 1) * sequences)
        case "seq_mean_token_sum":
            return mask / sequences
    raise unknown("aggregation", agg, get_args(Aggregation))


def _wide(values: ArrayLike) -> jax.Array:
    array = jnp.asarray(values)
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))
