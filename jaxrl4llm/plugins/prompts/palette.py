"""Reasoning Palette (arXiv:2512.17206): each reply explores under a prefix sampled by a VAE."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import numpy as np

from jaxrl4llm.algorithms import Algorithm, cross_entropy, token_mean
from jaxrl4llm.base.collation import shape_for
from jaxrl4llm.base.columns import as_text
from jaxrl4llm.base.errors import require_at_least, require_shares
from jaxrl4llm.base.protocols import Arrays, Params, Poll
from jaxrl4llm.base.records import EMBEDDED, Completion, Group, Request, Trajectory
from jaxrl4llm.base.sizes import ceil_div
from jaxrl4llm.base.spec import FILE_PATH
from jaxrl4llm.data.examples import Examples, load_examples
from jaxrl4llm.data.offline_episodes import demonstration, reply_column
from jaxrl4llm.data.offline_source import OfflineSource, offline_groups, usable_rows
from jaxrl4llm.data.shuffling import DomainMixture, Epochs
from jaxrl4llm.models.model import Model
from jaxrl4llm.models.text.tokenizer import Tokenizer
from jaxrl4llm.plugins.context import RunContext, RunSizes
from jaxrl4llm.plugins.plugin import BatchHeadroom, RolloutPlugin, Steering, StepContext, StepResult
from jaxrl4llm.plugins.prompts import vae
from jaxrl4llm.plugins.warm_up import WarmUp, WarmUpGroups
from jaxrl4llm.sharding.transfer import to_host

_MOST_ROWS = 8192
# Sets the prefixes' randomness apart from the tokens', which has the same seed and id.
_STREAM = 1
_WARM_UP_WITH_DATA = 10
# So many groups give the prefixes' share of wins a standard error of about 0.1.
_GROUPS_TO_JUDGE = 20
# Prefixes end only this far below an even share. They are judged at every step, so chance often
# takes harmless ones two errors below it.
_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class Palette(RolloutPlugin):
    """Fits a VAE, warms the policy up to prefixes, and gives them to a falling share of replies.

    The sizes of the VAE and its `beta` are our own choices.

    Attributes:
        length: Embeddings in a prefix. The paper has 8, which cost a small model accuracy, since
            it reads them as part of its prompt. The warm-up uses one.
        schedule: The share of a group that has a prefix falls evenly from `share` to none over the
            run, or does so at once at half-time.
        warm_up: Supervised steps under prefixes from the prior. By default 10 with `data`, and
            otherwise none: imitating its own samples cost a small model accuracy and variety.
        data: Demonstrations for the VAE and the warm-up. By default the VAE reads the run's prompts
            and answers, and a warm-up imitates the policy's own samples, so it reveals no answer.
        centered: Takes the data's mean out of each prefix vector, and scales the rest to a token's
            size. The paper does not, but the part that mean embeddings share can derail a model.
        latent: The size of the VAE's code.
        hidden: The width of its encoder and decoder.
        beta: The weight of its KL term.
        vae_steps: Its updates.
        share: The share of a group that has a prefix at first. The paper's 1 slowed a small model's
            learning.
        min_wins: Replies with a prefix are trained on only while they win this share of untied
            comparisons with the others, over 20 groups or more. If they win less, and too seldom
            for chance, prefixes end. With 0 they are always trained on, as in the paper.
    """

    name = "palette"
    needs = ("single turns",)

    length: int = 1
    schedule: Literal["linear", "two_phase"] = "linear"
    warm_up: int | None = None
    data: Annotated[str | None, FILE_PATH] = None
    centered: bool = True
    latent: int = 16
    hidden: int = 128
    beta: float = 1.0
    vae_steps: int = 1000
    share: float = 0.25
    min_wins: float = 0.3

    def __post_init__(self) -> None:
        require_at_least(1, self, "length", "latent", "hidden", "vae_steps")
        require_at_least(0, self, "warm_up", "beta")
        require_shares("Palette", share=self.share, min_wins=self.min_wins)

    @property
    def _warm_up_steps(self) -> int:
        usual = 0 if self.data is None else _WARM_UP_WITH_DATA
        return usual if self.warm_up is None else self.warm_up

    def headroom(self, sizes: RunSizes) -> BatchHeadroom:
        return BatchHeadroom(embeddings=self.length)

    def check(self, run: RunContext) -> Sequence[str]:
        self._demonstrations(run.model)
        return ()

    def fit(self, run: RunContext, params: Params) -> Arrays:
        """Returns the VAE, and a copy of the embeddings, since training changes the policy's."""
        table = np.array(to_host(params["embedding"]), np.float32)
        data = list(run.data.values()) if self.data is None else [load_examples(self.data)]
        vectors = _mean_embeddings(table, run.model.tokenizer, data)
        sizes = {"latent": self.latent, "hidden": self.hidden, "steps": self.vae_steps}
        fitted = vae.fit_vae(vectors, **sizes, beta=self.beta, seed=run.seed)
        offset, gain = (
            (fitted["center"], table.std() / fitted["scale"]) if self.centered else (0, 1)
        )
        return {**fitted, "embedding": table, "length": self.length, "offset": offset, "gain": gain}

    def warm_ups(self, run: RunContext, fitted: Arrays, sample: WarmUpGroups) -> list[WarmUp]:
        if not self._warm_up_steps:
            return []
        shape = run.shape
        if given := self._demonstrations(run.model):
            stream = DomainMixture({"": Epochs(given, seed=run.seed)}, {"": 1})
            sample = OfflineSource(stream, shape.rows, []).warm_up_groups
            bare = shape_for(given, shape.rows)
            shape = replace(bare, prompt_length=bare.prompt_length + 1, embeddings=shape.embeddings)

        def groups(step: int, poll: Poll) -> list[Group]:
            random = np.random.default_rng([run.seed, _STREAM, step])
            return [_prefixed(group, fitted, random) for group in sample(step, poll)]

        imitate = Algorithm([], token_mean, [cross_entropy])
        return [WarmUp(self.name, self._warm_up_steps, groups, shape, imitate)]

    def edit_request(self, ctx: StepContext, request: Request) -> Request:
        sizes = ctx.run.sizes
        if self.schedule == "linear":
            share = self.share * (1 - ctx.step / sizes.steps)
        else:
            share = self.share if ctx.step < sizes.steps / 2 else 0.0
        if request.id[1] + 0.5 > share * sizes.samples_in_flight or self._does_harm(ctx.state):
            return request
        return request.with_prefix(_from_prior(ctx.fitted, _random_for(request), self.length))

    def after_rollout(self, ctx: StepContext, groups: Sequence[Group]) -> StepResult:
        """Compares replies with and without a prefix, and holds the former back while in doubt.

        The state counts the groups that tell them apart, and sums the prefixes' shares of wins.
        """
        count, wins = ctx.state or (0, 0.0)
        if not self._does_harm(ctx.state):
            shares = [share for share in map(_share_of_wins, groups) if share is not None]
            count, wins = count + len(shares), wins + sum(shares)
        has_ended = self._does_harm([count, wins])
        if self.min_wins and (count < _GROUPS_TO_JUDGE or wins < self.min_wins * count):
            groups = list(map(_without_prefixed, groups))
        metrics = {"prefix_wins": wins / count if count else None, "prefixes_ended": has_ended}
        return StepResult([count, wins], metrics, groups)

    def _does_harm(self, state: Any) -> bool:
        count, wins = state or (0, 0.0)
        return bool(wins < min(self.min_wins * count, (count - _STANDARD_ERRORS * count**0.5) / 2))

    @classmethod
    def steering(cls, fitted: Arrays, tokenizer: Tokenizer, like: Examples | None) -> Steering:
        """Samples codes from a Gaussian fitted to the rows' posteriors, or else from the prior."""
        length, size = int(fitted["length"]), vae.latent_size(fitted)
        center, covariance = np.zeros(size), np.eye(size)
        if like is not None:
            vectors = _mean_embeddings(fitted["embedding"], tokenizer, [like])
            means, variances = vae.encode(fitted, vectors)
            center = means.mean(axis=0, dtype=float)
            between = (means - center).T @ (means - center) / len(means)
            covariance = between + np.diag(variances.mean(0))

        def edit(request: Request) -> Request:
            random = _random_for(request)
            codes = random.multivariate_normal(center, covariance, length, method="cholesky")
            return request.with_prefix(_prefix(fitted, codes))

        return Steering(edit, length)

    def _demonstrations(self, model: Model) -> list[Group]:
        data = None if self.data is None else load_examples(self.data)
        if data is None or not self._warm_up_steps:
            return []
        data = usable_rows(data, demonstration)
        return list(offline_groups(data, demonstration, model.encode_exchange))


def _share_of_wins(group: Group) -> float | None:
    """Returns how often a reply with a prefix earns more than one without, leaving out ties."""
    prefixed, plain = list[float](), list[float]()
    for episode in group.trajectories:
        if episode.reward is not None:
            (prefixed if _has_prefix(episode) else plain).append(episode.reward)
    differences = np.subtract.outer(prefixed, plain)
    return float(np.mean(differences[differences != 0] > 0)) if differences.any() else None


def _without_prefixed(group: Group) -> Group:
    """Leaves a group's replies with a prefix out of training, if it has others."""
    if all(map(_has_prefix, group.trajectories)):
        return group
    episodes = (replace(e, kept=False) if _has_prefix(e) else e for e in group.trajectories)
    return replace(group, trajectories=tuple(episodes))


def _has_prefix(episode: Trajectory) -> bool:
    return any(turn.completion.request.prompt[0] == EMBEDDED for turn in episode.turns)


def _random_for(request: Request) -> np.random.Generator:
    return np.random.default_rng(
        np.random.SeedSequence([request.seed, _STREAM], spawn_key=request.id)
    )


def _from_prior(fitted: Arrays, random: np.random.Generator, length: int) -> np.ndarray:
    return _prefix(fitted, random.standard_normal((length, vae.latent_size(fitted))))


def _prefix(fitted: Arrays, codes: np.ndarray) -> np.ndarray:
    return np.asarray((vae.decode(fitted, codes) - fitted["offset"]) * fitted["gain"])


def _prefixed(group: Group, fitted: Arrays, random: np.random.Generator) -> Group:
    """Returns the same replies, each as if it had been given under a prefix from the prior."""
    trajectories = []
    for trajectory in group.trajectories:
        turns = []
        for turn in trajectory.turns:
            request = turn.completion.request.with_prefix(_from_prior(fitted, random, 1))
            tokens = turn.completion.tokens
            turns.append(replace(turn, completion=Completion.given(request, tokens)))
        trajectories.append(replace(trajectory, turns=tuple(turns)))
    return replace(group, trajectories=tuple(trajectories))


def _mean_embeddings(
    table: np.ndarray, tokenizer: Tokenizer, data: Sequence[Examples]
) -> np.ndarray:
    """Returns the mean embedding of each row's words, without the template that all share."""
    stride = ceil_div(sum(map(len, data)), _MOST_ROWS)
    rows = [row for examples in data for row in examples.rows[::stride]]
    return np.stack([table[list(tokenizer.encode_text(_words(row)))].mean(axis=0) for row in rows])


def _words(row: Mapping[str, Any]) -> str:
    if row.get("messages") is not None:
        return as_text(row["messages"])
    return as_text([row["prompt"], *([row[column]] if (column := reply_column(row)) else [])])
