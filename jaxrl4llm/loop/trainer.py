"""The parts of a planned run, assembled, and the things that the loop asks of them."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from jaxrl4llm.base.collation import collate
from jaxrl4llm.base.protocols import Arrays, Params, Poll
from jaxrl4llm.base.records import Group, Request
from jaxrl4llm.checkpoint.store import Checkpoints, read_progress, read_tree, write_tree
from jaxrl4llm.learner.learner import Learner, TrainState
from jaxrl4llm.loop import storage
from jaxrl4llm.loop.evaluation import evaluation_metrics
from jaxrl4llm.loop.plan import Plan
from jaxrl4llm.loop.statistics import rollout_metrics
from jaxrl4llm.models.lora import merged_on
from jaxrl4llm.plugins.prompter import Setting, WarmUp

Outcome = tuple[dict[str, Any], list[Group]]


class Trainer:
    """Writes the run folder's fixed files, and on a resume loads the state. Call `start` next.

    Attributes:
        step: The steps that `state` has been through.
    """

    state: TrainState

    def __init__(self, plan: Plan) -> None:
        run, critic = plan.run, plan.critic.model if plan.critic else None
        self._plan, self.step = plan, plan.start
        self._learner = Learner(plan.origin.model, run.algorithm, run.updates, critic=critic)
        self._source = plan.supply.open(self._edit)
        self._reference: Params | None = None
        self._fitted: dict[str, Arrays] = {}
        if plan.start:
            self._resume()
        storage.record_settings(plan)
        self.checkpoints = Checkpoints(plan.folder, run.keep_checkpoints)

    def start(self, poll: Poll) -> Iterator[Outcome]:
        """Brings a new run to step 0, and yields each step of its warm-ups."""
        if self.step:
            return
        plan, run, model = self._plan, self._plan.run, self._plan.origin.model
        storage.describe_models(plan)
        params = plan.origin.read_params()
        data = [domain.data for domain in plan.domains]
        setting = Setting(model, data, run.seed, plan.supply.shape, self._source.spare)
        for prompter in run.prompters:
            plan.folder.write_fitted(prompter.name, prompter.fit(setting, params))
            fitted = self._fitted[prompter.name] = plan.folder.read_fitted(prompter.name)
            for phase, algorithm in prompter.warm_ups(setting, fitted):
                learner = Learner(model, algorithm, run.updates)
                self.state = learner.init(params)
                yield from self._warm_up(phase, learner.update, poll)
                params = self.params()
                del self.state
        if self._learner.needs.reference or run.updates.lora_rank:
            # The run keeps its own copy, because the model that it began with may change or vanish.
            write_tree(plan.folder.reference, params)
            self._reference = params
        critic = plan.critic.read_params() if plan.critic else None
        self.state = self._learner.init(params, critic=critic, seed=run.seed)
        del params, critic
        steps = run.algorithm.critics.warm_up if run.algorithm.critics else 0
        phase = WarmUp("critic", steps, self._source.spare, plan.supply.shape)
        yield from self._warm_up(phase, self._learner.update_critics, poll)
        self._publish()

    def advance(self, sampling: Poll, updating: Poll) -> Outcome:
        """One step. If a poll raises, nothing that `save` writes has changed."""
        began, source_state = time.perf_counter(), self._source.state()
        groups = self._source.take(sampling)
        sampled = time.perf_counter()
        try:
            self.state, learned = self._learner.update(
                self.state,
                collate(groups, self._plan.supply.shape),
                reference=self._reference,
                seed=(self._plan.run.seed, self.step),
                poll=updating,
            )
        except BaseException:
            self._source.restore(source_state)
            raise
        drawn = rollout_metrics(groups, version=self.step)
        self.step += 1
        self._publish()
        seconds = {"seconds": time.perf_counter() - began, "rollout_seconds": sampled - began}
        return {"step": self.step, **seconds, **drawn, **learned}, groups

    def evaluate(self, poll: Poll) -> Outcome:
        """The reward of replies that were sampled, and the loss on those that were given."""
        groups = self._source.held_out(poll)
        result = evaluation_metrics(groups, self._plan.run.evaluation.by)
        if given := [group for group in groups if not group.sampled]:
            batch = collate(given)
            result |= self._learner.measure(self.state, batch, reference=self._reference, poll=poll)
            result["examples"] += len(given)
        return result, groups

    def save(self) -> None:
        if self.step:
            progress = {"source": self._source.state()}
            self.checkpoints.save(self.step, storage.state_items(self.state), progress)

    def params(self) -> Params:
        """The policy's weights, with any adapters merged."""
        return merged_on(self._plan.origin.model.decoder.mesh, self._learner.policy(self.state))

    def _publish(self) -> None:
        self._source.publish(self._learner.policy(self.state), self.step)

    def _edit(self, request: Request, step: int) -> Request:
        run = self._plan.run
        for prompter in run.prompters:
            request = prompter.edit(
                self._fitted[prompter.name], request, step / run.steps, run.samples
            )
        return request

    def _warm_up(self, phase: WarmUp, update: Callable[..., Any], poll: Poll) -> Iterator[Outcome]:
        # Only once: a policy that imitates its own newest samples drifts, with nothing to hold it.
        self._publish()
        for step in range(phase.steps):
            groups, seed = phase.groups(step, poll), (self._plan.run.seed, step)
            self.state, metrics = update(
                self.state,
                collate(groups, phase.shape),
                reference=self._reference,
                seed=seed,
                poll=poll,
            )
            yield metrics | {"name": phase.name, "step": step + 1, "steps": phase.steps}, groups

    def _resume(self) -> None:
        plan, shapes = self._plan, self._learner.state_shapes
        saved = plan.folder.checkpoints / str(self.step)
        if self._learner.needs.reference or shapes.frozen:
            self._reference = read_tree(plan.folder.reference, shapes.frozen or shapes.params)
        frozen = self._reference if shapes.frozen else None
        self.state = storage.read_state(saved, shapes)._replace(frozen=frozen)
        self._source.restore(read_progress(saved)["source"])
        self._publish()
        self._fitted = {p.name: plan.folder.read_fitted(p.name) for p in plan.run.prompters}
