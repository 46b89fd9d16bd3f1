"""What the scheduler asks of an engine. `Engine` documents each method."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from jaxrl4llm.base.protocols import Params
from jaxrl4llm.models.decoder import Decoder
from jaxrl4llm.rollout.engine import ExistingPrefix
from jaxrl4llm.rollout.results import ResultTokens
from jaxrl4llm.rollout.sampling import Settings
from jaxrl4llm.rollout.sizing import EngineSizes


class Steppable(Protocol):
    """Its `sizes` are those that hold, which need not be those that it was offered."""

    decoder: Decoder
    sizes: EngineSizes

    def load_params(self, params: Params) -> Params: ...

    def init_decode_state(self) -> Any: ...

    def prefill(
        self,
        *,
        params: Params,
        existing_prefix: ExistingPrefix | None = None,
        padded_tokens: Any,
        true_length: int,
        sampler: Settings,
        embeddings: Any = None,
    ) -> tuple[Any, ResultTokens]: ...

    def branch(self, prefix: Any, sampler: Settings) -> tuple[Any, ResultTokens]: ...

    def bulk_insert(self, prefix: Any, decode_state: Any, slots: Sequence[int]) -> Any: ...

    def release(self, decode_state: Any, slot: int) -> Any: ...

    def generate(
        self,
        params: Params,
        decode_state: Any,
        *,
        until_free: bool = False,
        live: int | None = None,
    ) -> tuple[Any, ResultTokens]: ...


BuildEngine = Callable[[Decoder, EngineSizes], Steppable]
