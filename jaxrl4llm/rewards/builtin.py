"""Rewards that compare a reply with the row's answer."""

import re
from collections.abc import Callable
from decimal import Decimal

# A minus after a digit or a bracket is a subtraction, and commas count only between thousands.
_NUMBER = re.compile(
    r"((?<![\w)\]-])[-\u2212]\$?)?"
    r"((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
)


def checked_at_start(reward: Callable[[str, object], float]) -> Callable[..., float]:
    """Marks a reward that is free, and fails because of the answer alone, to be tried up front."""
    vars(reward)["checked_at_start"] = True
    return reward


@checked_at_start
def last_number(completion: str, answer: object) -> float:
    """1 if the last number in the reply equals the answer, so that `1,200.0` matches `1200`."""
    text = _text(answer)
    expected = [Decimal(text)] if type(answer) in (int, float) else _numbers(text)
    if len(expected) != 1:
        raise ValueError(f"the answer {answer!r} is not one number")
    return float(_numbers(completion)[-1:] == expected)


@checked_at_start
def exact(completion: str, answer: object) -> float:
    """1 if the reply is the answer, apart from space at either end."""
    return float(completion.strip() == _text(answer).strip())


def _text(answer: object) -> str:
    if answer is None or answer != answer:  # Data frames mark a gap with NaN.
        raise ValueError("the row's answer is missing")
    return str(answer)


def _numbers(text: str) -> list[Decimal]:
    found = _NUMBER.findall(text)
    return [Decimal(("-" if minus else "") + digits.replace(",", "")) for minus, digits in found]
