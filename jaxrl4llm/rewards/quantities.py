"""Answers that are one number, perhaps with a unit, read and compared exactly."""

import math
import re
from fractions import Fraction
from typing import NamedTuple

_SPELLINGS = {
    "\u2212": "-",
    "\u2013": "-",
    "\u00d7": r"\times ",
    "·": r"\cdot ",
    "π": r"\pi ",
    "∞": r"\infty ",
    "²": "^2",
    "³": "^3",
    "½": r"\frac{1}{2}",
    "¼": r"\frac{1}{4}",
    "¾": r"\frac{3}{4}",
    "\u00a0": " ",
    "\u202f": " ",
}
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=\d)(?:,\\!|\\,|\{,\}|\\ )\s*(?=\d{3}(?!\d))", ""),
        (r"\\(?:left|right|displaystyle)\b|\\[()[\]!]|\\?[$€£¥₹]", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
        (r"\\[dt]frac", r"\\frac"),
        (r"\\%", "%"),
        (r"√\s*(?:\(([^()]*)\)|(\d+|\w))", r"\\sqrt{\1\2}"),
        (r"\\(?:textbf|mathbf|boldsymbol)\s*\{((?:[^{}]|\{[^{}]*\})*)\}", r"\1"),
        (r"\^\s*(?:\\circ|\{\\circ\})|\\degree", "°"),
        (r"^([^°]*)°\s*$", r"\1\\text{ degrees}"),
        (r"°", ""),
        (r"\s+", " "),
        (r"^ ?\([A-E]\) (?=\S)", ""),
    )
]
_TEXT = re.compile(r"\\(?:text(?:rm|it|normal)?|mathrm|mbox) ?\{([^{}]*)\}")
_LAST_TEXT = re.compile(rf"{_TEXT.pattern}(\^\{{?\d\}}?)?$")
_BARE_UNIT = re.compile(
    r"(?:(?<= )(?:[a-z]{2,}|[mgsl]\b)|(?<=\d)(?:[kcm]m|[km]g|ml|ft|mph|st|nd|rd|th)\b)"
    r"(?:[ /-]?[a-z]){0,40}+(?:\^\{?\d\}?)?$",
    re.IGNORECASE,
)
_NOT_UNITS = re.compile(
    r"\b(?:or|and|pi|sqrt|plus|minus|factorial|not|halves|thirds|(?!month)\w{3,}ths)\b"
    r"|^ ?(?:squared|cubed)|\d"
)
_NUMBER = re.compile(
    r"(?P<sign>[-+]?) ?(?:(?P<whole>\d+)(?: (?=\d+/)| ?(?=\\frac)))?"
    r"(?:\\frac ?(?:\{(?P<top>-?\d+)\}|(?P<t>\d)) ?(?:\{(?P<bottom>\d+)\}|(?P<b>\d))"
    r"|(?P<over>\d+) ?/ ?(?P<under>\d+)"
    r"|(?=\.?\d)(?P<digits>[1-9]\d{0,2}(?:[, ]\d{3})+|\d*)"
    r"(?:\.(?P<decimals>\d*)(?:\\overline\{(?P<cycle>\d+)\})?)?"
    r"(?:(?:[eE]| ?\\(?:times|cdot) ?10\^\{?)(?P<power>[-+]?\d{1,3})\}?)?)",
    re.ASCII,
)
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_UNITS = {
    alias: names.split()[0]
    for names in (
        "mm millimeter millimetre",
        "cm centimeter centimetre",
        "m meter metre",
        "km kilometer kilometre",
        "in inch inche",
        "ft foot feet",
        "yd yard",
        "mi mile",
        "mg milligram",
        "g gram",
        "kg kilogram",
        "lb pound",
        "oz ounce",
        "ml milliliter millilitre",
        "l liter litre",
        "s sec second",
        "min minute",
        "h hr hour",
        "day",
        "week",
        "month",
        "year",
        "deg degree",
        "rad radian",
        "am",
        "pm",
        "dollar",
        "cent",
        "% percent",
    )
    for alias in names.split()
}
# A decimal with this many significant digits may stand for a fraction that never ends.
_ENOUGH_DIGITS = 6


class Quantity(NamedTuple):
    """`formula` is the answer without its unit. `value` is set if that is a plain number."""

    formula: str
    unit: str
    value: Fraction | None
    last_place: Fraction = Fraction(0)


def tidy(text: str) -> str:
    """One spelling, without markup, currency or a final full stop."""
    text = text.translate(str.maketrans(_SPELLINGS))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip(' *_`"').rstrip(' .,;*_`"')


def without_markup(text: str) -> str:
    return " ".join(_TEXT.sub(r"\1", tidy(text)).split())


def read_quantity(text: str) -> Quantity:
    formula, unit = _split_unit(tidy(text))
    if not (number := _NUMBER.fullmatch(_TEXT.sub(r"\1", formula).strip())):
        return Quantity(formula, _canonical(unit), None)
    scale, _, rest = unit.partition(" ")
    try:
        value, last_place = _value(number)
    except (ZeroDivisionError, ValueError):
        return Quantity(formula, _canonical(unit), None)
    if scale in _SCALES:
        value, last_place, unit = value * 10 ** _SCALES[scale], Fraction(0), rest
    return Quantity(formula, _canonical(unit), value, last_place)


def units_clash(one: Quantity, other: Quantity) -> bool:
    """Only units of measure can. "9 apples" and "9 pieces of fruit" agree."""
    return bool(one.unit and other.unit and one.unit != other.unit)


def same_number(one: Quantity, other: Quantity) -> bool:
    """35% is both 35 and 0.35, unless the other is a percentage too."""
    assert one.value is not None and other.value is not None
    shares = [q.value / 100 if q.unit == "%" and q.value else q.value for q in (one, other)]
    exact = one.value == other.value or shares[0] == shares[1]
    return exact or _rounds_to(one, other) or _rounds_to(other, one)


def _rounds_to(exact: Quantity, decimal: Quantity) -> bool:
    assert exact.value is not None and decimal.value is not None
    below = exact.value.denominator
    never_ends = math.gcd(below, 10 ** below.bit_length()) != below
    precise = abs(decimal.value) >= decimal.last_place * 10 ** (_ENOUGH_DIGITS - 1)
    return never_ends and precise and abs(exact.value - decimal.value) <= decimal.last_place / 2


def _split_unit(text: str) -> tuple[str, str]:
    if text.endswith("%") and text.count("%") == 1:
        return text[:-1].strip(), "%"
    unit = ""
    while (found := _LAST_TEXT.search(text)) and found.start() and not _NOT_UNITS.search(found[1]):
        text, unit = text[: found.start()].strip(), f"{found[1].strip()}{found[2] or ''} {unit}"
    if not unit and (found := _BARE_UNIT.search(text)):
        before = text[: found.start()].strip()
        if _NUMBER.fullmatch(before) and not _NOT_UNITS.search(found[0].partition("^")[0]):
            text, unit = before, found[0]
    return text, unit.strip().lower()


def _canonical(unit: str) -> str:
    """A unit of measure with its power, or nothing."""
    if not (
        found := re.match(r"(sq(?:uare)? |cubic )?([a-z]+|%)(?:\^\{?(\d)| (squared|cubed))?", unit)
    ):
        return ""
    name = _UNITS.get(found[2]) or _UNITS.get(found[2].removesuffix("s"), "")
    power = found[3] or {"s": "2", "c": "3"}.get((found[1] or found[4] or "")[:1], "")
    return name and name + power


def _value(number: re.Match[str]) -> tuple[Fraction, Fraction]:
    """With the worth of a decimal's last digit."""
    sign = -1 if number["sign"] == "-" else 1
    if top := number["top"] or number["t"] or number["over"]:
        bottom = number["bottom"] or number["b"] or number["under"]
        return sign * (int(number["whole"] or 0) + Fraction(int(top), int(bottom))), Fraction(0)
    decimals, cycle = number["decimals"] or "", number["cycle"]
    place = Fraction(10) ** (int(number["power"] or 0) - len(decimals))
    value = Fraction(int(re.sub("[, ]", "", number["digits"]) + decimals))
    if cycle:
        value += Fraction(int(cycle), 10 ** len(cycle) - 1)
    return sign * value * place, place if decimals and not cycle else Fraction(0)
