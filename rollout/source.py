"""Draws and scores the episodes of a step, or of an evaluation."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import Any, ClassVar, NamedTuple, Protocol

from jaxrl4llm.base.protocols import Params, Poll, Sampler, Scorer, TaskStream, no_poll
from jaxrl4llm.base.records import (
    Completion,
    Group,
    Reply,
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
    """Samples groups of replies, and hands each to the scorer as soon as it ends."""

    sampler: Sampler
    scorer: Scorer
    decode: Callable[[Sequence[int]], str]
    sampling: Sampling
    samples: int
    seed: int
    edit: Callable[[Request], Request] = lambda request: request

    def run(self, tasks: Mapping[int, Task], poll: Poll = no_poll) -> list[Group]:
        """A group for each task, keyed by its draw. If `poll` raises, the sampler is left idle."""
        requests = [
            self.edit(Request((draw, sample, 0), task.prompt, self.sampling, self.seed))
            for draw, task in tasks.items()
            for sample in range(self.samples)
        ]
        self.sampler.reserve(max(len(request.prompt) for request in requests))
        replies: dict[RequestId, Future[Reply]] = {request.id: Future() for request in requests}
        ids = {draw: [(draw, sample, 0) for sample in range(self.samples)] for draw in tasks}
        scores: dict[int, Future[list[Score]]] = {}
        pending: set[RequestId] = set()
        try:
            for request in requests:
                self.sampler.submit(request)
                pending.add(request.id)
            for draw, task in tasks.items():
                coming = [replies[own] for own in ids[draw]]
                scores[draw] = self.scorer.submit(task.row, task.domain, coming)
            drawn = self._collect(replies, pending, poll)
            while not self.scorer.wait(scores.values(), _POLL_SECONDS):
                poll(1.0)
        finally:
            for request_id in sorted(pending):
                self.sampler.abort(request_id)
            for future in scores.values():
                future.cancel()

        def episode(own: RequestId, score: Score) -> Trajectory:
            return Trajectory((Turn(drawn[own], replies[own].result().text, score),))

        return [
            Group(task, tuple(map(episode, ids[draw], scores[draw].result())))
            for draw, task in tasks.items()
        ]

    def _collect(
        self, replies: Mapping[RequestId, Future[Reply]], pending: set[RequestId], poll: Poll
    ) -> dict[RequestId, Completion]:
        drawn: dict[RequestId, Completion] = {}
        while pending:
            poll(len(drawn) / len(replies))
            ended = {completion.request.id: completion for completion in self.sampler.step()}
            pending.difference_update(ended)
            drawn |= ended
            for own, completion in ended.items():
                text = reply_text(self.decode, completion)
                replies[own].set_result(Reply(text, completion.tokens))
            self.scorer.wait((), 0)
        return drawn


def reply_text(decode: Callable[[Sequence[int]], str], completion: Completion) -> str:
    """Reasoning that the prompt opened, and that never ends, must not pass for an answer."""
    text = decode(completion.tokens)
    ending = decode([token for token in completion.request.prompt[-8:] if token >= 0])
    unclosed = ending.rstrip().endswith("<think>") and "</think>" not in text
    return "<think>" * unclosed + text


class Draws(Protocol):
    """A dataclass that gives each task's groups, such as `Episodes`."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def seed(self) -> int: ...

    def run(self, tasks: Mapping[int, Task], poll: Poll = no_poll) -> list[Group]: ...


class Refilling(NamedTuple):
    """Which groups to train on, and how many more rounds a step may sample to find them."""

    keep: Callable[[Group], bool]
    rounds: int


@dataclass
class OnPolicySource:
    """Each step samples the stream's next `prompts` tasks from the newest weights.

    Attributes:
        episodes: How training samples.
        stream: The tasks.
        prompts: The groups in a step.
        evaluation: How `evaluation_tasks` are sampled.
        evaluation_tasks: The held-out ones.
        after: Changes how training samples, given the steps that have been done.
    """

    sampler: Sampler
    episodes: Draws
    stream: TaskStream
    prompts: int
    evaluation: Draws
    evaluation_tasks: Sequence[Task]
    refilling: Refilling
    after: Callable[[int], Mapping[str, Any]] = lambda steps: {}
    _seats: int = 0
    _drawn: Counter[str] = field(default_factory=Counter)
    _version: int = 0

    def take(self, poll: Poll = no_poll) -> list[Group]:
        episodes = replace(self.episodes, **self.after(self._version))
        missing = Counter(name for name, _ in self.stream.seats(self._seats, self.prompts))
        drawn, groups = self._drawn.copy(), []
        for _ in range(1 + self.refilling.rounds):
            tasks = {}
            for name in islice(cycle(missing.elements()), self.prompts):
                tasks[drawn.total()] = self.stream.draw(name, drawn[name])
                drawn[name] += 1
            for group in episodes.run(tasks, poll):
                wanted = group.kept and missing[group.task.domain] > 0
                kept = wanted and bool(self.refilling.keep(group))
                groups.append(replace(group, kept=kept))
                missing[group.task.domain] -= kept
            if not missing.total():
                break
        self._seats, self._drawn = self._seats + self.prompts, drawn
        return groups

    def held_out(self, poll: Poll = no_poll) -> list[Group]:
        """Uses the same randomness at every step, so that differences come from the weights."""
        episodes = replace(self.evaluation, seed=_SEEDS + self.evaluation.seed)
        return episodes.run(dict(enumerate(self.evaluation_tasks)), poll)

    def spare(self, step: int, poll: Poll = no_poll) -> list[Group]:
        episodes = replace(self.episodes, seed=2 * _SEEDS + self.episodes.seed)
        seats = enumerate(self.stream.seats(step * self.prompts, self.prompts), step * self.prompts)
        return episodes.run({draw: self.stream.draw(*seat) for draw, seat in seats}, poll)

    def publish(self, params: Params, version: int) -> None:
        self._version = version
        self.sampler.set_params(params, version)

    def state(self) -> dict[str, Any]:
        return {"seats": self._seats, "drawn": dict(self._drawn)}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._seats, self._drawn = state["seats"], Counter(state["drawn"])
