"""The settings that decide when prompts start, and which of them a step trains on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from jaxrl4llm.base.errors import require, require_at_least


@dataclass(frozen=True)
class Schedule:
    """The settings of asynchronous, off-policy sampling. The defaults are synchronous.

    Attributes:
        max_age: No sample is trained on more steps than this after its prompt started.
        prompt_factor: Times `Run.prompts`, those in flight or waiting. By default `1 + max_age`.
        sample_factor: Times `Run.samples`, the episodes that race for a group's places.
        late: A prompt that would get too old is waited for, deferred or dropped.
        overlap: Decodes while the learner updates, unless in lockstep.
        interrupt: At new weights, running replies have their caches computed again.
        lockstep: Timing changes no decision, so a run repeats.
        stream: Sums finished groups' gradients while the rest decode.
        layouts: Further meshes of the sampler, each of which may have `slots=16` or `slots=25%`.
        warm_up: Sampling may run one step further ahead after every so many steps. 0 lets it
            run fully ahead from the start.
    """

    max_age: int = 0
    prompt_factor: float | None = None
    sample_factor: float = 1.0
    late: Literal["wait", "defer", "drop"] = "wait"
    overlap: bool = False
    interrupt: bool = True
    lockstep: bool = True
    stream: bool = False
    layouts: Sequence[str] = ()
    warm_up: int = 0

    def __post_init__(self) -> None:
        require_at_least(0, self, "max_age", "warm_up")
        require_at_least(1, self, "prompt_factor", "sample_factor")
        require(
            not (self.stream and self.max_age),
            "Schedule.stream needs to know at once that a group is in this step, but with "
            f"Schedule.max_age = {self.max_age} it may be left for a later one; turn one of them "
            "off, or name one schedule.",
        )

    def prompts_in_flight(self, prompts: int) -> int:
        """Returns the most prompts that are running or waiting, if a step takes `prompts`."""
        return _scaled(prompts, self.prompt_factor or 1 + self.max_age)

    def samples_in_flight(self, samples: int) -> int:
        """Returns the episodes that are started for a group of `samples`."""
        return _scaled(samples, self.sample_factor)

    @property
    def decodes_during_updates(self) -> bool:
        """Whether sampling overlaps the update. That depends on the clock, so never in lockstep."""
        return self.overlap and self.max_age > 0 and not self.lockstep

    @property
    def keeps_cache(self) -> bool:
        """Whether the sampler's cache is in use while the learner works."""
        # In lockstep, the learner is streamed to only when the sampler is on other devices.
        streams_beside = self.stream and not self.lockstep
        lasts = self.max_age > 0 and not self.interrupt
        return streams_beside or lasts or self.decodes_during_updates


def _scaled(count: int, factor: float) -> int:
    return math.ceil(round(count * factor, 6))
