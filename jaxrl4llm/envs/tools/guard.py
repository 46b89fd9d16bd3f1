"""Runs an MCP server, and ends it and its children when it or the trainer has gone.

It is run as a script, as the leader of a new process group, with the trainer's id and the command.
"""

import os
import signal
import subprocess
import sys
from contextlib import suppress

_GLANCE_SECONDS, _GRACE_SECONDS = 0.1, 1.0


def _guard(trainer: int, command: list[str]) -> None:
    server = subprocess.Popen(command)
    for stream in (0, 1):  # So that each side sees the other's end.
        os.close(stream)
    asked: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: asked.append(number))
    while os.getppid() == trainer and server.poll() is None and not asked:
        with suppress(subprocess.TimeoutExpired):
            server.wait(_GLANCE_SECONDS)
    with suppress(subprocess.TimeoutExpired):
        server.wait(_GRACE_SECONDS)
    server.kill()
    server.wait()
    if os.getpgrp() == os.getpid():
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    _guard(int(sys.argv[1]), sys.argv[2:])
