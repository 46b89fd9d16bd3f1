"""Runs one episode's environment on a thread of its own, so that a hang holds up no other."""

import asyncio
import ctypes
import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from jaxrl4llm.base.threads import fulfil, on_new_thread
from jaxrl4llm.envs.protocol import Env, Wrapper

_CLOSE_SECONDS = 30
_log = logging.getLogger(__name__)


class Hosted:
    """The environment is made by the first call. Each may take `seconds`."""

    def __init__(self, make: Callable[[], Env], seconds: float | None) -> None:
        self._make, self._seconds = make, seconds
        self._env: Wrapper | None = None
        self._calls: queue.SimpleQueue[tuple[Future[Any], str, Any]] = queue.SimpleQueue()
        self._last: Future[Any] | None = None
        self._thread = threading.Thread(target=self._work, name="jaxrl4llm-episode", daemon=True)
        self._thread.start()

    async def call(self, method: str, *arguments: Any) -> Any:
        self._calls.put((future := Future[Any](), method, arguments))
        self._last, limit = future, asyncio.timeout(self._seconds)
        try:
            async with limit:
                return await asyncio.wrap_future(future)
        except TimeoutError:
            if not limit.expired():
                raise
        raise TimeoutError(f"{method} took over {self._seconds:g} seconds (Interaction.seconds)")

    async def close(self) -> None:
        """A failure to close is reported, and does not undo what the episode has earned."""
        hangs = self._last is not None and self._last.running()
        self._calls.put((closed := Future[Any](), "close", ()))
        if hangs and self._env:
            env, self._env = self._env, None
            closed = on_new_thread(self._end_hang, env)
        try:
            await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(closed)), _CLOSE_SECONDS)
        except Exception as error:
            _log.warning("an environment could not be closed: %r", error)

    def _end_hang(self, env: Wrapper) -> None:
        try:
            env.close()
        finally:
            # A loop in Python would take the interpreter's time for the rest of the run.
            self._thread.join(1)
            if self._last and self._last.running():
                thread, error = (
                    ctypes.c_ulong(self._thread.ident or 0),
                    ctypes.py_object(SystemExit),
                )
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)

    def _work(self) -> None:
        method = None
        while method != "close":
            future, method, arguments = self._calls.get()
            fulfil(future, self._perform, method, arguments)

    def _perform(self, method: str, arguments: Any) -> Any:
        try:
            if method == "close":
                return self._env.close() if self._env else None
            self._env = self._env or Wrapper(self._make())
            return getattr(self._env, method)(*arguments)
        except (SystemExit, KeyboardInterrupt, StopIteration, asyncio.CancelledError) as error:
            # No future can carry these.
            raise RuntimeError(f"{method} raised {error!r}") from error
