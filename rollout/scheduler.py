"""Continuous batching: the host side of sampling, stepped by its caller."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from jaxrl4llm.base.errors import require
from jaxrl4llm.base.protocols import Params
from jaxrl4llm.base.records import EMBEDDED, Completion, Finish, Request, RequestId, Sampling
from jaxrl4llm.base.sizes import round_up
from jaxrl4llm.models.model import Model
from jaxrl4llm.rollout.engine import Engine, ExistingPrefix, Prefix
from jaxrl4llm.rollout.fitting import fit_engine
from jaxrl4llm.rollout.results import ResultTokens, SlotData
from jaxrl4llm.rollout.sampling import all_stop_ids, settings_for
from jaxrl4llm.rollout.sizing import Rollout
from jaxrl4llm.rollout.stepping import BuildEngine, Steppable
from jaxrl4llm.sharding import hosts


@dataclass
class _Reply:
    request: Request
    stop_ids: list[int]
    tokens: list[int] = field(default_factory=list)
    logp: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    searched: int = 0
    met_stop_string: bool = False

    def extend(self, drawn: SlotData, version: int) -> None:
        count = int(drawn.valid.sum())
        self.tokens += drawn.tokens[0, :count].tolist()
        self.logp += drawn.log_prob[0, :count].tolist()
        self.versions += [version] * count

    def cut_at_stop_string(self, decode: Callable[[Sequence[int]], str]) -> bool:
        """Drops what was drawn after the first one, so the size of a dispatch changes nothing."""
        if not (strings := self.request.sampling.stop_strings):
            return False
        # A token is at least a byte, and some tokenizers drop a space at the very beginning.
        span = max(len(string.encode(errors="replace")) for string in strings) + 1
        for end in range(self.searched + 1, len(self.tokens) + 1):
            text = decode(self.tokens[max(end - span, 0) : end])
            if any(string in text for string in strings):
                del self.tokens[end:], self.logp[end:], self.versions[end:]
                self.met_stop_string = True
                break
        self.searched = len(self.tokens)
        return self.met_stop_string

    def finish(self) -> Finish | None:
        if self.met_stop_string or self.tokens[-1] in self.stop_ids:
            return "stop"
        return "length" if len(self.tokens) == self.request.sampling.max_new_tokens else None

    def completion(self, finish: Finish) -> Completion:
        return Completion(
            self.request, tuple(self.tokens), tuple(self.logp), tuple(self.versions), finish
        )


class _Kept(NamedTuple):
    """An episode's cache between two turns, and the tokens that are in it."""

    tokens: tuple[int, ...]
    cache: Any


class Sampler:
    """Turns requests into completions, first come first served.

    Neighbouring requests with the same prompt share one prefill, and those that begin alike share
    that beginning. A slot is refilled as soon as its reply ends. The cache exists only while
    replies are running or episodes go on. An episode's next turn skips the queue, and computes
    only what it adds to the last.

    Args:
        model: What to sample from; `set_params` gives it weights.
        replies: How many requests are usually submitted together.
        prompt_length: The longest prompt, in tokens.
        max_new_tokens: The largest budget.
        episodes: How many may be between two turns at once.
        rollout: Overrides the sizes that are chosen from these.
        engine: Builds the engine that is stepped, from the decoder and those sizes.

    Attributes:
        prefilled: How many prompt tokens it has computed.
    """

    def __init__(
        self,
        model: Model,
        *,
        replies: int,
        prompt_length: int,
        max_new_tokens: int,
        episodes: int = 0,
        rollout: Rollout = Rollout(),
        engine: BuildEngine = Engine,
    ) -> None:
        def fit(prompt_length: int) -> Steppable:
            work = {"replies": replies, "max_new_tokens": max_new_tokens, "episodes": episodes}
            return fit_engine(model, rollout, work | {"prompt_length": prompt_length}, engine)

        self.engine, self._fit = fit(prompt_length), fit
        self._usual = self.engine.sizes.prompt_length
        self._engines = {self._usual: self.engine}
        self.enrolled = hosts.enrol(self)
        self._stop_ids, self._decode = model.tokenizer.stop_ids, model.tokenizer.decode_reply
        self._state: Any = None
        self._params: Params = {}
        self._version = 0
        self._waiting: deque[_Reply] = deque()
        self._running: dict[int, _Reply] = {}
        self._last: tuple[Request, Prefix] | None = None
        self._kept: dict[RequestId, _Kept] = {}
        self.prefilled = 0

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def set_params(self, params: Params, version: int = 0) -> None:
        """Copies new weights in. Running replies keep the keys and values they have cached."""
        self._params, self._last = {}, None  # Freed first, so that two copies never coexist.
        self._kept.clear()
        self._params, self._version = self.engine.load_params(params), version

    @hosts.mirrored
    def reserve(self, prompt_length: int) -> None:
        """Makes room for a longer prompt than it was built for, or goes back to its usual size."""
        length = self._usual
        if prompt_length > length:
            length = round_up(prompt_length, 1 << max(prompt_length.bit_length() - 2, 7))
        if length != self.engine.sizes.prompt_length:
            require(not self.busy, "the sampler has unfinished requests; step or abort them first.")
            if length not in self._engines:
                self._engines[length] = self._fit(length)
            self.engine, self._last = self._engines[length], None
            self._state, self._kept = None, {}

    def next_logits(self, prompts: Iterable[tuple[int, ...]]) -> list[np.ndarray]:
        """`[V]` for the token after each prompt. Nothing is decoded."""
        self._last = None
        requests = [self._reply_to(Request((), prompt, Sampling(1))).request for prompt in prompts]
        return [np.asarray(self._start([request])[0].logits)[0] for request in requests]

    @hosts.mirrored
    def submit(self, request: Request) -> None:
        if not self.busy:  # So that rounding does not depend on what an earlier batch left.
            self._last = None
        # Its cache would otherwise be pushed out by those of episodes that have yet to begin.
        skips = request.id[:-1] in self._kept
        (self._waiting.appendleft if skips else self._waiting.append)(self._reply_to(request))

    @hosts.mirrored
    def forget(self, episode: RequestId) -> None:
        """Frees what was kept for the next turn of the ids that begin so."""
        self._kept.pop(episode, None)
        self._end({})

    def so_far(self, request_id: RequestId) -> Completion | None:
        """What a running request has drawn."""
        running = (reply for reply in self._running.values() if reply.request.id == request_id)
        return next((reply.completion("abort") for reply in running), None)

    @hosts.mirrored
    def abort(self, request_id: RequestId) -> Completion:
        """Withdraws a request and returns what it has so far."""
        for slot, reply in self._running.items():
            if reply.request.id == request_id:
                self._state = self.engine.release(self._state, slot)
                return self._end({slot: "abort"})[0]
        for reply in self._waiting:
            if reply.request.id == request_id:
                self._waiting.remove(reply)
                self._end({})
                return reply.completion("abort")
        raise KeyError(f"request {request_id} is neither waiting nor running")

    @hosts.mirrored
    def step(self) -> list[Completion]:
        """Fills the free slots, decodes a few tokens, and returns the replies that ended."""
        require(self._params, "the sampler has no weights; call set_params(params) first.")
        drawn = self._admit()
        if self._running:
            self._state, results = self.engine.generate(
                self._params, self._state, until_free=bool(self._waiting)
            )
            drawn.append(({slot: slot for slot in self._running}, results))
        # Results are fetched only now, so that the device never waits between the calls above.
        for rows, results in drawn:
            on_host = results.convert_to_numpy()
            for slot, row in rows.items():
                self._running[slot].extend(on_host.get_result_at_slot(row), self._version)
        for slot, reply in self._running.items():
            if reply.cut_at_stop_string(self._decode):
                self._state = self.engine.release(self._state, slot)
        ended = {slot: end for slot, reply in self._running.items() if (end := reply.finish())}
        for slot in ended:
            self._keep(slot)
        return self._end(ended)

    def complete(self, requests: Iterable[Request]) -> list[Completion]:
        """Draws all of `requests` on an idle sampler, and returns them in the same order."""
        replies = [self._reply_to(request) for request in requests]
        require(not self.busy, "the sampler has unfinished requests; step or abort them first.")
        self._last = None
        self._waiting += replies
        while self.busy:
            self.step()
        return [reply.completion(reply.finish() or "abort") for reply in replies]

    def _keep(self, slot: int) -> None:
        reply, most = self._running[slot], self.engine.sizes.kept_caches
        if not (most and reply.request.goes_on):
            return
        assert isinstance(self.engine, Engine)
        self._kept.pop(episode := reply.request.id[:-1], None)
        if len(self._kept) == most:
            del self._kept[next(iter(self._kept))]
        # The last token was drawn, but has not been through the model.
        tokens = (*reply.request.prompt, *reply.tokens[:-1])
        self._kept[episode] = _Kept(tokens, self.engine.set_aside(self._state, slot))

    def _end(self, ends: dict[int, Finish]) -> list[Completion]:
        completions = [self._running.pop(slot).completion(end) for slot, end in ends.items()]
        if not (self.busy or self._kept):  # The learner gets the cache's memory.
            self._state = self._last = None
        return completions

    def _reply_to(self, request: Request) -> _Reply:
        sizes, length = self.engine.sizes, len(request.prompt)
        require(
            0 < length <= sizes.prompt_length
            and length + request.sampling.max_new_tokens <= sizes.total_length,
            f"request {request.id} has {length} prompt tokens and a budget of "
            f"{request.sampling.max_new_tokens}, but this sampler holds prompts of 1 to "
            f"{sizes.prompt_length} tokens and {sizes.total_length} in all; build a larger one.",
        )
        width = self.engine.decoder.config.width
        require(
            request.embeddings is None or np.shape(request.embeddings)[1:] == (width,),
            f"request {request.id} has embeddings of shape {np.shape(request.embeddings)}; this "
            f"model takes [E, {width}].",
        )
        return _Reply(request, all_stop_ids(request.sampling, self._stop_ids))

    def _admit(self) -> list[tuple[dict[int, int], ResultTokens]]:
        """Returns first tokens, each with the row that belongs to each slot."""
        sizes = self.engine.sizes
        free = [slot for slot in range(sizes.slots) if slot not in self._running]
        firsts = []
        if self._waiting and self._state is None:
            self._state = self.engine.init_decode_state()
        while free and self._waiting:
            siblings = self._next_siblings(min(len(free), sizes.fanout))
            slots, free = free[: len(siblings)], free[len(siblings) :]
            prefix, first = self._start([reply.request for reply in siblings])
            self._state = self.engine.bulk_insert(prefix, self._state, slots)
            self._running.update(zip(slots, siblings, strict=True))
            firsts.append(({slot: row for row, slot in enumerate(slots)}, first))
        return firsts

    def _next_siblings(self, most: int) -> list[_Reply]:
        siblings = [self._waiting.popleft()]
        first = siblings[0].request
        while len(siblings) < most and self._waiting and _same(self._waiting[0].request, first):
            siblings.append(self._waiting.popleft())
        return siblings

    def _start(self, requests: list[Request]) -> tuple[Prefix, ResultTokens]:
        request, prompt = requests[0], requests[0].prompt
        settings = settings_for(requests, self._stop_ids, self.engine.sizes.fanout)
        kept = self._kept.get(request.id[:-1])
        for sibling in requests:
            self._kept.pop(sibling.id[:-1], None)
        if self._last and _same(self._last[0], request):
            return self.engine.branch(self._last[1], settings)
        existing = self._longest_known(prompt, kept)
        rest = prompt[len(existing.common_prefix_tokens) :] if existing else prompt
        self.prefilled += len(rest)
        self._last = None
        prefix, first = self.engine.prefill(
            params=self._params,
            existing_prefix=existing,
            padded_tokens=rest,
            true_length=len(rest),
            sampler=settings,
            embeddings=request.embeddings,
        )
        self._last = request, prefix
        return prefix, first

    def _longest_known(self, prompt: tuple[int, ...], kept: _Kept | None) -> ExistingPrefix | None:
        # The last token is always computed, since it gives the logits.
        shared = _common_length(self._last[0].prompt, prompt[:-1]) if self._last else 0
        if kept and (own := _common_length(kept.tokens, prompt[:-1])) > shared:
            assert isinstance(self.engine, Engine)
            return ExistingPrefix(self.engine.take_up(kept.cache), prompt[:own])
        if self._last and shared:
            return ExistingPrefix(self._last[1].cache, prompt[:shared])
        return None


def _common_length(one: tuple[int, ...], other: tuple[int, ...]) -> int:
    pairs = zip(one, other, strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1] != EMBEDDED, pairs))


def _same(one: Request, other: Request) -> bool:
    return one.prompt == other.prompt and np.array_equal(one.embeddings, other.embeddings)
