"""The feeds whose replies come from the data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from jaxrl4llm.base.collation import shape_for
from jaxrl4llm.base.errors import require
from jaxrl4llm.data.examples import Examples
from jaxrl4llm.data.given import GivenSource, given_groups
from jaxrl4llm.data.replies import Episode, demonstration, preference
from jaxrl4llm.data.tasks import Epochs
from jaxrl4llm.learner.needs import find_needs, reads_behavior_logp
from jaxrl4llm.loop.settings import Run, Supply
from jaxrl4llm.models.model import Model


@dataclass(frozen=True)
class Demonstrations:
    """A row's `messages`, or its prompt and `completion`, as a group of one."""

    def group_size(self, run: Run) -> int:
        return 1

    def prepare(
        self, run: Run, data: Examples, held_out: Examples | None
    ) -> Callable[[Model], Supply]:
        require(
            not find_needs(run.algorithm).has_advantages,
            "the algorithm learns from rewards, but demonstrations have none; use sft alone, and "
            "give its run folder to the next recipe as --model.",
        )
        return _prepare(demonstration, "demonstrations", run, data, held_out)


@dataclass(frozen=True)
class Preferences:
    """A row's `chosen` and `rejected` replies, as a group of two with rewards 1 and 0."""

    def group_size(self, run: Run) -> int:
        return 2

    def prepare(
        self, run: Run, data: Examples, held_out: Examples | None
    ) -> Callable[[Model], Supply]:
        return _prepare(preference, "pairs", run, data, held_out)


def _prepare(
    read: Callable[[Mapping[str, Any], str], list[Episode]],
    noun: str,
    run: Run,
    data: Examples,
    held_out: Examples | None,
) -> Callable[[Model], Supply]:
    require(
        not run.prompters,
        f"Run.prompters change how replies are sampled, but this run reads {noun} from its data; "
        "leave out one of the two recipes.",
    )
    require(
        not reads_behavior_logp(run.algorithm),
        f"the algorithm reads the sampler's log-probabilities, but {noun} from the data have none; "
        "choose another algorithm.",
    )
    splits = (data, held_out or Examples([], []))
    episodes = [list(map(read, split.rows, split.places)) for split in splits]

    def supply(model: Model) -> Supply:
        groups, others = (
            given_groups(split, own, model.encode_exchange)
            for split, own in zip(splits, episodes, strict=True)
        )
        stream = Epochs(groups, seed=run.seed, shuffle=run.shuffle)
        return Supply(
            shape_for(groups + others, run.prompts),
            f"{run.prompts} {noun}",
            lambda edit: GivenSource(stream, run.prompts, others),
        )

    return supply
