"""Draws and scores the episodes of a step, or of an evaluation."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Episodes:
    """Samples groups of replies, and scores each group as soon as it is whole."""

    sampler: Sampler
    scorer: Scorer
    decode: Callable[[Sequence[int]], str]
    sampling: Sampling
    samples: int
    seed: int

    def run(self, tasks: Mapping[int, Task], poll: Poll = no_poll) -> list[Group]:
        """A group for each task, keyed by its draw. If `poll` raises, the sampler is left idle."""
        pending: set[RequestId] = set()
        try:
            for draw, task in tasks.items():
                for sample in range(self.samples):
                    request = Request((draw, sample, 0), task.prompt, self.sampling, self.seed)
                    self.sampler.submit(request)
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


class OnPolicySource:
    """Each step samples the stream's next `prompts` tasks from the newest weights."""

    def __init__(self, episodes: Episodes, stream: TaskStream, prompts: int) -> None:
        self._episodes, self._stream, self._prompts = episodes, stream, prompts
        self._drawn = 0

    def take(self, poll: Poll = no_poll) -> list[Group]:
        draws = range(self._drawn, self._drawn + self._prompts)
        groups = self._episodes.run({draw: self._stream(draw) for draw in draws}, poll)
        self._drawn = draws.stop
        return groups

    def publish(self, params: Params, version: int) -> None:
        self._episodes.sampler.set_params(params, version)

    def state(self) -> dict[str, Any]:
        return {"drawn": self._drawn}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._drawn = state["drawn"]
