"""The parts of a planned run, assembled, and the three things that the loop asks of them."""

import shutil
import time
from dataclasses import replace
from typing import Any

import jax

from jaxrl4llm.base.batch import collate
from jaxrl4llm.base.files import write_text
from jaxrl4llm.base.protocols import Params, Poll, Source
from jaxrl4llm.base.records import Group
from jaxrl4llm.checkpoint.store import Checkpoints, read_progress, read_tree, write_tree
from jaxrl4llm.data.tasks import Epochs
from jaxrl4llm.learner.learner import Learner
from jaxrl4llm.learner.steps import TrainState
from jaxrl4llm.loop.plan import Plan
from jaxrl4llm.loop.statistics import rollout_metrics
from jaxrl4llm.models.hub import copy_description
from jaxrl4llm.rollout.scheduler import Sampler
from jaxrl4llm.rollout.source import Episodes, OnPolicySource

# Beyond any training seed, so that evaluation shares no randomness with training.
_EVALUATION_SEED = 2**32


class Trainer:
    """Writes the run folder's fixed files and loads the state that the plan starts from.

    Attributes:
        step: The steps that `state` has been through.
    """

    def __init__(self, plan: Plan) -> None:
        run, model = plan.run, plan.origin.model
        self._plan, self.step = plan, plan.start
        self._learner = Learner(model, run.algorithm, run.updates)
        sampler = Sampler(
            model,
            replies=run.prompts * run.samples,
            prompt_length=max(len(task.prompt) for task in plan.tasks + plan.held_out),
            max_new_tokens=run.sampling.max_new_tokens,
            rollout=run.rollout,
        )
        decode = model.tokenizer.decode_reply
        self._episodes = Episodes(sampler, plan.scorer, decode, run.sampling, run.samples, run.seed)
        stream = Epochs(plan.tasks, seed=run.seed, shuffle=run.shuffle)
        self._source: Source = OnPolicySource(self._episodes, stream, run.prompts)
        self._prompt_length = plan.prompt_length
        self.state, self._reference = self._resume() if plan.start else self._begin()
        self._source.publish(self.state.params, self.step)
        self.checkpoints = Checkpoints(plan.folder, run.keep_checkpoints)

    def advance(self, sampling: Poll, updating: Poll) -> tuple[dict[str, Any], list[Group]]:
        """One step. If a poll raises, nothing that `save` writes has changed."""
        began, source_state = time.perf_counter(), self._source.state()
        groups = self._source.take(sampling)
        sampled = time.perf_counter()
        try:
            self.state, learned = self._learner.update(
                self.state,
                collate(groups, prompt_length=self._prompt_length),
                reference=self._reference,
                seed=(self._plan.run.seed, self.step),
                poll=updating,
            )
        except BaseException:
            self._source.restore(source_state)
            raise
        drawn = rollout_metrics(groups, version=self.step)
        self.step += 1
        self._source.publish(self.state.params, self.step)
        seconds = {"seconds": time.perf_counter() - began, "rollout_seconds": sampled - began}
        return {"step": self.step, **seconds, **drawn, **learned}, groups

    def evaluate(self, poll: Poll) -> list[Group]:
        """Uses the same randomness at every step, so that differences come from the weights."""
        run = self._plan.run
        episodes = replace(
            self._episodes,
            sampling=run.evaluation.sampling(run.sampling),
            samples=run.evaluation.samples,
            seed=_EVALUATION_SEED + run.seed,
        )
        return episodes.run(dict(enumerate(self._plan.held_out)), poll)

    def save(self) -> None:
        if self.step:
            # As a list, since an optimiser without state has no array for Orbax to store.
            trees = {
                "params": self.state.params,
                "optimizer": jax.tree.leaves(self.state.opt_state),
            }
            trees = {name: tree for name, tree in trees.items() if tree}
            self.checkpoints.save(self.step, trees, {"source": self._source.state()})

    def _begin(self) -> tuple[TrainState, Params | None]:
        folder, params = self._plan.folder, self._plan.origin.read_params()
        self._record_settings()
        shutil.rmtree(folder.model, ignore_errors=True)  # An earlier start may have had another.
        copy_description(self._plan.origin.model.folder, folder.model)
        if not self._learner.needs.reference:
            return self._learner.init(params), None
        # The run keeps its own copy, because the model that it began with may change or vanish.
        write_tree(folder.reference, params)
        return self._learner.init(params), params

    def _resume(self) -> tuple[TrainState, Params | None]:
        folder, shapes = self._plan.folder, self._learner.state_shapes
        saved = folder.checkpoints / str(self.step)
        leaves, structure = jax.tree.flatten(shapes.opt_state)
        opt_state = jax.tree.unflatten(
            structure, read_tree(saved / "optimizer", leaves) if leaves else []
        )
        state = TrainState(self._plan.origin.read_params(), opt_state)
        self._source.restore(read_progress(saved)["source"])
        self._record_settings()
        needed = self._learner.needs.reference
        return state, read_tree(folder.reference, shapes.params) if needed else None

    def _record_settings(self) -> None:
        self._plan.folder.write_manifest(self._plan.manifest)
        write_text(self._plan.folder.config, self._plan.recorded.text)
