"""Runs and trains an algorithm's critics. They have one shape, and share compiled programs."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np

from jaxrl4llm.algorithms import Critics
from jaxrl4llm.base.batch import Batch
from jaxrl4llm.base.errors import require
from jaxrl4llm.base.protocols import Params, Poll
from jaxrl4llm.learner import scoring, steps
from jaxrl4llm.learner.descent import Descent
from jaxrl4llm.learner.passes import Pass
from jaxrl4llm.learner.settings import Updates, check_optimizer, choose_layout
from jaxrl4llm.learner.steps import Weights
from jaxrl4llm.learner.tally import Tally
from jaxrl4llm.models.decoder import parameter_count
from jaxrl4llm.models.model import Model
from jaxrl4llm.models.value_head import new_critic


def check_critics(critics: Critics, policy: Model, model: Model) -> None:
    """`model` is what the critics are cut from."""
    check_optimizer("Critics.optimizer", critics.optimizer)
    require(
        model.tokenizer.vocabulary == policy.tokenizer.vocabulary,
        f"the critic {critics.model} has another tokenizer than the policy, but it must read the "
        "policy's tokens; choose a --critic of the same family.",
    )
    depth = model.decoder.config.layers
    require(
        (critics.layers or 0) <= depth,
        f"Critics.layers is {critics.layers}, but the model has {depth}; set it to that or less.",
    )


class CriticTeam:
    """Holds programs and no weights.

    Attributes:
        shapes: Each critic's `Weights` as shapes with shardings.
        size: The parameters of all together.
    """

    def __init__(self, critics: Critics, policy: Model, model: Model, updates: Updates) -> None:
        check_critics(critics, policy, model)
        layers = critics.layers or model.decoder.config.layers
        decoder = replace(model.decoder, config=replace(model.decoder.config, layers=layers))
        self._new = jax.jit(lambda params, key: new_critic(params, layers, key))
        params = jax.eval_shape(self._new, model.decoder.shapes(), jax.random.key(0))
        objective = partial(steps.critic_loss, decoder, critics)
        self._descent = Descent(
            objective, params, decoder.mesh, critics.optimizer, updates.max_grad_norm
        )
        self.shapes = (self._descent.shapes,) * critics.count
        self.size = critics.count * parameter_count(params)
        beside = parameter_count(policy.decoder.shapes()) + self.size - parameter_count(params)
        self._layout = partial(choose_layout, decoder, updates, beside=beside)
        self._values = Pass(decoder, partial(scoring.values, decoder), self._layout)

    def init(self, params: Params, seed: int) -> tuple[Weights, ...]:
        keys = jax.random.split(jax.random.key(np.uint32(seed)), len(self.shapes))
        return tuple(self._descent.init(self._new(params, key)) for key in keys)

    def values(self, team: tuple[Weights, ...], batch: Batch, poll: Poll) -> np.ndarray:
        """`[B, K, T]`."""
        batch = _text_only(batch)
        return np.stack([self._values(critic.params, batch, poll) for critic in team], axis=1)

    def update(self, team: tuple[Weights, ...], batch: Batch, tally: Tally) -> tuple[Weights, ...]:
        batch, shards, updated = _text_only(batch), deal(batch, len(team)), []
        for k, critic in enumerate(team):
            own = batch.keep(shards == k)
            columns = {
                "old_values": batch["values"][:, k],
                "returns": batch["returns"],
                "weights": own.mask.astype(np.float32) / max(int(own.mask.sum()), 1),
            }
            if own.valid.any():
                own = replace(own, derived=columns)
                critic = self._descent.update(critic, own, own.valid, self._layout(own), tally)
            updated.append(critic)
        return tuple(updated)


def deal(batch: Batch, count: int) -> np.ndarray:
    """`[B]` the critic that each row trains.

    A group's replies are dealt out in turn, since critics that meet different prompts drift apart.
    """
    shards = np.full(len(batch.mask), -1)
    for group in np.unique(batch.group_ids):
        rows = np.flatnonzero((batch.group_ids == group) & batch.valid)
        shards[rows] = np.arange(len(rows)) % count
    return shards


def _text_only(batch: Batch) -> Batch:
    """Without the policy's embeddings, which mean nothing to another model."""
    marks = batch.prompts < 0
    prompts = np.take_along_axis(batch.prompts, np.argsort(marks, axis=1, kind="stable"), axis=1)
    lengths = (batch.prompt_lengths - marks.sum(axis=1)).clip(1).astype(np.int32)
    return replace(
        batch,
        prompts=prompts.clip(0),
        prompt_lengths=lengths,
        embeddings=batch.embeddings[:, :0, :0],
    )
