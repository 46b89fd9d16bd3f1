"""`jaxrl4llm.train`: the `train` command as a function."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxrl4llm.base.protocols import Params
from jaxrl4llm.checkpoint.folder import RunFolder
from jaxrl4llm.config.build import build_run
from jaxrl4llm.loop.compilation import enable_compilation_cache
from jaxrl4llm.loop.plan import make_plan
from jaxrl4llm.loop.policy import Policy
from jaxrl4llm.models.model import Model


class TrainedRun(Policy):
    """A run's final policy, with its logs.

    Attributes:
        path: The run folder.
        metrics: The lines of `metrics.jsonl`, one for each step.
        evaluations: The lines of `eval.jsonl`.
    """

    def __init__(self, model: Model, params: Params, folder: RunFolder) -> None:
        super().__init__(replace(model, folder=folder.model), params, folder)
        self.path: Path = folder.path
        self.metrics = folder.metrics.read()
        self.evaluations = folder.evaluations.read()

    def __repr__(self) -> str:
        return f"<TrainedRun of {len(self.metrics)} steps in {self.path}>"


def train(
    *recipes: str | os.PathLike[str], bindings: str | Sequence[str] = (), **flags: Any
) -> TrainedRun:
    """Trains, or resumes the run in `out`. It clears gin's global bindings.

    Args:
        *recipes: Shipped names or paths to gin files, layered left to right.
        bindings: Any other settings, as in `["ppo_clip.clip_high = 0.28"]`.
        **flags: The command's flags, as in `max_new_tokens=64`. `data` and `eval_data` may also
            be rows, and `reward` a function.

    Raises:
        UsageError: Before step 1, for a mistake in the input.
        RunFailed: After saving, when the reward or the gradient keeps failing.
    """
    enable_compilation_cache()
    lines = [bindings] if isinstance(bindings, str) else bindings
    plan = make_plan(*build_run([os.fspath(recipe) for recipe in recipes], flags, lines))
    from jaxrl4llm.loop.loop import execute  # Orbax is slow to import; mistakes are found first.

    return TrainedRun(plan.origin.model, execute(plan), plan.folder)
