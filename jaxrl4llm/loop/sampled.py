"""The feed whose replies the policy draws."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from jaxrl4llm.base.collation import BatchShape
from jaxrl4llm.base.errors import require_at_least
from jaxrl4llm.base.protocols import Scorer
from jaxrl4llm.base.records import Group
from jaxrl4llm.data.examples import Examples
from jaxrl4llm.data.tasks import Epochs, tokenize
from jaxrl4llm.loop.settings import Edit, Run, Supply
from jaxrl4llm.models.model import Model
from jaxrl4llm.rewards.lookup import find_reward
from jaxrl4llm.rewards.scorer import FunctionScorer
from jaxrl4llm.rollout.sampling import all_stop_ids
from jaxrl4llm.rollout.scheduler import Sampler
from jaxrl4llm.rollout.source import Episodes, OnPolicySource


@dataclass(frozen=True)
class Sampled:
    """`Run.samples` replies to each prompt, scored by `Run.reward`.

    Attributes:
        keep: Chooses the groups to train on. By default, all.
        refills: While too few are kept, a step samples up to this many more rounds of
            `Run.prompts`. A surplus is dropped, and a shortfall makes the step smaller.
    """

    keep: Callable[[Group], bool] | None = None
    refills: int = 9

    def __post_init__(self) -> None:
        require_at_least(0, self, "refills")

    def group_size(self, run: Run) -> int:
        return run.samples

    def prepare(
        self, run: Run, data: Examples, held_out: Examples | None
    ) -> Callable[[Model], Supply]:
        scorer = FunctionScorer(find_reward(run.reward), timeout=run.reward_timeout)
        for examples in filter(None, (data, held_out)):
            scorer.check(examples.rows, examples.places)
        return partial(self._supply, run, scorer, data, held_out)

    def _supply(
        self, run: Run, scorer: Scorer, data: Examples, held_out: Examples | None, model: Model
    ) -> Supply:
        all_stop_ids(run.sampling, model.tokenizer.stop_ids)
        budget, rows = run.sampling.max_new_tokens, run.prompts * run.samples
        added = sum(prompter.length for prompter in run.prompters)
        encode = partial(model.encode, max_new_tokens=budget, prefix=added)
        tasks, others = tokenize(data, encode), tokenize(held_out, encode) if held_out else []

        def open_source(edit: Edit) -> OnPolicySource:
            longest = max(len(task.prompt) for task in tasks + others) + added
            sampler = Sampler(
                model,
                replies=rows,
                prompt_length=longest,
                max_new_tokens=budget,
                rollout=run.rollout,
            )
            decode = model.tokenizer.decode_reply
            episodes = Episodes(sampler, scorer, decode, run.sampling, run.samples, run.seed)
            sampling = run.evaluation.sampling(run.sampling)
            return OnPolicySource(
                episodes,
                Epochs(tasks, seed=run.seed, shuffle=run.shuffle),
                run.prompts,
                replace(episodes, sampling=sampling, samples=run.evaluation.samples),
                others,
                edit,
                self.keep or (lambda group: True),
                self.refills,
            )

        longest = max(len(task.prompt) for task in tasks) + added
        embeddings = (added, model.decoder.config.width if added else 0)
        shape = BatchShape(run.prompts, rows, longest, budget, embeddings)
        return Supply(shape, f"{run.prompts} prompts x {run.samples} samples", open_source)
