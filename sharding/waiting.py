"""Lets the main thread do other work while it waits for a device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax

from jaxrl4llm.sharding.hosts import led

_work: ContextVar[Callable[[], bool] | None] = ContextVar("work", default=None)


@contextmanager
def meanwhile(work: Callable[[], bool] | None) -> Iterator[None]:
    """Within it, `fetch` calls `work` for as long as that has any. Host 0 decides how often."""
    token = _work.set(work)
    try:
        yield
    finally:
        _work.reset(token)


def is_ready(tree: Any) -> bool:
    return all(leaf.is_ready() for leaf in jax.tree.leaves(tree) if hasattr(leaf, "is_ready"))


def fetch(tree: Any) -> Any:
    def wait() -> None:
        while work and not is_ready(tree) and work():
            pass

    if work := _work.get():
        led(wait)
    return jax.device_get(tree)
