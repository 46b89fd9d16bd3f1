"""Our engine as a subclass of JetStream 0.2.2's. Importing this needs the extra."""

import itertools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jetstream.engine import engine_api, tokenizer_api, tokenizer_pb2

from jaxrl4llm.base.errors import require
from jaxrl4llm.base.protocols import Params
from jaxrl4llm.base.records import Request, Sampling
from jaxrl4llm.models.model import Model
from jaxrl4llm.rollout.results import ResultTokens
from jaxrl4llm.rollout.sampling import settings_for
from jaxrl4llm.rollout.scheduler import Sampler
from jaxrl4llm.rollout.sizing import Rollout
from jaxrl4llm.sharding.rules import replicated

# What JetStream is given to put before and after a prompt, which already has all that it needs.
_NO_TOKEN = -1


class _Prefix(NamedTuple):
    inner: Any
    first: np.ndarray


class _State(NamedTuple):
    """Ours, and the tokens that are drawn but not yet handed over: a step's, and slots' first."""

    inner: Any
    drawn: ResultTokens | None
    firsts: dict[int, np.ndarray]


class ServedEngine(engine_api.Engine):
    """Draws the reply to its `n`th prompt as our scheduler would for the request id `(n,)`.

    This version of the API has no place for a token from `prefill`, so `generate` hands over each
    token a step after it is drawn. After a stop token or the budget, a slot's tokens are not valid.
    """

    def __init__(
        self,
        model: Model,
        params: Params,
        sampling: Sampling,
        *,
        slots: int,
        prompt_length: int,
        seed: int = 0,
    ) -> None:
        self.model, self.sampling, self._seed = model, sampling, seed
        self._slots, self._prompt_length = slots, prompt_length
        self._engine = Sampler(
            model,
            replies=slots,
            prompt_length=prompt_length,
            max_new_tokens=sampling.max_new_tokens,
            # The orchestrator discards a whole dispatch if it passes a request's limit.
            rollout=Rollout(slots=slots, tokens_per_dispatch=1),
        ).engine
        self._params = self._engine.load_params(params)
        self._numbers = itertools.count()
        # Two threads call in, and every device must be given their programs in the same order.
        self._launching = threading.Lock()

    @property
    def max_concurrent_decodes(self) -> int:
        return self._slots

    @property
    def samples_per_slot(self) -> int:
        return 1

    @property
    def max_prefill_length(self) -> int:
        return self._prompt_length

    @property
    def mesh(self) -> Mesh:
        return self._engine.decoder.mesh

    @property
    def colocated_cpus(self) -> None:
        return None

    def get_prefix_destination_sharding(self) -> jax.NamedSharding:
        return replicated(self.mesh)

    def get_tokenizer(self) -> Any:
        return tokenizer_pb2.TokenizerParameters(path=str(self.model.folder))

    def build_tokenizer(self, metadata: Any) -> "_Tokenizer":
        return _Tokenizer(self.model)

    def load_params(self) -> Params:
        return self._params

    def init_decode_state(self) -> _State:
        with self._launching:
            return _State(self._engine.init_decode_state(), None, {})

    def prefill(
        self, *, params: Params, existing_prefix: None = None, padded_tokens: Any, true_length: int
    ) -> _Prefix:
        require(existing_prefix is None, "a prefix cannot be extended; give the whole prompt.")
        prompt = np.asarray(padded_tokens)[:true_length].tolist()
        prompt = prompt[1:] if prompt[:1] == [_NO_TOKEN] else prompt
        self.check_prompt(prompt)
        return self._prefill(params, prompt, next(self._numbers))

    def insert(self, prefix: _Prefix, decode_state: _State, slot: int) -> _State:
        with self._launching:
            inner = self._engine.bulk_insert(prefix.inner, decode_state.inner, [slot])
        return _State(inner, decode_state.drawn, decode_state.firsts | {slot: prefix.first})

    def generate(self, params: Params, decode_state: _State) -> tuple[_State, Any]:
        with self._launching:
            inner, drawn = self._engine.generate(params, decode_state.inner)
        earlier = decode_state.drawn
        rows = np.zeros((self._slots, 3), np.int32) if earlier is None else _rows(earlier)
        for slot, first in decode_state.firsts.items():
            rows[slot] = first
        results = engine_api.ResultTokens(rows[: self._slots], (0, 1), (1, 2), (2, 3), 1)
        return _State(inner, drawn, {}), results

    def check_prompt(self, prompt: Sequence[int]) -> None:
        limit, known = self._prompt_length, self.model.decoder.token_count
        require(prompt, "the prompt is empty; give it some text or tokens.")
        require(
            len(prompt) <= limit,
            f"the prompt has {len(prompt):,} tokens but this server takes {limit:,}; shorten it, "
            "or raise the server's --max-prompt-tokens.",
        )
        stray = next((token for token in prompt if not 0 <= token < known), None)
        require(stray is None, f"the model has no token {stray}; use ids from 0 to {known - 1}.")

    def warm_up(self) -> None:
        """Compiles and allocates now, since a failure in the orchestrator kills the process."""
        state = self.insert(self._prefill(self._params, [0], 0), self.init_decode_state(), 0)
        jax.block_until_ready(self.generate(self._params, state))

    def _prefill(self, params: Params, prompt: list[int], number: int) -> _Prefix:
        request = Request((number,), tuple(prompt), self.sampling, self._seed)
        settings = settings_for([request], self.model.tokenizer.stop_ids, self._engine.sizes.fanout)
        with self._launching:
            prefix, first = self._engine.prefill(
                params=params, padded_tokens=prompt, true_length=len(prompt), sampler=settings
            )
        return _Prefix(prefix, _rows(first)[0])


class _Tokenizer(tokenizer_api.Tokenizer):
    def __init__(self, model: Model) -> None:
        self._model = model

    def encode(self, s: str, **padding: Any) -> tuple[np.ndarray, int]:
        tokens = self._model.encode(s, 0)
        return np.array(tokens), len(tokens)

    def decode(self, token_ids: list[int], **options: Any) -> str:
        return self._model.tokenizer.decode_reply(token_ids)

    # With no end token either, the orchestrator passes stop tokens on, where it would drop them.
    bos_id = eos_id = pad_id = _NO_TOKEN


def _rows(results: ResultTokens) -> np.ndarray:
    """`[S, 3]`: each slot's token, whether it is valid, and the length of its reply."""
    columns = [results.tokens_idx[0], results.valid_idx[0], results.length_idx[0]]
    return np.asarray(results.data)[:, columns]
