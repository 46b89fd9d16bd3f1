"""The `math` reward. Plain numbers and words are settled here, and formulas in a worker process."""

import math as numbers
import re
from collections.abc import Callable
from functools import lru_cache

from jaxrl4llm.base.errors import require_positive
from jaxrl4llm.rewards import symbolic
from jaxrl4llm.rewards.extraction import LONGEST, final_answers
from jaxrl4llm.rewards.processes import WorkerLost, shared_pool
from jaxrl4llm.rewards.quantities import (
    Quantity,
    read_quantity,
    same_number,
    units_clash,
    without_markup,
)
from jaxrl4llm.rewards.traits import Traits, answer_text

_WORDS = re.compile(r"(?:[^\W\d_]{3,}|[A-Z][a-z]\.)(?:[ '-][^\W\d_]+)*|no", re.IGNORECASE)
_TOWER = re.compile(r"\d{1,9}(?:\^\d{1,9}){2,}")
# What may stand before the "=" of an answer: a name, or arithmetic.
_NAMED = re.compile(
    r"\s*(?:\\?[a-zA-Z]+(?:_\{?\w+\}?)?(?:\([\w, ]+\))?"
    r"|(?:[^a-zA-Z<>!]|\\(?:times|cdot|div|frac|sqrt))+)\s*"
)
# Times of day and numbers in other bases, which algebra would take for ratios and plain numbers.
_LITERAL = re.compile(r"\d\d?:[0-5]\d|\d+_\{?\d+\}?")

# Runs a function of `symbolic` with the arguments that follow it.
Ask = Callable[..., bool]


class _NeedsAlgebra(Exception):
    pass


def vote(completion: str) -> str | None:
    """The final answer, spelt so that equal numbers are equal text."""
    quantities = [read_quantity(answer[:LONGEST]) for answer in final_answers(completion)]
    spelt = {q.formula.replace(" ", "") if q.value is None else str(q.value) for q in quantities}
    return ", ".join(sorted(spelt)) or None


def _without_algebra(
    completion: str, answer: object, *, strict: bool = False, seconds: float = 5.0
) -> float | None:
    def refuse(*arguments: object) -> bool:
        raise _NeedsAlgebra

    require_positive("math", seconds=seconds)
    try:
        return _score(completion, answer, strict, refuse)
    except _NeedsAlgebra:
        return None


@Traits(blocks=True, quick=_without_algebra, reads=vote)
def math(completion: str, answer: object, *, strict: bool = False, seconds: float = 5.0) -> float:
    """1 if the reply's final answer equals the row's. docs/rewards.md has the rules.

    Args:
        completion: The reply.
        answer: A number, a formula or a few words; or a list of those, any of which will do.
        strict: Takes only an answer that is marked as one, and never just the last number.
        seconds: A formula that takes longer to compare is wrong.
    """
    require_positive("math", seconds=seconds)
    return _score(completion, answer, strict, lambda *call: _ask(seconds, *call))


def _score(completion: str, answer: object, strict: bool, ask: Ask) -> float:
    accepted = answer if isinstance(answer, list | tuple) and answer else [answer]
    return float(any(_is_right(completion, _reference(one), strict, ask) for one in accepted))


def _reference(answer: object) -> str:
    text = answer_text(None if answer in ([], ()) else answer)
    if r"\boxed" in text:
        text = ", ".join(final_answers(text))
    if len(text) > LONGEST:
        raise ValueError(f"the answer has over {LONGEST:,} characters")
    return text


def _is_right(completion: str, reference: str, strict: bool, ask: Ask) -> bool:
    if _WORDS.fullmatch(words := without_markup(reference)):
        found = final_answers(completion, words=True, strict=strict)
        return {without_markup(one[:LONGEST]).casefold() for one in found} == {words.casefold()}
    expected = read_quantity(reference)
    if expected.value is None and not ask(symbolic.is_readable, expected.formula):
        raise ValueError(f"the answer {reference!r:.80} is not a number, a formula or a few words")
    found = list(dict.fromkeys(final_answers(completion, strict=strict)))
    if not found or sum(map(len, found)) > LONGEST:
        return False
    if all(_equal(read_quantity(one), expected, ask) for one in found):
        return True
    # Several answers are right together only where the reference is a list too.
    listed = len(found) > 1 and expected.value is None
    return listed and _equal(read_quantity(", ".join(found)), expected, ask)


def _equal(given: Quantity, expected: Quantity, ask: Ask) -> bool:
    if units_clash(given, expected):
        return False
    if "=" in given.formula and "=" not in expected.formula and "," not in given.formula:
        *steps, last = given.formula.split("=")
        named = all(_NAMED.fullmatch(step) for step in steps)
        return named and _equal(read_quantity(last), expected, ask)
    if _LITERAL.fullmatch(expected.formula):
        spelt = [re.sub(r"^0|[{} ]", "", one.formula) for one in (given, expected)]
        return spelt[0] in (spelt[1], spelt[1].partition("_")[0])
    if given.value is not None and expected.value is not None:
        return same_number(given, expected)
    if given.formula.replace(" ", "") == expected.formula.replace(" ", "") != "":
        return given.formula == expected.formula or not re.search(r"\d \d", given.formula)
    if not given.formula or _is_towering(given.formula):
        return False
    return ask(symbolic.equal, _spelt(expected), _spelt(given))


def _spelt(quantity: Quantity) -> str:
    """A whole number is written out, since its commas would make it a list."""
    whole = quantity.value is not None and quantity.value.denominator == 1
    return str(quantity.value) if whole else quantity.formula


def _is_towering(formula: str) -> bool:
    """Spots the commonest bomb without waiting for a worker to start."""
    for tower in _TOWER.findall(re.sub(r"[{} ]", "", formula).replace("**", "^")):
        height = 1.0
        for base in map(int, reversed(tower.split("^"))):
            if base > 1 and height * numbers.log10(base) > symbolic.MOST_DIGITS:
                return True
            height = 10 ** min(height * numbers.log10(max(base, 1)), 300)
    return False


def _ask(seconds: float, function: Callable[..., bool], *formulas: str) -> bool:
    try:
        return _remembered(seconds, function, *formulas)
    except (TimeoutError, WorkerLost, MemoryError):
        return False


@lru_cache(maxsize=4096)
def _remembered(seconds: float, function: Callable[..., bool], *formulas: str) -> bool:
    return bool(shared_pool(symbolic.warm_up).call(function, *formulas, seconds=seconds))
