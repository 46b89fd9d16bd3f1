"""Reads JSON Lines."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxrl4llm.base.errors import UsageError
from jaxrl4llm.base.files import read_text


def read_jsonl(path: Path) -> Iterator[tuple[str, Any]]:
    """Each value with its place, for error messages. Blank lines are skipped."""
    # Not splitlines(), which also breaks at characters that JSON strings may hold.
    for number, raw in enumerate(read_text(path).split("\n"), start=1):
        # Files that were joined with `cat` have byte-order marks in the middle.
        if line := raw.strip().lstrip("\ufeff"):
            try:
                yield f"{path}, line {number}", json.loads(line)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", str(error))
                raise UsageError(
                    f"{path}, line {number}, is not valid JSON ({reason}); each line must be "
                    'one whole object, such as {"prompt": "What is 2 + 3?", "answer": "5"}.'
                ) from error
