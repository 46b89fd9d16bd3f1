"""Rewards that compare a reply with the row's answer."""

import re
from decimal import Decimal

# A minus after a digit or a bracket is a subtraction, and commas count only between thousands.
_NUMBER = re.compile(
    r"((?<![\w)\]-])[-\u2212]\$?)?"
    r"((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
)


def last_number(completion: str, answer: object) -> float:
    """1 if the last number in the reply equals the answer, so that `1,200.0` matches `1200`."""
    expected = [Decimal(str(answer))] if type(answer) in (int, float) else _numbers(str(answer))
    if len(expected) != 1:
        raise ValueError(f"the answer {answer!r} is not one number; use another reward")
    return float(_numbers(completion)[-1:] == expected)


def exact(completion: str, answer: object) -> float:
    """1 if the reply is the answer, apart from space at either end."""
    if answer is None:
        raise ValueError("the row's answer is null")
    return float(completion.strip() == str(answer).strip())


def _numbers(text: str) -> list[Decimal]:
    found = _NUMBER.findall(text)
    return [Decimal(("-" if minus else "") + digits.replace(",", "")) for minus, digits in found]
