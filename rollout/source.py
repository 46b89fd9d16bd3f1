"""Draws and scores the episodes of a step, or of an evaluation."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from typing import Any

from jaxrl4llm.base.protocols import Params, Poll, Sampler, Scorer, TaskStream, no_poll
from jaxrl4llm.base.records import (
    Completion,
    Group,
    Request,
    RequestId,
    Sampling,
    Score,
    Task,
    Trajectory,
    Turn,
)

_POLL_SECONDS = 0.2
# Seeds are below this, so adding a multiple of it gives randomness that training does not share.
_SEEDS = 2**32


@dataclass(frozen=True)
class Episodes:
    """Samples groups of replies, and scores each group as soon as it is whole."""

    sampler: Sampler
    scorer: Scorer
    decode: Callable[[Sequence[int]], str]
    sampling: Sampling
    samples: int
    seed: int
    edit: Callable[[Request], Request] = lambda request: request

    def run(self, tasks: Mapping[int, Task], poll: Poll = no_poll) -> list[Group]:
        """A group for each task, keyed by its draw. If `poll` raises, the sampler is left idle."""
        pending: set[RequestId] = set()
        try:
            for draw, task in tasks.items():
                for sample in range(self.samples):
                    request = Request((draw, sample, 0), task.prompt, self.sampling, self.seed)
                    self.sampler.submit(self.edit(request))
                    pending.add(request.id)
            scoring = self._collect(tasks, pending, poll)
        finally:
            for request_id in sorted(pending):
                self.sampler.abort(request_id)
        while wait([scores for *_, scores in scoring.values()], _POLL_SECONDS).not_done:
            poll(1.0)
        return [_group(task, *scoring[draw]) for draw, task in tasks.items()]

    def _collect(
        self, tasks: Mapping[int, Task], pending: set[RequestId], poll: Poll
    ) -> dict[int, tuple[list[Completion], list[str], Future[list[Score]]]]:
        arrived: dict[int, list[Completion]] = {draw: [] for draw in tasks}
        scoring, total = {}, len(pending)
        while pending:
            poll(1 - len(pending) / total)
            completions = self.sampler.step()
            pending -= {completion.request.id for completion in completions}
            for completion in completions:
                draw = completion.request.id[0]
                arrived[draw].append(completion)
                if len(arrived[draw]) == self.samples:
                    replies = sorted(arrived[draw], key=lambda reply: reply.request.id)
                    tokens = [reply.tokens for reply in replies]
                    texts = [self.decode(ids) for ids in tokens]
                    scoring[draw] = (
                        replies,
                        texts,
                        self.scorer.submit(tasks[draw].row, texts, tokens),
                    )
        return scoring


def _group(
    task: Task, replies: list[Completion], texts: list[str], scores: Future[list[Score]]
) -> Group:
    turns = zip(replies, texts, scores.result(), strict=True)
    return Group(task, tuple(Trajectory((Turn(*turn),)) for turn in turns))


@dataclass
class OnPolicySource:
    """Each step samples the stream's next `prompts` tasks from the newest weights.

    Attributes:
        episodes: How training samples.
        stream: The tasks.
        prompts: The groups in a step.
        evaluation: How `evaluation_tasks` are sampled.
        evaluation_tasks: The held-out ones.
        edit: Changes each of training's requests, given the steps that have been done.
        keep: Chooses the groups to train on.
        refills: How many more rounds a step may sample, while it has too few of those.
    """

    episodes: Episodes
    stream: TaskStream
    prompts: int
    evaluation: Episodes
    evaluation_tasks: Sequence[Task]
    edit: Callable[[Request, int], Request]
    keep: Callable[[Group], bool]
    refills: int
    _drawn: int = 0
    _version: int = 0

    def take(self, poll: Poll = no_poll) -> list[Group]:
        episodes = replace(self.episodes, edit=lambda request: self.edit(request, self._version))
        groups: list[Group] = []
        missing = self.prompts
        for _ in range(1 + self.refills):
            for group in episodes.run(self._tasks(self._drawn + len(groups)), poll):
                groups.append(replace(group, kept=missing > 0 and bool(self.keep(group))))
                missing -= groups[-1].kept
            if not missing:
                break
        self._drawn += len(groups)
        return groups

    def held_out(self, poll: Poll = no_poll) -> list[Group]:
        """Uses the same randomness at every step, so that differences come from the weights."""
        episodes = replace(self.evaluation, seed=_SEEDS + self.evaluation.seed)
        return episodes.run(dict(enumerate(self.evaluation_tasks)), poll)

    def spare(self, step: int, poll: Poll = no_poll) -> list[Group]:
        episodes = replace(self.episodes, seed=2 * _SEEDS + self.episodes.seed)
        return episodes.run(self._tasks(step * self.prompts), poll)

    def publish(self, params: Params, version: int) -> None:
        self._version = version
        self.episodes.sampler.set_params(params, version)

    def state(self) -> dict[str, Any]:
        return {"drawn": self._drawn}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._drawn = state["drawn"]

    def _tasks(self, first: int) -> dict[int, Task]:
        return {draw: self.stream(draw) for draw in range(first, first + self.prompts)}
