"""Serves a data set's own replies, as the groups that sampling would otherwise draw."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxrl4llm.base.errors import UsageError
from jaxrl4llm.base.protocols import Params, Poll
from jaxrl4llm.base.records import (
    Completion,
    Group,
    Prompt,
    Request,
    Sampling,
    Score,
    Task,
    Trajectory,
    Turn,
)
from jaxrl4llm.data.examples import Examples
from jaxrl4llm.data.replies import Episode
from jaxrl4llm.data.tasks import Epochs

Encode = Callable[[Prompt, str], tuple[tuple[int, ...], tuple[int, ...]]]


def given_groups(
    examples: Examples, episodes: Sequence[Sequence[Episode]], encode: Encode
) -> list[Group]:
    """A group for each row, from that row's episodes."""

    def trajectory(episode: Episode) -> Trajectory:
        turns = []
        for prompt, text in episode.exchanges:
            asked, tokens = encode(prompt, text)
            reply = Completion.given(Request((), asked, Sampling(len(tokens))), tokens)
            turns.append(Turn(reply, text, Score(episode.reward / len(episode.exchanges))))
        return Trajectory(tuple(turns))

    groups = []
    for index, (row, place) in enumerate(zip(examples.rows, examples.places, strict=True)):
        try:
            trajectories = tuple(map(trajectory, episodes[index]))
        except UsageError as error:
            raise UsageError(f"{place}: {error}") from error
        prompt = trajectories[0].turns[0].completion.request.prompt
        groups.append(Group(Task(row, prompt, index), trajectories))
    return groups


class GivenSource:
    """Each step takes the stream's next `prompts` groups."""

    def __init__(self, stream: Epochs[Group], prompts: int, held_out: Sequence[Group]) -> None:
        self._stream, self._prompts, self._held_out = stream, prompts, held_out
        self._drawn = 0

    def take(self, poll: Poll) -> list[Group]:
        groups = self.spare(self._drawn // self._prompts, poll)
        self._drawn += self._prompts
        return groups

    def held_out(self, poll: Poll) -> list[Group]:
        return list(self._held_out)

    def spare(self, step: int, poll: Poll) -> list[Group]:
        return [self._stream(step * self._prompts + n) for n in range(self._prompts)]

    def publish(self, params: Params, version: int) -> None:
        """Nothing is sampled, so the weights are not needed."""

    def state(self) -> dict[str, Any]:
        return {"drawn": self._drawn}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._drawn = state["drawn"]
