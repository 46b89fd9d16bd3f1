"""Finds what a reply gives as its final answer."""

import re
from typing import NamedTuple

# No answer is longer, and the cap keeps every search linear in the reply's length.
LONGEST = 2000

_DIGITS = r"(?:\d{1,3}(?:(?:,|,\\!|\\,|\{,\})\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_NUMBER = re.compile(
    rf"(?:(?<![\w)\]-])[-\u2212])?[$€£¥₹]?(?:\d+ (?=\d+/\d))?(?:{_DIGITS})"
    r"(?:e[-+]?\d+|[/:]\d+)?(?: ?%| (?:hundred|thousand|[mb]illion|trillion)\b)?"
)
_FORMULA = re.compile(
    r"\$\$([^$]{1,2000})\$\$|(?<!\\)\$((?:\\\$|[^$\n]){1,2000})(?<![\s\\])\$(?!\d)"
    r"|\\\(((?:(?!\\\().){1,2000}?)\\\)|\\\[((?:(?!\\\[).){1,2000}?)\\\]",
    re.DOTALL,
)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*(\{)?")
# Markdown's numbered headings begin like `#### 72`, and a list of cases like a closing `A: 72`.
_PHRASE = re.compile(
    r"(?im:\banswer\b[*_]{0,2}(?: (?:is|would be|will be|should be)\b:?|[ ]?[:=])|^#{1,4} ?"
    r"(?:final )?answer$)|(?m:^A:(?=.{0,200}\s{0,9}\Z))|(?<!#)####(?!#)(?! ?\**\d+[.:)]\** +\S)"
)
_CORRECTION = re.compile(r"(?i)\b(?:wait|no,|actually|correction|mistake|wrong|sorry|oops)")
_SENTENCE_END = re.compile(r"\n|(?<!\d)[!?]\s|(?<!\b(?:St|Mr|Ms|Dr|Mt))\.(?:\s|$)")
_REASON = re.compile(r",? (?:because|since)\b|, \w+ \w")
_BOLD = re.compile(r"\*\*([^*\n]{1,80})\*\*")
_WORD = re.compile(r"(?<![\\a-zA-Z])(?!(?:sqrt|sin|cos|tan|log|exp|pi|ln)\b)[a-zA-Z]{2,}\b")
_TEXT = re.compile(r"\\(?:text\w*|mathrm|mbox|begin|end|operatorname)\s*\{[^{}]*\}")
_DOUBT = r"(?:or|maybe|perhaps|possibly|alternatively)"
_OR_NEXT = re.compile(
    rf"(?i)(?:\$|\\[)\]])?(?: [a-z]+)?[\s,.(*]*(?:{_DOUBT}\b[\s,]*)+(?:it is |it's )?| to "
)
_OR_LAST = re.compile(rf"(?i)\b{_DOUBT}\b[^.\n]{{0,20}}$")
_JOINT = re.compile(r"(?i)(?:[\s,;$&*]|\\[][()\\, ]|\\q?quad|\\text\{|\}|\band\b|\b\w(?:_\d)? ?=)*")
_LEAD = re.compile(r"(?i)(?:[\s*_:]|about\b|approximately\b|exactly\b|therefore\b|just\b)*")
_DENIAL = re.compile(r"(?i)(?:not|never|between|either|(?:more|less|greater) than|at \w+st)\b")


class _Found(NamedTuple):
    start: int
    answers: list[str]


def after_thinking(completion: str) -> str:
    """What follows the reasoning, whose opening tag may have been in the prompt."""
    return completion.rpartition("</think>")[2].partition("<think>")[0]


def answer_part(completion: str) -> str:
    """That, or the last pair of answer tags in it."""
    text = after_thinking(completion)
    _, opened, inside = text.rpartition("<answer>")
    body, closed, _ = inside.partition("</answer>")
    return (body if closed else "") if opened else text


def final_answers(completion: str, *, words: bool = False, strict: bool = False) -> list[str]:
    """The last answer that is given; several, where a reply lists or hedges them.

    Args:
        completion: The reply.
        words: The answer is text, and not a number or a formula.
        strict: Takes no answer that is not marked as one.
    """
    text = answer_part(completion)
    boxed = _boxed(text)
    stated = _stated(text, words and boxed is None)
    # After a box, "the answer" is more often a remark than a change of mind.
    if boxed and stated and not _CORRECTION.search(text, boxed.start, stated.start):
        stated = None
    if marked := [found for found in (boxed, stated) if found]:
        return [answer for answer in max(marked).answers if answer.strip()]
    if not text.strip() or (strict and "<answer>" not in after_thinking(completion)):
        return []
    if words or (len(text) <= LONGEST and "\n" not in text.strip() and _is_formula(text)):
        return [text.strip()]
    return _last_value(text[-LONGEST:])


def _boxed(text: str) -> _Found | None:
    """The last box, with those that stand beside it. One that is not closed is no answer."""
    marks = list(_BOX.finditer(text))
    answers: list[str] = []
    limit = len(text)
    for mark in reversed(marks):
        end = _closing(text, mark.end(), limit) if mark[1] else _bare_end(text, mark.end())
        if end is None:
            break
        gap = text[end + 1 : limit]
        if not answers:
            answers = _alternatives(gap[:LONGEST])
        elif not (len(gap) < 80 and (_JOINT.fullmatch(gap) or _OR_LAST.search(gap))):
            break
        answers.insert(0, text[mark.end() : end])
        limit = mark.start()
    return _Found(marks[-1].start(), answers) if marks else None


def _closing(text: str, start: int, limit: int) -> int | None:
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text[start : min(limit, start + LONGEST)]):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if not depth:
            return start + brace.start()
    return None


def _bare_end(text: str, start: int) -> int | None:
    found = re.match(r"[^\s$]+", text[start : start + LONGEST])
    return start + found.end() if found else None


def _stated(text: str, words: bool) -> _Found | None:
    """The last `#### 72` or "the answer is 72" that is followed by a value."""
    for mark in reversed(list(_PHRASE.finditer(text))[-20:]):
        rest = text[mark.end() : mark.end() + LONGEST]
        rest = rest[_end_of(_LEAD, rest) :]
        sentence = _SENTENCE_END.split(rest, maxsplit=1)[0]
        formula = _FORMULA.match(rest)
        if _BOX.search(formula[0] if formula else sentence):
            return None
        if words:
            return _Found(mark.start(), [_REASON.split(sentence)[0]])
        if _DENIAL.match(rest):
            return _Found(mark.start(), [])
        value = formula[0] if formula else _before_words(sentence)
        if formula or (value.strip() and (value == sentence or re.search(r"\d", value))):
            after = rest[len(value) :]
            unit = re.match(r"\**( (?!(?:or|to|and)\b)[a-zA-Z]{2,})(?: (\d+))?", after)
            first = _inside(formula) if formula else value
            first += unit[1] if unit and _NUMBER.fullmatch(first) else ""
            # Of "2 hours 30 minutes", the first number alone is not the answer.
            more = [unit[2]] if unit and unit[2] else [*_listed(after), *_alternatives(after)]
            return _Found(mark.start(), [first, *more])
    return None


def _before_words(sentence: str) -> str:
    """The formula that it begins with, less any remark in brackets."""
    masked = _TEXT.sub(lambda found: "#" * len(found[0]), sentence)
    ends = [_WORD.search(masked), re.search(r"(?<=[\d*]) \(| a [a-z]{2}", masked)]
    end = min((found.start() for found in ends if found), default=None)
    if (word := ends[0]) and word.start() == end and sentence[:end][-1:].isdigit():
        return sentence[: word.end()]  # A unit without a space, as in 5km.
    return sentence if end is None else sentence[:end].rstrip(" ,;:(*-\u2013\u2014")


def _alternatives(text: str) -> list[str]:
    """The values in an ", or maybe 6, or 7" at the beginning of `text`."""
    found = []
    while (start := _end_of(_OR_NEXT, text)) and (value := _value_at(text, start)):
        found.append(_inside(value))
        text = text[value.end() :]
    return found


def _listed(text: str) -> list[str]:
    """The values in a ", 6 and 7" at the beginning of `text`."""
    found = []
    while (joint := re.match(r",? and |, ", text)) and (value := _value_at(text, joint.end())):
        found.append(_inside(value))
        text = text[value.end() :]
    return found


def _last_value(text: str) -> list[str]:
    formulas = [found for found in _FORMULA.finditer(text) if _is_formula(_inside(found))]
    values = sorted([*_NUMBER.finditer(text), *formulas], key=lambda v: (v.end(), -v.start()))
    if not values:
        return []
    last = values[-1]
    sentence = _SENTENCE_END.split(text[: last.start()])[-1]
    if len(bold := _BOLD.findall(sentence)) == 1 and _NUMBER.match(bold[0]):
        return [bold[0], *_alternatives(text[text.rindex(bold[0]) + len(bold[0]) :])]
    earlier = [value for value in values if value.end() <= last.start()]
    between = text[earlier[-1].end() :] if earlier else ""
    hedged = earlier and _end_of(_OR_NEXT, between) == last.start() - earlier[-1].end()
    return [_inside(value) for value in ([earlier[-1], last] if hedged else [last])]


def _value_at(text: str, start: int) -> re.Match[str] | None:
    return _FORMULA.match(text, start) or _NUMBER.match(text, start)


def _inside(value: re.Match[str]) -> str:
    return next(filter(None, value.groups()), value[0])


def _is_formula(text: str) -> bool:
    return not _WORD.search(_TEXT.sub("", text))


def _end_of(pattern: re.Pattern[str], text: str) -> int:
    found = pattern.match(text)
    return found.end() if found else 0
