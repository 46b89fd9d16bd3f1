"""Brings a data source into one form: rows with a `prompt`, and usually an `answer`."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxrl4llm.base.errors import UsageError, require, unknown
from jaxrl4llm.base.protocols import Rows
from jaxrl4llm.base.records import as_messages
from jaxrl4llm.data.jsonl import read_jsonl
from jaxrl4llm.data.word_problems import word_problems

Data = str | os.PathLike[str] | Rows

_GENERATORS = {"word_problems": word_problems}
_SPLITS = ("train", "test")
_PROMPT_COLUMNS = ("prompt", "question", "problem")
_CHAT_COLUMNS = ("messages", "chosen")


@dataclass(frozen=True)
class Examples:
    """Checked rows, and where each came from."""

    rows: list[dict[str, Any]]
    places: list[str]

    def first(self, count: int | None) -> "Examples":
        return Examples(self.rows[:count], self.places[:count])

    def fingerprint(self) -> str:
        """A hash of the rows as understood, so that moving or re-saving a file leaves it alone."""
        digest = hashlib.sha256()
        for row in self.rows:
            digest.update(json.dumps(row, sort_keys=True, default=_plain).encode())
        return digest.hexdigest()


def load_examples(data: Data, *, split: str = "train") -> Examples:
    """Reads a file, `task:NAME[:SPLIT]`, or anything with `__len__` and `__getitem__`."""
    placed = [(place, _understand(row, place)) for place, row in _read(data, split)]
    name = os.fspath(data) if isinstance(data, str | os.PathLike) else "the data"
    require(placed, f"{name} has no examples; give it at least one row with a prompt.")
    return Examples([row for _, row in placed], [place for place, _ in placed])


def held_out_twin(data: Data | None) -> str | None:
    """The held-out split that goes with a built-in task's training split."""
    if isinstance(data, str) and data.startswith("task:") and not data.endswith(":test"):
        return data.removesuffix(":train") + ":test"
    return None


def _read(data: Data, split: str) -> Iterable[tuple[str, Any]]:
    if isinstance(data, str) and data.startswith("task:"):
        name, _, given_split = data.removeprefix("task:").partition(":")
        if name not in _GENERATORS:
            raise unknown("task", name, _GENERATORS)
        if (split := given_split or split) not in _SPLITS:
            raise unknown("split", split, _SPLITS)
        return _numbered(_GENERATORS[name](held_out=split == "test"), data)
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        if not path.exists():
            nearby = [*map(str, path.parent.glob("*.jsonl")), *(f"task:{n}" for n in _GENERATORS)]
            raise unknown("data file", str(data), nearby)
        return read_jsonl(path)
    return _numbered(data, "the data")


def _numbered(rows: Rows, name: str) -> Iterable[tuple[str, Any]]:
    try:
        return [(f"{name}, row {index}", rows[index]) for index in range(len(rows))]
    except (TypeError, KeyError) as error:
        raise UsageError(
            f"cannot take rows by number from a {type(rows).__name__}; pass a list of dicts, "
            "or one split of a data set."
        ) from error


def _understand(raw: Any, place: str) -> dict[str, Any]:
    require(
        isinstance(raw, Mapping),
        f'{place} is a {type(raw).__name__}; make it an object, such as {{"prompt": "..."}}.',
    )
    offered = [*map(raw.get, _PROMPT_COLUMNS), *(_opening(raw.get(c)) for c in _CHAT_COLUMNS)]
    prompt = next((found for found in offered if found is not None), None)
    require(
        prompt is not None,
        f"{place} has no prompt among its columns {list(raw)}; name one of them "
        "'prompt', 'question', 'problem' or 'messages'.",
    )
    row = {**raw, "prompt": check_prompt(prompt, place)}
    answer = row.get("answer")
    if isinstance(answer, str):
        # GSM8K ends a worked solution with a line `#### 72`.
        _, mark, final = answer.strip().rpartition("\n")[2].rpartition("####")
        if mark and final.strip():
            row = {"solution": answer, **row, "answer": final.strip()}
    return row


def _opening(chat: Any) -> list[Any] | None:
    """A list of messages, without the reply that it may end in."""
    if not isinstance(chat := _plain(chat), list) or not chat:
        return None
    replied = isinstance(chat[-1], Mapping) and chat[-1].get("role") == "assistant"
    return (chat[:-1] if replied else chat) or None


def check_prompt(prompt: Any, place: str) -> Any:
    listed = as_messages(prompt) if isinstance(prompt, str) else prompt
    messages = check_messages(listed, f"{place} has a prompt that is", "neither text nor")
    text = "".join(message["content"] for message in messages)
    require(text.strip(), f"{place} has an empty prompt; fill it in or remove the row.")
    return prompt if isinstance(prompt, str) else messages


def check_messages(chat: Any, subject: str, negation: str = "not") -> list[dict[str, Any]]:
    messages = _plain(chat)
    require(
        isinstance(messages, list) and messages and all(map(_is_message, messages)),
        f"{subject} {negation} a list of messages such as "
        '[{"role": "user", "content": "..."}]; rewrite it.',
    )
    try:
        "".join(message["content"] for message in messages).encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"{subject} broken by half of a Unicode pair; remove that.") from error
    return [dict(message) for message in messages]


def _is_message(message: Any) -> bool:
    fields = ("role", "content")
    return isinstance(message, Mapping) and all(isinstance(message.get(f), str) for f in fields)


def _plain(value: Any) -> Any:
    """Arrays and tuples as lists. An object without a stable text stands for its type."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    return type(value).__name__ if " at 0x" in repr(value) else repr(value)
