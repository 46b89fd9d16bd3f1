"""Packages that only an extra installs."""

import importlib
import logging
import os
import sys
from contextlib import redirect_stdout
from typing import Any

from jaxrl4llm.base.errors import UsageError


def import_reasoning_gym() -> Any:
    try:
        with redirect_stdout(sys.stderr):
            import reasoning_gym
    except ModuleNotFoundError as error:
        raise UsageError(
            "these tasks come from another package; run `pip install reasoning-gym`, or install "
            "jaxrl4llm with its extra of that name."
        ) from error
    return reasoning_gym


def import_jetstream() -> None:
    """Imports the orchestrator, and undoes its sending every debug message to standard output."""
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # Quietens TensorFlow, which goes unused.
    root = logging.getLogger()
    level, handlers = root.level, list(root.handlers)
    try:
        importlib.import_module("jetstream.core.orchestrator")
    except ModuleNotFoundError as error:
        raise UsageError(
            f"--jetstream needs another package ({error}); run `pip install "
            "google-jetstream==0.2.2`, or install jaxrl4llm with its extra `jetstream`."
        ) from error
    finally:
        root.setLevel(level)
        root.handlers[:] = handlers
