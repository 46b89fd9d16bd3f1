"""Checks a setting against its parameter's annotation, since neither gin nor Python does."""

import collections.abc
import numbers
import types
import typing
from typing import Any

from jaxrl4llm.base.errors import UsageError

_WORDS: dict[Any, str] = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "text in quotes",
    type(None): "None",
    collections.abc.Callable: "a function, written @name()",
    collections.abc.Mapping: "a dict",
    collections.abc.Sequence: "a list",
}
_ACCEPTED: dict[Any, Any] = {
    int: numbers.Integral,
    float: numbers.Real,
    collections.abc.Sequence: (list, tuple),
}


def annotations(target: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(target)
    except (NameError, TypeError):  # Names that exist only for a type checker.
        return {}


def as_list(value: Any) -> list[Any]:
    """Where a list is wanted, one item will do."""
    return list(value) if isinstance(value, list | tuple) else [value]


def check_type(setting: str, value: Any, annotation: Any) -> None:
    if not _matches(value, annotation):
        raise UsageError(f"{setting} is {value!r:.80}; it must be {_describe(annotation)}.")


def _matches(value: Any, annotation: Any) -> bool:
    kind, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind in (typing.Union, types.UnionType):
        return any(_matches(value, option) for option in arguments)
    if kind is typing.Literal:
        return value in arguments
    if kind is Any or not isinstance(kind, type):
        return True
    if getattr(kind, "_is_protocol", False):
        return not isinstance(value, numbers.Number)
    if kind in (int, float) and (isinstance(value, bool) or value != value):
        return False
    if not isinstance(value, _ACCEPTED.get(kind, kind)):
        return False
    if kind is collections.abc.Mapping and arguments:
        return all(
            _matches(k, arguments[0]) and _matches(v, arguments[1]) for k, v in value.items()
        )
    items = value if kind is collections.abc.Sequence and arguments else ()
    return all(_matches(item, arguments[0]) for item in items)


def _describe(annotation: Any) -> str:
    kind, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind in (typing.Union, types.UnionType):
        return " or ".join(map(_describe, arguments))
    if kind is typing.Literal:
        return "one of " + ", ".join(map(repr, arguments))
    if kind is collections.abc.Sequence and arguments:
        return f"a list in which each is {_describe(arguments[0])}"
    if kind is collections.abc.Mapping and arguments and arguments[1] is not Any:
        return f"a dict that gives each name {_describe(arguments[1])}"
    return _WORDS.get(kind, f"a {getattr(kind, '__name__', kind)}")
