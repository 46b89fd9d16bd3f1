"""The record that the learner runs, and how it composes its stages."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxrl4llm.base.batch import Batch
from jaxrl4llm.base.errors import require

Function = TypeVar("Function", bound=Callable[..., Any])
PerToken = dict[str, jax.Array]


class Outputs(NamedTuple):
    """What the live policy gives each token, `[B, T]`, at the row's sampling temperature."""

    logp: jax.Array
    entropy: jax.Array


@dataclass(frozen=True)
class Algorithm:
    """The learner minimises `sum(weights(batch) * sum(terms))`.

    A stage that reads `batch["old_logp"]` or `batch["ref_logp"]` gets it computed; no other
    declaration is needed.

    Attributes:
        credit: `Batch -> Batch` stages, run in order on a step's whole batch. They add columns,
            such as `advantages`.
        weights: `Batch -> [B, T]`, run on each minibatch. The weights hold all the averaging, so
            micro-batches and shards combine by a plain sum.
        terms: `(Batch, Outputs) -> [B, T]` losses. A term sees some whole rows of the minibatch. It
            may also return `(loss, {name: [B, T]})`, to have those means logged, or `None` if off.
    """

    credit: Sequence[Callable[[Batch], Batch]]
    weights: Callable[[Batch], jax.Array]
    terms: Sequence[Callable[[Batch, Outputs], Any]]

    def assign_credit(self, batch: Batch) -> Batch:
        for stage in self.credit:
            batch = stage(batch)
            require(isinstance(batch, Batch), f"credit stage {_name(stage)} must return a Batch.")
        return batch

    def losses(self, batch: Batch, outputs: Outputs) -> tuple[jax.Array, PerToken]:
        """The summed terms and what they want logged, all per token."""
        total = jnp.zeros_like(outputs.logp)
        logged: PerToken = {}
        for term in self.terms:
            if (result := term(batch, outputs)) is None:
                continue
            loss, extras = result if isinstance(result, tuple) else (result, {})
            require(
                jnp.shape(loss) == total.shape,
                f"term {_name(term)} returns shape {jnp.shape(loss)}; it must return a loss for "
                "each token, [B, T], and leave the averaging to Algorithm.weights.",
            )
            total, logged = total + loss, logged | extras
        return total, logged

    def ignores_zero_advantage(self, batch: Batch, outputs: Outputs) -> bool:
        """Whether a row without advantage can be skipped with no change to the gradient."""
        return all(
            getattr(_unwrap(term), "scales_with_advantage", False) or term(batch, outputs) is None
            for term in self.terms
        )


def scales_with_advantage(term: Function) -> Function:
    """Marks a term that is 0 wherever `advantages` is, so that tied groups cost no compute."""
    vars(term)["scales_with_advantage"] = True
    return term


def _unwrap(stage: Callable[..., Any]) -> Callable[..., Any]:
    return _unwrap(stage.func) if isinstance(stage, functools.partial) else stage


def _name(stage: Callable[..., Any]) -> str:
    return getattr(_unwrap(stage), "__name__", repr(stage))
