"""The learner's pure steps: accumulate a micro-batch's gradient, and apply the sum."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxrl4llm.algorithms import Algorithm
from jaxrl4llm.base.protocols import Params
from jaxrl4llm.learner.packing import Layout, MicroBatch
from jaxrl4llm.learner.scoring import score
from jaxrl4llm.learner.settings import Updates
from jaxrl4llm.models.decoder import Decoder

Sums = dict[str, jax.Array]


class TrainState(NamedTuple):
    """Float32 master weights and the optimiser's state."""

    params: Params
    opt_state: Any


def accumulate(
    decoder: Decoder,
    algorithm: Algorithm,
    layout: Layout,
    params: Params,
    grads: Params,
    micro: MicroBatch,
) -> tuple[Params, Sums]:
    """Adds to `grads`, and returns this micro-batch's loss and the sums of what is logged."""

    def loss_of(params: Params) -> tuple[jax.Array, Sums]:
        outputs, batch = score(decoder, layout, params, micro), micro.batch
        if "old_logp" not in batch.derived:  # The weights have not moved yet.
            batch = batch.with_columns(old_logp=jax.lax.stop_gradient(outputs.logp))
        per_token, logged = algorithm.losses(batch, outputs)
        gap = jnp.abs(batch["old_logp"] - batch.behavior_logp)
        columns = {
            "loss": per_token * batch["weights"],
            "entropy": outputs.entropy,
            "logp_gap": gap,
        }
        sums = {
            name: jnp.where(batch.mask, column, 0).sum(dtype=jnp.float32)
            for name, column in (logged | columns).items()
        }
        return sums["loss"], sums

    added, sums = jax.grad(loss_of, has_aux=True)(params)
    return jax.tree.map(jnp.add, grads, added), sums


def apply(updates: Updates, state: TrainState, grads: Params) -> tuple[TrainState, jax.Array]:
    """Returns the new state and the gradient's norm. If that is not finite, nothing changes."""
    norm = optax.tree.norm(grads)
    if updates.max_grad_norm is not None:
        scale = jnp.minimum(1, updates.max_grad_norm / norm)
        grads = jax.tree.map(lambda grad: grad * scale, grads)

    changes, opt_state = updates.optimizer.update(grads, state.opt_state, state.params)
    params: Any = optax.apply_updates(state.params, changes)
    return optax.tree.where(jnp.isfinite(norm), TrainState(params, opt_state), state), norm
