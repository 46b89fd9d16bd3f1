"""The training loop."""

import shlex
from contextlib import closing

from jaxrl4llm.base.errors import RunFailed
from jaxrl4llm.base.protocols import Params, Poll
from jaxrl4llm.loop.health import Health
from jaxrl4llm.loop.journal import Journal
from jaxrl4llm.loop.overview import describe_plan
from jaxrl4llm.loop.plan import Plan
from jaxrl4llm.loop.progress import Display
from jaxrl4llm.loop.signals import Interrupted, StopRequest
from jaxrl4llm.loop.trainer import Trainer


def execute(plan: Plan) -> Params:
    """Trains to the plan's last step, and returns the weights.

    Ctrl-C, SIGTERM and lasting trouble all save first. They then raise `KeyboardInterrupt`,
    `SystemExit` and `RunFailed`.
    """
    display, stop = Display(), StopRequest()
    if plan.start > plan.run.steps:
        display.say(f"{plan.folder.path} is already at step {plan.start}; raise --steps to go on.")
        return plan.origin.read_params()
    with plan.folder.locked(), display.live():
        display.say(_opening(plan))
        trainer = Trainer(plan)
        journal = Journal(plan.folder, display, plan.start, plan.run)
        with stop.listening(), closing(journal), closing(trainer.checkpoints):
            try:
                _train(plan, trainer, journal, display, stop)
            except (Interrupted, RunFailed) as reason:
                display.working("saving", 0)
                trainer.save()
                trainer.checkpoints.wait()
                display.say(_how_to_resume(plan, trainer.step))
                if isinstance(reason, RunFailed):
                    raise
    stop.exit()
    return trainer.params()


def _train(
    plan: Plan, trainer: Trainer, journal: Journal, display: Display, stop: StopRequest
) -> None:
    run, health = plan.run, Health(plan.run.patience, plan.run.steps)

    def poll(activity: str) -> Poll:
        def report(done: float) -> None:
            display.working(activity, done)
            trainer.checkpoints.check()
            stop.check()

        return report

    def due(every: int) -> bool:
        return trainer.step == run.steps or (every > 0 and trainer.step % every == 0)

    for metrics, groups in trainer.start(poll("warming up")):
        journal.warm_up(metrics, groups)
        health.check(metrics, groups)
    while True:
        if plan.evaluates and due(run.evaluation.every) and trainer.step not in journal.evaluated:
            journal.evaluation(trainer.step, *trainer.evaluate(poll("evaluating")))
        best = plan.folder.best_step(journal.evaluated - {0})
        if due(run.save_every) or trainer.step == best:
            trainer.save()
        if trainer.step == run.steps:
            return
        name = f"step {trainer.step + 1}/{run.steps}"
        metrics, groups = trainer.advance(poll(f"{name} sampling"), poll(f"{name} updating"))
        journal.step(metrics, groups)
        health.check(metrics, groups)


def _opening(plan: Plan) -> str:
    run = plan.run
    lines = [
        f"{'Resuming' if plan.start else 'Training'} {run.model} in {plan.folder.path}",
        *describe_plan(plan),
    ]
    if plan.start == run.steps:
        lines.append(f"All {run.steps} steps are done already; raise --steps to go on.")
    return "\n".join(lines)


def _how_to_resume(plan: Plan, step: int) -> str:
    if not step:
        return "Stopped before the first step ended, so there was nothing to save."
    if plan.recorded.needs_python:
        return f"Saved step {step}. To resume, train again with out={str(plan.folder.path)!r}."
    config, out = (shlex.quote(str(path)) for path in (plan.folder.config, plan.folder.path))
    return f"Saved step {step}. To resume: jaxrl4llm train {config} --out {out}"
