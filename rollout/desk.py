"""Lets coroutines draw replies from a sampler that only the main thread may step."""

import asyncio
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from jaxrl4llm.base.errors import UsageError
from jaxrl4llm.base.protocols import Sampler
from jaxrl4llm.base.records import Completion, Request, RequestId

# Is shown, on the main thread, what a reply has so far.
Watch = Callable[[Completion], None]

# Requests that come this close together join the same dispatch, which waits at most so long.
_QUIET_SECONDS, _MOST_SECONDS = 0.005, 0.1


class _Ticket(NamedTuple):
    request: Request
    future: Future[Completion]
    watch: Watch | None


class Desk:
    """`draw` and `forget` are for any thread, and the other methods for the main one."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._arrived: list[_Ticket] = []
        self._open: dict[RequestId, _Ticket] = {}
        self._expects_more = False

    async def draw(self, request: Request, watch: Watch | None = None) -> Completion:
        """Cancelling it frees its slot."""
        ticket = _Ticket(request, Future(), watch)
        self._inbox.put(partial(self._arrived.append, ticket))
        try:
            return await asyncio.wrap_future(ticket.future)
        except asyncio.CancelledError:
            self._inbox.put(partial(self._withdraw, request.id))
            raise

    def forget(self, episode: RequestId) -> None:
        self._inbox.put(partial(self._sampler.forget, episode))

    def pump(self, seconds: float) -> None:
        """Takes what has come and decodes a few tokens. An idle sampler waits for `seconds`."""
        self._read_inbox(_QUIET_SECONDS * self._expects_more if self._sampler.busy else seconds)
        # In this order, prompts that begin alike are neighbours, and share that work.
        for ticket in sorted(self._arrived, key=lambda one: (one.request.prompt, one.request.id)):
            try:
                self._sampler.submit(ticket.request)
                self._open[ticket.request.id] = ticket
            except UsageError as error:
                with suppress(InvalidStateError):
                    ticket.future.set_exception(error)
        self._arrived.clear()
        ended = self._sampler.step() if self._sampler.busy else []
        self._expects_more = bool(ended)
        for completion in ended:
            with suppress(InvalidStateError):  # Its caller has just left.
                self._open.pop(completion.request.id).future.set_result(completion)
        for request_id, ticket in self._open.items():
            if ticket.watch and (partly := self._sampler.so_far(request_id)):
                ticket.watch(partly)

    def clear(self) -> None:
        """Leaves the sampler idle, once every caller has ended or been cancelled."""
        self._read_inbox(0)
        for request_id in sorted(self._open):
            self._withdraw(request_id)

    def fail(self, error: Exception) -> None:
        """Raises `error` in every caller who is waiting."""
        self._read_inbox(0)
        for ticket in (*self._arrived, *self._open.values()):
            with suppress(InvalidStateError):
                ticket.future.set_exception(error)

    def _read_inbox(self, seconds: float) -> None:
        with suppress(queue.Empty):
            self._inbox.get(timeout=seconds)()
            deadline = time.monotonic() + _MOST_SECONDS * bool(seconds)
            while True:
                self._inbox.get(timeout=_QUIET_SECONDS * (time.monotonic() < deadline))()

    def _withdraw(self, request_id: RequestId) -> None:
        self._arrived[:] = [one for one in self._arrived if one.request.id != request_id]
        if self._open.pop(request_id, None):
            self._sampler.abort(request_id)
