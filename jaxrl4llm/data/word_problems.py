"""One-step word problems: a sum of two numbers from 2 to 20, or the matching difference."""

import itertools
import zlib
from typing import Any

_NAMES = ("Ana", "Ben", "Chloe", "Dev", "Elif", "Femi", "Grace", "Hugo", "Iris", "Jun", "Kofi")
_THINGS = ("apples", "books", "coins", "marbles", "pencils", "shells", "stamps")
_SUMS = (
    "{name} has {a} {things} and gets {b} more. How many {things} does {name} have now?",
    "{name} has {a} {things} and finds another {b}. How many {things} does {name} have in total?",
    "{name} has {a} {things}, then buys {b} more. How many does {name} have altogether?",
)
_DIFFERENCES = (
    "{name} has {total} {things} and gives away {b}. How many {things} are left?",
    "{name} has {total} {things} and loses {b} of them. How many {things} does {name} have left?",
    "{name} has {total} {things}, then gives {b} to a friend. How many does {name} have left?",
)
_HELD_OUT_ONE_IN = 6


def word_problems(*, held_out: bool) -> list[dict[str, Any]]:
    """Every problem of one split, in a fixed mixed order.

    The splits are divided by their pair of numbers, so no held-out sum is ever trained on, in
    either order or as a difference.
    """
    rows = []
    for a, b in itertools.product(range(2, 21), repeat=2):
        if (_mix(min(a, b), max(a, b)) % _HELD_OUT_ONE_IN == 0) != held_out:
            continue
        for wording in _SUMS + _DIFFERENCES:
            name = _NAMES[_mix(a, b, wording) % len(_NAMES)]
            things = _THINGS[_mix(wording, a, b) % len(_THINGS)]
            prompt = wording.format(name=name, things=things, a=a, b=b, total=a + b)
            rows.append({"prompt": prompt, "answer": str(a + b if wording in _SUMS else a)})
    return sorted(rows, key=lambda row: _mix(row["prompt"]))


def _mix(*parts: object) -> int:
    """A hash that, unlike a random generator's stream, no library version changes."""
    return zlib.crc32(repr(parts).encode())
