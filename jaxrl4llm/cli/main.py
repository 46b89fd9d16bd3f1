"""Runs a command, and turns its failures into one message and an exit status."""

import logging
import os
import signal
import sys
from collections.abc import Sequence

from jaxrl4llm.base.errors import RunFailed, UsageError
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
    except (UsageError, RunFailed, OSError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
