"""The `choice` reward, for multiple-choice questions."""

import re
from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any

from jaxrl4llm.rewards.extraction import LONGEST, answer_part, final_answers
from jaxrl4llm.rewards.quantities import without_markup
from jaxrl4llm.rewards.traits import Traits, answer_text

# Before most words, "A" is the article and "I" the pronoun.
_LETTER = (
    r"\(?((?![AI] (?!(?:or|and|because|since|as|is|which)\b)[a-z]|I')[A-Z](?![\w-])"
    r"|[a-z](?=\)|\.?$))\)?"
)
_STATED = re.compile(
    rf"(?i:\b(?:answer|(?:correct|right|best) (?:option|choice))(?: choice| option)?"
    rf"(?: is| would be|:):?\s{{0,3}}(?:option |choice )?){_LETTER}"
    rf"|(?<!\w){_LETTER} is (?:the )?(?:correct|right)\b",
    re.MULTILINE,
)
_OPENING = re.compile(rf"(?i:option |choice )?{_LETTER}(?=[.:,]|(?<=\))|\s*$| or | [A-Z]\b| - )")
_ANOTHER = re.compile(
    rf"^[.,]? ?(?:(?i:and|or|maybe) |[/&] ?)*{_LETTER}(?![ ][a-z]{{3}}| is)|^[^.\n]*\bor {_LETTER}"
)
_LISTED = re.compile(r"^\W{0,3}([A-Z])[).:] ", re.MULTILINE)


def _chosen(completion: str) -> str | None:
    """The letters that the final answer names, or else its text."""
    text = re.sub(r"[*_\"`]", "", answer_part(completion)[-4 * LONGEST :]).strip()
    answers = [without_markup(one[:LONGEST]) for one in final_answers(completion, words=True)]
    stated = list(_STATED.finditer(text))[-1:]
    if stated and stated[0].end() > text.rfind(r"\boxed"):
        return _letters(stated[0])
    opened = [_OPENING.match(answer) for answer in answers]
    is_marked = bool(final_answers(completion, words=True, strict=True))
    if all(opened) and (is_marked or len(set(_LISTED.findall(text))) < 2):
        return "".join(sorted({c for found in opened if found for c in _letters(found)})) or None
    return ", ".join(answers).casefold() or None


def _letters(found: re.Match[str]) -> str:
    """With any that are offered beside it."""
    other = _ANOTHER.match(found.string[found.end() : found.end() + 200])
    letters = [*found.groups(), *(other.groups() if other else ())]
    return "".join(sorted({letter.upper() for letter in letters if letter}))


@Traits(reads=_chosen)
def choice(completion: str, answer: object, choices: Any = None) -> float:
    """1 if the final answer is the right letter and no other, or the right choice's text.

    `answer` is a letter. Where the row has `choices`, it may be one of them, one of their labels
    as in ARC, or an index from 0.
    """
    table = choices if isinstance(choices, Mapping) else {"text": choices}
    texts, labels = (
        [str(one).strip().casefold() for one in column[:26]] if isinstance(column, list) else []
        for column in (table.get("text"), table.get("label"))
    )
    given = answer_text(answer).casefold()
    if given in labels:
        index = labels.index(given)
    elif re.fullmatch(r"\(?[a-z][).]?", given):
        index = ascii_uppercase.index(given.strip("().").upper())
    elif isinstance(answer, str) and given in texts:
        index = texts.index(given)
    elif given.isdecimal() and int(given) < len(texts):
        index = int(given)
    else:
        raise ValueError(f"the answer {answer!r:.80} is not a letter or one of the row's choices")
    return float(_chosen(completion) in (ascii_uppercase[index], *texts[index : index + 1]))
