"""Finds the function that `--reward` names."""

import importlib.util
import inspect
import sys
import traceback
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxrl4llm.base.errors import UsageError, unknown
from jaxrl4llm.rewards.builtin import exact, last_number

Reward = str | Callable[..., Any]

_BUILT_IN: dict[str, Callable[..., Any]] = {"exact": exact, "last_number": last_number}


def find_reward(reward: Reward) -> Callable[..., Any]:
    """From a built-in name, `file.py:function`, or the function itself."""
    if callable(reward):
        return reward
    if reward in _BUILT_IN:
        return _BUILT_IN[reward]
    file, _, name = reward.rpartition(":")
    if not file.endswith(".py"):
        raise unknown("reward", reward, _BUILT_IN, "Your own is given as file.py:function.")
    module = _import_file(Path(file).expanduser())
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        defined = [found for found, _ in inspect.getmembers(module, inspect.isfunction)]
        raise unknown(f"function in {file}:", name, defined)
    return function


def _import_file(path: Path) -> ModuleType:
    # A name of its own, so that a user's `math.py` or `rewards.py` displaces no module.
    name = f"_reward_{zlib.crc32(bytes(path.resolve())):x}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise unknown("reward file", str(path), map(str, path.parent.glob("*.py")))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # Lets the file import its neighbours.
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == spec.origin]
        line = f" at line {frames[-1].lineno}" if frames else ""
        raise UsageError(
            f"importing {path} failed{line} with {type(error).__name__}: {error}. Repair the file."
        ) from error
    return module
