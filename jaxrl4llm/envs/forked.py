"""What runs in an episode's own process, and the form in which its results travel."""

import pickle
import random
import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy.random

from jaxrl4llm.base.errors import EnvFailed, UsageError, describe_error
from jaxrl4llm.envs.protocol import BadResult, Env, Info, Start, Step, Wrapper


class _Closing(BaseException):
    """Unwinds a call that the trainer has given up on."""


class Failure(NamedTuple):
    """An exception on its way. Its class may exist only in the process that raised it."""

    description: str
    pickled: bytes | None

    def exception(self) -> Exception:
        with suppress(Exception):
            error: Exception = pickle.loads(self.pickled or b"")
            return error
        return EnvFailed(self.description)


def seed_globals(seed: int | None) -> None:
    random.seed(None if seed is None else int(seed))
    numpy.random.seed(None if seed is None else int(seed) % 2**32)


def load(pickled: bytes) -> tuple[Any, Failure | None]:
    try:
        make = pickle.loads(pickled)
        getattr(make, "load", lambda: None)()
    except (Exception, SystemExit) as error:
        return None, _failure(error, intact=isinstance(error, Exception))
    return make, None


def serve(pipe: Connection, make: Callable[[], Env], interrupt: signal.Signals) -> None:
    """Answers calls until the pipe closes or the signal comes, then closes the environment."""

    def give_up(*_: object) -> None:
        signal.signal(interrupt, signal.SIG_IGN)
        raise _Closing

    episode = _Episode(make)
    with suppress(_Closing):
        signal.signal(interrupt, give_up)
        with suppress(EOFError, OSError):
            while True:
                pipe.send_bytes(episode.answer(pipe.recv_bytes()))
        signal.signal(interrupt, signal.SIG_IGN)
    episode.close()


def unpack(reply: bytes) -> Any:
    try:
        result = pickle.loads(reply)
    except Exception as error:
        raise BadResult(f"the observation is not plain data ({error}); return text") from error
    if isinstance(result, Failure):
        raise result.exception()
    if isinstance(result, Start | Step):
        return result._replace(info=dict(_those_that_work(pickle.loads, result.info.values())))
    return result


class _Episode:
    def __init__(self, make: Callable[[], Env]) -> None:
        self._make = make
        self._env: Wrapper | None = None

    def answer(self, request: bytes) -> bytes:
        try:
            return pickle.dumps(_packed(self._call(*pickle.loads(request))))
        except _Closing:
            raise
        except BaseException as error:
            return pickle.dumps(_failure(error, intact=type(error) in (UsageError, BadResult)))

    def _call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        seed = arguments[0] if method == "reset" else None
        if self._env is None:
            seed_globals(seed)  # A constructor may draw the task.
            self._env = Wrapper(self._make())
        if seed is not None:
            seed_globals(seed)
        return getattr(self._env, method)(*arguments)

    def close(self) -> None:
        try:
            if self._env:
                self._env.close()
        except Exception as error:
            print(f"An environment's close failed with {describe_error(error)}", file=sys.stderr)


def _packed(result: Any) -> Any:
    """Each entry of `info` is pickled alone, so that either side can leave out a bad one."""
    if not isinstance(result, Start | Step):
        return result
    entries = _those_that_work(pickle.dumps, result.info.items())
    info: Info = {str(place): entry for place, entry in enumerate(entries)}
    return result._replace(info=info)


def _those_that_work(convert: Callable[[Any], Any], values: Iterable[Any]) -> list[Any]:
    converted = []
    for value in values:
        with suppress(Exception):
            converted.append(convert(value))
    return converted


def _failure(error: BaseException, *, intact: bool) -> Failure:
    if isinstance(error, UsageError):
        return Failure(str(error), pickle.dumps(UsageError(str(error))))
    pickled = _those_that_work(pickle.dumps, [error] if intact else [])
    return Failure(describe_error(error), pickled[0] if pickled else None)
