"""Plays the episodes of a step, or of an evaluation. Each advances on its own."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from jaxrl4llm.agents.episode import Episode
from jaxrl4llm.agents.players import Played, Player, Script
from jaxrl4llm.agents.resampling import resampled
from jaxrl4llm.agents.settings import Interaction
from jaxrl4llm.agents.voices import Speaker
from jaxrl4llm.base.protocols import Poll, Scorer, no_poll
from jaxrl4llm.base.records import Group, Reply, Request, Sampling, Score, Task, Trajectory
from jaxrl4llm.base.threads import in_background, together, until

_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Cast:
    """Who plays and scores each domain.

    Attributes:
        scored: The domains that have a reward of the run's, besides what the player gives.
        guided: Those whose unsolved tasks are resampled.
        needs_reward: The players leave the reward to the run, unless they give no answer.
    """

    players: Mapping[str, Player]
    scorer: Scorer
    concurrency: int
    scored: Collection[str] = ()
    guided: Collection[str] = ()
    needs_reward: bool = False


@dataclass(frozen=True)
class Interactions:
    """Episodes are coroutines in the background, and the caller's thread steps the sampler."""

    cast: Cast
    speaker: Speaker
    settings: Interaction
    sampling: Sampling
    samples: int
    seed: int

    def run(self, tasks: Mapping[int, Task], poll: Poll = no_poll) -> list[Group]:
        """The groups of each task, which is keyed by its draw; several only if it is resampled.

        If `poll` raises, every episode is closed first, and the sampler is left idle.
        """
        stop, ended = Future[None](), list[object]()
        playing = in_background(until(self._all(tasks, ended), stop))
        try:
            while not playing.done():
                poll(min(len(ended) / (len(tasks) * self.samples), 1))
                self.speaker.pump(_POLL_SECONDS)
                self.cast.scorer.wait((), 0)
        finally:
            stop.set_result(None)
            groups = playing.result()
            self.speaker.clear()
        return groups or []

    async def _all(self, tasks: Mapping[int, Task], ended: list[object]) -> list[Group]:
        seats = asyncio.Semaphore(self.cast.concurrency)

        async def play(task: Task, own: tuple[int, int], script: Script) -> Played:
            first = Request(own, (), self.sampling, self.seed)
            async with seats:
                episode = Episode(self.speaker.voice(), first, self.settings.max_turns)
                try:
                    return await self.cast.players[task.domain].play(episode, task, script)
                finally:
                    episode.close()
                    ended.append(own)

        async def groups(draw: int, task: Task) -> list[Group]:
            async def group(script: Script) -> Group:
                first = self.samples * len(script.replies)
                ids = [(draw, first + n) for n in range(1 if script.whole else self.samples)]
                played = await together([play(task, own, script) for own in ids])
                return Group(task, await self._scored(task, played))

            plain, resampling = await group(Script()), self.settings.resampling
            if resampling and task.domain in self.cast.guided:
                return await resampled(plain, group, resampling)
            return [plain]

        by_task = await together([groups(draw, task) for draw, task in tasks.items()])
        return [group for own in by_task for group in own]

    async def _scored(self, task: Task, played: Sequence[Played]) -> tuple[Trajectory, ...]:
        """The run's reward is added to the last turn's."""
        waiting = {n: one for n, one in enumerate(played) if one.answer is not None}
        scores: Sequence[Score] = ()
        if task.domain in self.cast.scored and waiting:
            replies = [_reply(one) for one in waiting.values()]
            coming = self.cast.scorer.submit(task.row, task.domain, replies)
            scores = await asyncio.wrap_future(coming)
        elif self.cast.needs_reward:
            advice = "pass --reward, or have the agent write a number to $JAXRL4LLM_REWARD"
            # One that a limit cut off had no chance to write it, and has earned nothing.
            missing = {
                "truncated": Score(0.0),
                "terminated": Score(None, f"there is no reward; {advice}"),
            }
            scores = [missing[one.trajectory.end] for one in waiting.values()]
        added = dict(zip(waiting, scores, strict=False))
        return tuple(_with_score(one.trajectory, added.get(n)) for n, one in enumerate(played))


def _reply(played: Played) -> Future[Reply]:
    last, future = played.trajectory.turns[-1], Future[Reply]()
    tokens = last.completion.tokens if played.answer == last.text else None
    future.set_result(Reply(played.answer or "", tokens))
    return future


def _with_score(trajectory: Trajectory, score: Score | None) -> Trajectory:
    if score is None:
        return trajectory
    *earlier, last = trajectory.turns
    value = None if score.value is None else score.value + (last.score.value or 0)
    passed = score.passed if last.score.passed is None else last.score.passed
    last = replace(last, score=replace(score, value=value, passed=passed))
    return replace(trajectory, turns=(*earlier, last))
