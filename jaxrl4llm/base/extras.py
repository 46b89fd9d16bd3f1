"""Packages that only an extra installs."""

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
