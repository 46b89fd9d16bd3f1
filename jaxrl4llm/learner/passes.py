"""Forward passes without a gradient, from a host batch to host arrays."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxrl4llm.base.batch import Batch
from jaxrl4llm.base.protocols import Params, Poll, no_poll
from jaxrl4llm.learner.attention import Reading, waad_and_fai, with_last_token_as_input
from jaxrl4llm.learner.packing import Layout, pack
from jaxrl4llm.learner.programs import Programs
from jaxrl4llm.learner.scoring import score
from jaxrl4llm.models.decoder import Decoder
from jaxrl4llm.sharding.rules import replicated

ChooseLayout = Callable[[Batch], Layout]


class Pass:
    """Runs `function(layout, params, micro)`, whose result has a row for each reply."""

    def __init__(
        self, decoder: Decoder, function: Callable[..., Any], layout: ChooseLayout
    ) -> None:
        jitted = jax.jit(function, static_argnums=0, out_shardings=replicated(decoder.mesh))
        self._programs, self._layout = Programs(jitted, decoder.mesh), layout

    def __call__(self, params: Params, batch: Batch, poll: Poll = no_poll) -> np.ndarray:
        # Added columns play no part, and each new set of them would compile again.
        batch = replace(jax.device_get(batch), derived={}, metrics={})
        layout = self._layout(batch)
        # A forward pass is too cheap to earn a compilation for every length.
        layout = layout._replace(lengths=layout.lengths[::-1][::2][::-1])
        run = self._programs.prepare(layout, batch, params)
        rows = np.zeros((len(batch.mask), *run.result.shape[1:]), np.float32)
        for micro in pack(batch, batch.valid, layout):
            poll(0)
            real = micro.sources >= 0
            rows[micro.sources[real]] = np.asarray(run(micro, params))[real]
        return rows


class PolicyPasses:
    def __init__(self, decoder: Decoder, layout: ChooseLayout) -> None:
        self._decoder, self._layout = decoder, layout
        self._attention: dict[Reading, Pass] = {}
        self.logp = Pass(decoder, lambda *inputs: score(decoder, *inputs).logp, layout)

    def attention(self, reading: Reading) -> Pass:
        if reading not in self._attention:
            function = partial(waad_and_fai, self._decoder, reading)
            self._attention[reading] = Pass(self._decoder, function, self._layout)
        return self._attention[reading]


@dataclass(frozen=True)
class PolicyProbe:
    """The `Probe` that credit stages are given."""

    passes: PolicyPasses
    params: Params
    poll: Poll = no_poll

    def logp(self, batch: Batch) -> np.ndarray:
        return self.passes.logp(self.params, batch, self.poll)

    def attention(
        self, batch: Batch, *, window: int, horizon: tuple[int, int], head_share: float, layers: int
    ) -> tuple[np.ndarray, np.ndarray]:
        run = self.passes.attention(Reading(window, horizon, head_share, layers))
        both = run(self.params, with_last_token_as_input(jax.device_get(batch)), self.poll)
        return both[:, 0], both[:, 1]
