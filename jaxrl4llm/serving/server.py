"""Keeps an endpoint up on the background event loop."""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from jaxrl4llm.base.errors import UsageError, require
from jaxrl4llm.base.threads import in_background

LOOPBACK = "127.0.0.1"


class Served(Protocol):
    """`root` is the path of its base URL."""

    @property
    def root(self) -> str: ...

    def app(self) -> Any: ...


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen(host: str, port: int) -> socket.socket:
    """Connections wait in the socket's queue until it is served."""
    require(0 <= port <= 65535, f"--port is {port}; set it from 1 to 65535, or 0 for any.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise UsageError(
            f"cannot listen on {host}:{port} ({reason}); choose another --port, or 0 for any that "
            "is free, and an address of this machine."
        ) from error


@contextmanager
def serving(service: Served, listener: socket.socket) -> Iterator[str]:
    """Gives the base URL. On leaving, calls that are still open are cut off."""
    import uvicorn

    config = uvicorn.Config(
        service.app(),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=1,
        # An agent may work for minutes between two calls on one connection.
        timeout_keep_alive=600,
    )
    server = uvicorn.Server(config)
    host, port = listener.getsockname()[:2]
    running = in_background(server.serve([listener]))
    try:
        yield f"http://{f'[{host}]' if ':' in host else host}:{port}{service.root}"
    finally:
        server.should_exit = True
        running.result()
