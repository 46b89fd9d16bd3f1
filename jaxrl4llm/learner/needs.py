"""Finds what an algorithm needs by tracing it on shapes alone, which also checks it."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxrl4llm.algorithms import Algorithm, Outputs
from jaxrl4llm.base.batch import Batch, MissingColumn, collate
from jaxrl4llm.base.errors import require, unknown
from jaxrl4llm.base.records import Completion, Group, Request

_PROVIDED = ("old_logp", "ref_logp")


@dataclass(frozen=True)
class Needs:
    """What an algorithm asks of the learner.

    Attributes:
        reference: Whether any stage reads `ref_logp`.
        early_old_logp: Whether `old_logp` is read before the loss, which takes a forward pass.
        skips_ties: Whether rows without advantage can be left out of the gradient.
    """

    reference: bool
    early_old_logp: bool
    skips_ties: bool


def find_needs(algorithm: Algorithm, provided: tuple[str, ...] = ()) -> Needs:
    written: list[str] = list(_PROVIDED)
    skips_ties = False

    def run(batch: Batch) -> None:
        nonlocal skips_ties
        zeros = jnp.zeros(batch.mask.shape)
        batch = algorithm.assign_credit(batch.with_columns(**dict.fromkeys(provided, zeros)))
        written.extend(batch.derived)
        for name, column in batch.derived.items():
            require(
                jnp.shape(column)[:1] == zeros.shape[:1],
                f"column {name!r} has shape {jnp.shape(column)}; give it a row for each reply.",
            )
        weights = algorithm.weights(batch)
        require(jnp.shape(weights) == zeros.shape, "Algorithm.weights must return [B, T].")
        batch, outputs = batch.with_columns(old_logp=zeros, weights=weights), Outputs(zeros, zeros)
        algorithm.losses(batch, outputs)
        skips_ties = "advantages" in written and algorithm.ignores_zero_advantage(batch, outputs)

    try:
        jax.eval_shape(run, _example(samples=2))
    except MissingColumn as missing:
        name = missing.args[0]
        if name in _PROVIDED and name not in provided:
            return find_needs(algorithm, (*provided, name))
        advice = "A stage reads it, so a stage of Algorithm.credit must write it first."
        raise unknown("column", name, set(written), advice) from missing
    return Needs("ref_logp" in provided, "old_logp" in provided, skips_ties)


def compares_within_groups(algorithm: Algorithm) -> bool:
    """Whether groups of one get no advantage, however their rewards differ."""
    batch = _example(samples=1)
    credited = algorithm.assign_credit(
        batch.with_columns(**dict.fromkeys(_PROVIDED, batch.behavior_logp))
    )
    return "advantages" in credited.derived and not jnp.any(credited["advantages"])


def _example(samples: int) -> Batch:
    reply = Completion(Request((0,), (0,)), (0,), (0.0,), (0,), "stop")
    return collate([Group.of([reply] * samples, [reward] * samples) for reward in (0, 1)])
