"""Reports each step and evaluation: to the run's logs, to TensorBoard and to the display."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxrl4llm.base.records import Group, Trajectory, Turn
from jaxrl4llm.base.timeline import Event, write_events
from jaxrl4llm.checkpoint.folder import RunFolder
from jaxrl4llm.loop.health import reward_warning
from jaxrl4llm.loop.progress import Display, describe_evaluation, describe_slices, describe_warm_up
from jaxrl4llm.loop.settings import Run

# Enough to read what a policy is doing, without filling a disk.
_GROUPS_KEPT = 16
_STEPS_TRACED = 50


class Journal:
    """Opening it forgets what was logged after step `start`."""

    def __init__(self, folder: RunFolder, display: Display, start: int, run: Run) -> None:
        from tensorboardX import SummaryWriter

        # Without a checkpoint even step 0 is done again, since the settings may have changed.
        redone = start + 1 if start else 0
        folder.rewind(redone - 1)
        self._folder, self._display, self._run, self._start = folder, display, run, start
        self._board = SummaryWriter(str(folder.tensorboard), purge_step=redone, flush_secs=10)
        self.evaluated = {result["step"] for result in folder.evaluations.read()}

    def warm_up(self, metrics: Mapping[str, Any], groups: Sequence[Group]) -> None:
        self._folder.warm_up.append(metrics)
        self._plot(f"warm_up_{metrics['name']}", metrics)
        self._display.say(describe_warm_up(metrics))
        self._warn(groups)

    def step(
        self, metrics: Mapping[str, Any], groups: Sequence[Group], events: list[Event]
    ) -> None:
        if (traced := metrics["step"] - self._start) <= _STEPS_TRACED:
            write_events(self._folder.timeline, events, is_first=traced == 1)
        if sampled := [group for group in groups if group.sampled]:
            self._folder.write_samples(metrics["step"], _episodes(metrics["step"], sampled))
        self._folder.metrics.append(metrics)
        self._plot("train", metrics)
        self._display.step_done(metrics, self._run.steps)
        self._warn(groups)
        if (kept := sum(group.kept for group in groups)) < self._run.prompts:
            each = metrics.get("domains", {}).items()
            counts = ", ".join(f"{k} {v['kept_groups']} of {v['sampled_groups']}" for k, v in each)
            self._display.say(
                f"warning: {kept} of {len(groups)} groups passed Sampled.keep, so the step has "
                f"fewer than {self._run.prompts}. Raise Sampled.refills or --samples, or use tasks "
                f"that the model sometimes solves and sometimes fails.{counts and f' {counts}.'}"
            )
        if (cut := metrics.get("limits", {}).get("context", 0)) > metrics.get("episodes", {}).get(
            "terminated", 0
        ):
            self._display.say(f"warning: {cut} episodes ran out of context; raise --max-context.")
        if metrics["skipped_updates"] or metrics.get("critic_skipped_updates"):
            self._display.say("warning: a gradient was not finite, so its update was skipped.")

    def evaluation(self, step: int, metrics: Mapping[str, Any], groups: Sequence[Group]) -> None:
        result = {"step": step, **metrics}
        self._folder.evaluations.append(result)
        self._plot("eval", result)
        self._display.say(f"held out, after step {step}: {describe_evaluation(result)}")
        for line in describe_slices(result):
            self._display.say(line)
        self._warn(groups)
        self.evaluated.add(step)

    def close(self) -> None:
        self._board.close()

    def _warn(self, groups: Sequence[Group]) -> None:
        if warning := reward_warning(groups):
            self._display.say(warning)

    def _plot(self, section: str, values: Mapping[str, Any]) -> None:
        for name, value in _curves(section, values):
            if name != f"{section}/step":
                self._board.add_scalar(name, value, values["step"])


def _curves(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, int | float):
        yield name, value
    for key, inner in value.items() if isinstance(value, Mapping) else ():
        yield from _curves(f"{name}/{key}", inner)


def _episodes(step: int, groups: Sequence[Group]) -> Iterator[dict[str, Any]]:
    """The first groups, and every one in which a reward failed."""
    for number, group in enumerate(groups):
        if number >= _GROUPS_KEPT and len(group.rewards) == len(group.trajectories):
            continue
        task, describe = group.task, _episode if group.interactive else _reply
        known = {
            "step": step,
            "example": task.index,
            **({"domain": task.domain} if task.domain else {}),
            "prompt": task.row.get("prompt"),
            "answer": task.row.get("answer"),
            "kept": group.kept,
        }
        yield from (known | describe(episode) for episode in group.trajectories)


def _reply(episode: Trajectory) -> dict[str, Any]:
    return _turn(episode.turns[0])


def _episode(episode: Trajectory) -> dict[str, Any]:
    return {
        "reward": episode.reward,
        "success": episode.passed,
        "end": episode.end,
        "limit": episode.reason if episode.end == "truncated" else None,
        "error": episode.error,
        "replayed": episode.replayed,
        "turns": [{"observation": turn.observation, **_turn(turn)} for turn in episode.turns],
    }


def _turn(turn: Turn) -> dict[str, Any]:
    return {
        "id": turn.completion.request.id,
        "completion": turn.text,
        "reward": turn.score.value,
        "rewards": turn.score.parts,
        "extracted": turn.score.answer,
        "error": turn.score.error,
        "finish": turn.completion.finish,
        "tokens": turn.completion.tokens,
    }
