"""Runs a command, and turns its failures into one message and an exit status."""

import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from jaxrl4llm.base.errors import HostFailed, RunFailed, UsageError
from jaxrl4llm.base.text import printable
from jaxrl4llm.cli.arguments import parse


class _Warnings(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(f"warning: {super().format(record)}")


def main(argv: Sequence[str] | None = None) -> int:
    (handler := logging.StreamHandler()).setFormatter(_Warnings())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    # Orbax's warnings are about its own internals.
    logging.getLogger("absl").setLevel(logging.ERROR)
    try:
        command, arguments = parse(sys.argv[1:] if argv is None else argv)
        command(**arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # As when piped into `head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (UsageError, RunFailed, OSError, HostFailed) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        if isinstance(error, OSError | HostFailed) and _among_hosts():
            _leave()
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception:
        if not _among_hosts():
            raise
        traceback.print_exc()
        _leave()
    return 0


def _among_hosts() -> bool:
    hosts = sys.modules.get("jaxrl4llm.sharding.hosts")
    return bool(hosts and hosts.several())


def _leave() -> NoReturn:
    """An orderly exit would wait for the other hosts, which are waiting for this one."""
    print(
        "error: a host has failed, so all stop. Run the same command on each to resume from the "
        "last checkpoint.",
        file=sys.stderr,
        flush=True,
    )
    os._exit(1)
