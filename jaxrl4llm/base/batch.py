"""A step's episodes as arrays, in the layout that papers use: a row per reply."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl4llm.base.errors import require
from jaxrl4llm.base.records import Group

# NumPy on the host, tracers inside an algorithm's stages.
Array = Any


class MissingColumn(KeyError):
    """A stage read a derived column that nothing has written."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """Column `t` of every `[B, T]` array describes `tokens[:, t]`, so nobody shifts anything.

    Attributes:
        prompts: `[B, P]` prompt tokens, padded on the right.
        prompt_lengths: `[B]`.
        tokens: `[B, T]` the tokens that follow the prompt, as they were sampled.
        mask: `[B, T]` true on the tokens to train on. Filler and unscored rows have none.
        behavior_logp: `[B, T]` the sampler's log-probabilities.
        versions: `[B, T]` the policy version that drew each token.
        temperatures: `[B]` what each row's logits were divided by.
        rewards: `[B]`, meaningful where `valid`.
        group_ids: `[B]` equal for the rows of one task.
        episode_ids: `[B]` equal for the turns of one episode.
        derived: Columns that stages add, read as `batch["advantages"]`. Rows come first in each.
    """

    prompts: Array
    prompt_lengths: Array
    tokens: Array
    mask: Array
    behavior_logp: Array
    versions: Array
    temperatures: Array
    rewards: Array
    group_ids: Array
    episode_ids: Array
    derived: dict[str, Array] = dataclasses.field(default_factory=dict)

    def __getitem__(self, name: str) -> Array:
        if name not in self.derived:
            raise MissingColumn(name)
        return self.derived[name]

    @property
    def valid(self) -> Array:
        """`[B]` true for the rows that count."""
        return self.mask.any(axis=1)

    def with_columns(self, **columns: Array) -> "Batch":
        return dataclasses.replace(self, derived={**self.derived, **columns})

    def keep(self, rows: Array) -> "Batch":
        """The same shapes, with every row outside the `[B]` selection turned to filler."""
        return dataclasses.replace(self, mask=self.mask & rows[:, None])


def collate(groups: Sequence[Group], *, prompt_length: int | None = None) -> Batch:
    """Lays groups out as a `Batch`, as wide as their token budgets so that shapes repeat.

    Args:
        groups: Scored episodes. Those without a reward become filler rows.
        prompt_length: The width for prompts; by default the next power of two that holds them.
    """
    episodes = [(g, t) for g, group in enumerate(groups) for t in group.trajectories]
    rows = [(g, e, t, turn) for e, (g, t) in enumerate(episodes) for turn in t.turns]
    require(rows, "there are no episodes to collate; pass at least one group with a reply.")
    replies = [turn.completion for *_, turn in rows]
    requests = [reply.request for reply in replies]
    longest = max(len(request.prompt) for request in requests)
    width = max(request.sampling.max_new_tokens for request in requests)
    lengths = np.array(
        [len(turn.completion.tokens) * (t.reward is not None) for *_, t, turn in rows]
    )
    prompt_width = max(prompt_length or 1 << (longest - 1).bit_length(), longest)
    return Batch(
        prompts=_pad([request.prompt for request in requests], prompt_width, np.int32),
        prompt_lengths=np.array([len(request.prompt) for request in requests], np.int32),
        tokens=_pad([reply.tokens for reply in replies], width, np.int32),
        mask=np.arange(width) < lengths[:, None],
        behavior_logp=_pad([reply.logp for reply in replies], width, np.float32),
        versions=_pad([reply.versions for reply in replies], width, np.int32),
        temperatures=np.array([r.sampling.temperature or 1.0 for r in requests], np.float32),
        rewards=np.array([turn.score.value or 0.0 for *_, turn in rows], np.float32),
        group_ids=np.array([row[0] for row in rows], np.int32),
        episode_ids=np.array([row[1] for row in rows], np.int32),
    )


def _pad(rows: Sequence[Sequence[float]], width: int, dtype: type) -> np.ndarray:
    padded: np.ndarray = np.zeros((len(rows), width), dtype)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded
