"""Instructions that a program can check, under their names in IFEval (arXiv:2311.07911)."""

import inspect
import json
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxrl4llm.base.errors import unknown
from jaxrl4llm.rewards.extraction import after_thinking
from jaxrl4llm.rewards.traits import Traits

_RELATIONS = {
    "at least": operator.ge,
    "at most": operator.le,
    "exactly": operator.eq,
    "less than": operator.lt,
    "more than": operator.gt,
}


def _is(count: int, relation: str, bound: float) -> bool:
    if relation not in _RELATIONS:
        raise ValueError(unknown("relation", relation, _RELATIONS))
    return bool(_RELATIONS[relation](count, bound))


def _count(pattern: str, text: str) -> int:
    return len(re.findall(pattern, text, re.MULTILINE))


def _has_word(word: str, text: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text, re.IGNORECASE))


def _pieces(text: str, divider: str) -> list[str]:
    """None at all, if one in the middle is empty."""
    pieces = [piece.strip() for piece in re.split(divider, text)]
    return [piece for piece in pieces if piece] if all(pieces[1:-1]) else []


def _is_json(text: str) -> bool:
    try:
        json.loads(re.sub(r"(?i)^```(?:json)?|```$", "", text))
    except (ValueError, RecursionError):
        return False
    return True


def _paragraph_opens(text: str, num_paragraphs: int, nth_paragraph: int, first_word: str) -> bool:
    paragraphs = [piece for piece in text.split("\n\n") if piece.strip()]
    chosen = "".join(paragraphs[int(nth_paragraph) - 1 : int(nth_paragraph)])
    opening = re.findall(r"[\w-]+", chosen.casefold())[:1]
    return len(paragraphs) == num_paragraphs and opening == [first_word.casefold()]


def _two_responses(text: str) -> bool:
    pieces = _pieces(text, r"\*{6}")
    return len(pieces) == len(set(pieces)) == 2


_RULES: dict[str, Callable[..., object]] = {
    "change_case:capital_word_frequency": lambda text, capital_relation, capital_frequency: _is(
        sum(map(str.isupper, re.findall(r"\w[\w'-]*", text))), capital_relation, capital_frequency
    ),
    "change_case:english_capital": lambda text: text.isupper(),
    "change_case:english_lowercase": lambda text: text.islower(),
    "combination:repeat_prompt": lambda text, prompt_to_repeat: text.casefold().startswith(
        prompt_to_repeat.strip().casefold()
    ),
    "combination:two_responses": _two_responses,
    "detectable_content:number_placeholders": lambda text, num_placeholders: (
        _count(r"\[[^][\n]*\]", text) >= num_placeholders
    ),
    "detectable_content:postscript": lambda text, postscript_marker: (
        postscript_marker.casefold().replace(". ", ".") in text.casefold().replace(". ", ".")
    ),
    "detectable_format:constrained_response": lambda text: (
        len(set(re.findall(r"My answer is (yes|no|maybe)\.", text))) == 1
    ),
    "detectable_format:json_format": _is_json,
    "detectable_format:multiple_sections": lambda text, section_spliter, num_sections: (
        _count(rf"{re.escape(section_spliter)}\s?\d", text) >= num_sections
    ),
    "detectable_format:number_bullet_lists": lambda text, num_bullets: (
        _count(r"^[ \t]*[*-][ \t]+\S", text) == num_bullets
    ),
    "detectable_format:number_highlighted_sections": lambda text, num_highlights: (
        _count(r"\*[^*\s][^*\n]*\*", text) >= num_highlights
    ),
    "detectable_format:title": lambda text: _count(r"<<[ ]?[^<>\s][^<>\n]*>>", text),
    "keywords:existence": lambda text, keywords: all(
        word.casefold() in text.casefold() for word in keywords
    ),
    "keywords:forbidden_words": lambda text, forbidden_words: (
        not any(_has_word(word, text) for word in forbidden_words)
    ),
    "keywords:frequency": lambda text, keyword, relation, frequency: _is(
        text.casefold().count(keyword.casefold()), relation, frequency
    ),
    "keywords:letter_frequency": lambda text, letter, let_relation, let_frequency: _is(
        text.casefold().count(letter.casefold()), let_relation, let_frequency
    ),
    "length_constraints:nth_paragraph_first_word": _paragraph_opens,
    "length_constraints:number_paragraphs": lambda text, num_paragraphs: (
        len(_pieces(text, r"\*{3}")) == num_paragraphs
    ),
    "length_constraints:number_sentences": lambda text, relation, num_sentences: _is(
        sum(bool(re.search(r"\w", piece)) for piece in re.split(r"[.!?][\"')]?\s", text)),
        relation,
        num_sentences,
    ),
    "length_constraints:number_words": lambda text, relation, num_words: _is(
        _count(r"\w+", text), relation, num_words
    ),
    "punctuation:no_comma": lambda text: "," not in text,
    "startend:end_checker": lambda text, end_phrase: (
        text.strip('"').casefold().endswith(end_phrase.strip().casefold())
    ),
    "startend:quotation": lambda text: len(text) > 1 and text[0] == text[-1] == '"',
}


@Traits()
def instructions(
    completion: str, instruction_id_list: Any, kwargs: Any = None, *, partial: bool = False
) -> float:
    """1 if the reply follows every rule of its row, or with `partial` the share that it follows.

    `kwargs` has a dict of arguments for each rule. An empty reply follows none.
    """
    text = after_thinking(completion).strip()
    followed = [
        bool(rule(text, **own) and text) for rule, own in _rules(instruction_id_list, kwargs)
    ]
    return sum(followed) / len(followed) if partial else float(all(followed))


def _rules(names: Any, arguments: Any) -> Iterator[tuple[Callable[..., object], dict[str, Any]]]:
    names, arguments = (json.loads(v) if isinstance(v, str) else v for v in (names, arguments))
    if not names or not isinstance(names, Sequence) or len(arguments or names) != len(names):
        raise ValueError("instruction_id_list must list rules, and kwargs hold a dict for each")
    for name, given in zip(names, arguments or [{}] * len(names), strict=True):
        if name not in _RULES:
            raise ValueError(unknown("rule", name, _RULES))
        given = given if isinstance(given, Mapping) else {}
        needed = list(inspect.signature(_RULES[name]).parameters)[1:]
        if missing := [key for key in needed if given.get(key) is None]:
            raise ValueError(f"the rule {name} needs {' and '.join(missing)} in kwargs")
        yield _RULES[name], {key: given[key] for key in needed}
