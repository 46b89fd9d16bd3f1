"""Compares formulas with math-verify. It may never return, so only worker processes call it."""

import logging
import math
import re
from functools import lru_cache
from typing import Any

# A number with more digits is nobody's answer.
MOST_DIGITS = 100_000


def warm_up() -> None:
    """Loads the parser, so that no answer's time limit pays for that."""
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    equal(r"\frac{\sqrt{8}}{2} + x", r"x + \sqrt{2}")


def is_readable(formula: str) -> bool:
    prose = len(re.findall(r"(?<![\\\w{])[a-zA-Z]{3,} ", re.sub(r"\{[^{}]*\}", "", formula))) > 2
    return not prose and _parse(formula) is not None


def equal(expected: str, given: str) -> bool:
    from math_verify import verify

    one, other = _parse(expected), _parse(given)
    try:
        if one is None or other is None or _is_huge(other) or _differ_in_value(one, other):
            return False
    except Exception:  # SymPy raises all kinds of error for what has no value, such as 0/0.
        return False
    return bool(verify(one, other, timeout_seconds=None))


@lru_cache(maxsize=1024)
def _parse(formula: str) -> Any:
    from latex2sympy2_extended import NormalizationConfig, latex2sympy

    # The library's own handling of units would read 2m as 2.
    options = NormalizationConfig(
        basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none"
    )
    listed = re.sub(r"\\text\{ ?(?:or|and) ?\}| (?:or|and) ", ",", formula)
    try:
        return latex2sympy(listed.replace("**", "^"), normalization_config=options)
    except Exception:  # The parser raises the bare class.
        return None


def _differ_in_value(one: Any, other: Any) -> bool:
    """math-verify rounds to six decimals, which makes all tiny numbers equal."""
    if not all(getattr(side, "is_number", False) for side in (one, other)):
        return False
    a, b = (side.doit().evalf(15) for side in (one, other))
    return bool(a.is_finite and b.is_finite and abs(a - b) > 1e-5 * max(abs(a), abs(b)))


def _is_huge(expression: Any) -> bool:
    """Looks from the inside out, so that nothing is computed unless its parts were small."""
    import sympy

    for part in sympy.postorder_traversal(expression):
        if isinstance(part, sympy.Pow | sympy.factorial) and part.is_number:
            sizes = [float(min(abs(argument.evalf(15)), 1e300)) for argument in part.args]
            if sizes[0] and sizes[-1] * abs(math.log10(sizes[0])) > MOST_DIGITS:
                return True
    return False
