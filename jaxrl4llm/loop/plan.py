"""Checks everything about a run that can be checked before a file is written."""

import itertools
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from jaxrl4llm.base.errors import require
from jaxrl4llm.base.records import Task
from jaxrl4llm.checkpoint.folder import RunFolder
from jaxrl4llm.data.examples import Examples, held_out_twin, load_examples
from jaxrl4llm.data.tasks import tokenize
from jaxrl4llm.learner.needs import compares_within_groups, find_needs
from jaxrl4llm.loop.manifest import continued, new_manifest
from jaxrl4llm.loop.origin import Origin, find_origin, run_origin
from jaxrl4llm.loop.settings import Recorded, Run
from jaxrl4llm.rewards.lookup import find_reward
from jaxrl4llm.rewards.scorer import FunctionScorer
from jaxrl4llm.rollout.sampling import all_stop_ids
from jaxrl4llm.sharding.mesh import make_mesh


@dataclass(frozen=True)
class Plan:
    """A checked run. `start` is the step that it resumes from, and `origin` has those weights."""

    run: Run
    recorded: Recorded
    folder: RunFolder
    manifest: dict[str, Any]
    origin: Origin
    start: int
    scorer: FunctionScorer
    tasks: list[Task]
    held_out: list[Task]

    @property
    def prompt_length(self) -> int:
        return max(len(task.prompt) for task in self.tasks)


def make_plan(run: Run, recorded: Recorded) -> Plan:
    """Cheap checks come first, so that a typo is reported before a model is downloaded."""
    require(run.model, "no model is set; pass --model with a Hugging Face id or a folder.")
    require(
        run.data is not None, "no data is set; pass --data with a JSON Lines file or task:NAME."
    )
    assert run.model is not None and run.data is not None
    folder = RunFolder(run.out or _unused_folder(recorded.name))
    folder.check_usable()
    _check_algorithm(run)
    mesh = make_mesh(run.mesh)
    scorer = FunctionScorer(find_reward(run.reward), timeout=run.reward_timeout)
    data, held_out = load_examples(run.data), _load_held_out(run)
    for examples in filter(None, (data, held_out)):
        scorer.check(examples.rows, examples.places)

    start = max(folder.saved_steps(), default=0)
    if start:
        origin = run_origin(folder, None, mesh, run.dtype)
    else:
        origin = find_origin(run.model, mesh, run.dtype)
    manifest = new_manifest(recorded, origin, data, held_out)
    if start or folder.metrics.read():
        manifest = continued(folder.read_manifest(), manifest, folder)
    all_stop_ids(run.sampling, origin.model.tokenizer.stop_ids)
    encode = partial(origin.model.encode, max_new_tokens=run.sampling.max_new_tokens)
    tasks, held_out_tasks = tokenize(data, encode), tokenize(held_out, encode) if held_out else []
    return Plan(run, recorded, folder, manifest, origin, start, scorer, tasks, held_out_tasks)


def _check_algorithm(run: Run) -> None:
    find_needs(run.algorithm)
    require(
        run.samples > 1 or not compares_within_groups(run.algorithm),
        "Run.samples is 1, but this algorithm learns by comparing replies to the same prompt; "
        "set --samples to 2 or more.",
    )


def _load_held_out(run: Run) -> Examples | None:
    data = held_out_twin(run.data) if run.evaluation.data is None else run.evaluation.data
    if data is None or not run.evaluation.every:
        return None
    return load_examples(data, split="test").first(run.evaluation.examples)


def _unused_folder(name: str) -> Path:
    candidates = (Path("runs") / f"{name}-{number}" for number in itertools.count(1))
    return next(path for path in candidates if not path.exists())
