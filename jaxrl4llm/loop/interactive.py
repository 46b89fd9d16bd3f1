"""The supply of a run whose episodes have several turns."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from jaxrl4llm.agents.interactions import Interactions
from jaxrl4llm.base.collation import BatchShape
from jaxrl4llm.base.errors import require
from jaxrl4llm.base.protocols import Params
from jaxrl4llm.base.records import Group, without_rows
from jaxrl4llm.data.domains import Domain
from jaxrl4llm.data.order import Epochs, Mixture
from jaxrl4llm.loop.casting import Company, as_tasks
from jaxrl4llm.loop.scoring import RunScorer
from jaxrl4llm.loop.settings import Edit, Run, Supply
from jaxrl4llm.models.model import Model
from jaxrl4llm.rollout.scheduler import Sampler
from jaxrl4llm.rollout.source import OnPolicySource, Refilling
from jaxrl4llm.sharding.hosts import led


def prepare_episodes(
    run: Run, domains: Sequence[Domain], scorer: RunScorer, refilling: Refilling, cleanup: ExitStack
) -> Callable[[Model], Supply]:
    require(
        not run.prompters,
        "Run.prompters change single prompts, but this run plays episodes; leave out that recipe.",
    )
    require(
        not run.algorithm.compares_rows,
        "the algorithm's loss compares single replies, but this run plays episodes of several; "
        "choose another, such as starpo.",
    )
    company = Company(domains, scorer, run.interaction, run.tools, run.agent, cleanup)
    return partial(_supply, run, domains, scorer, company, refilling)


def episode_sizes(run: Run, context_length: int, concurrency: int) -> dict[str, Any]:
    """Those of the run's `Sampler`."""
    budget, replies = run.sampling.max_new_tokens, min(run.prompts * run.samples, concurrency)
    longest = run.interaction.longest_prompt(context_length, budget)
    sizes = {"prompt_length": longest, "max_new_tokens": budget}
    return {"replies": replies, "episodes": replies, **sizes}


def _supply(
    run: Run,
    domains: Sequence[Domain],
    scorer: RunScorer,
    company: Company,
    refilling: Refilling,
    model: Model,
) -> Supply:
    settings, cast = run.interaction, company.cast
    work = episode_sizes(run, model.decoder.config.context_length, cast.concurrency)
    longest, budget = work["prompt_length"], work["max_new_tokens"]
    scorer.fit_judges(longest + budget)
    order: dict[str, Any] = {"seed": run.seed, "shuffle": run.shuffle}
    stream = Mixture(
        {one.name: Epochs(as_tasks(one.data, one.name), **order) for one in domains},
        {one.name: one.weight for one in domains},
    )
    held_out = [task for d in domains if d.held_out for task in as_tasks(d.held_out, d.name)]

    def interactions(model: Model, **sizes: Any) -> tuple[Sampler, Interactions]:
        scorer.load_judges()
        sampler = Sampler(model, rollout=run.rollout, **work | sizes)
        speaker = company.speaker(sampler, model.tokenizer, longest)
        return sampler, Interactions(cast, speaker, settings, run.sampling, run.samples, run.seed)

    def open_source(model: Model, edit: Edit) -> OnPolicySource:
        sampler, training = interactions(model)
        sampling, samples = run.evaluation.sampling(run.sampling), run.evaluation.samples
        evaluation = replace(training, cast=company.unguided, sampling=sampling, samples=samples)
        return OnPolicySource(
            sampler, training, stream, run.prompts, evaluation, held_out, refilling
        )

    def preview(model: Model, params: Params) -> list[Group]:
        sampler, few = interactions(model, replies=len(domains), episodes=len(domains))
        sampler.set_params(params, 0)
        tasks = {n: stream.draw(domain.name, 0) for n, domain in enumerate(domains)}
        few = replace(few, cast=company.unguided, samples=1)
        return led(partial(few.run, tasks), tell=without_rows)

    shown = bool(cast.guided and settings.resampling and settings.resampling.demonstrate)
    rows = run.prompts * (run.samples + shown) * settings.max_turns
    return Supply(
        BatchShape(run.prompts * (1 + shown), rows, longest, budget),
        f"{run.prompts} tasks x {run.samples} episodes of up to {settings.max_turns} turns",
        open_source,
        preview,
        (),
        company.notices,
        work,
    )
