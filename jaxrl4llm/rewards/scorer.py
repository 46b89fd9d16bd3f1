"""Calls a reward function with the arguments that it names, and never turns a failure into 0."""

import asyncio
import copy
import inspect
import math
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import cache
from typing import Any

from jaxrl4llm.base.errors import UsageError, unknown
from jaxrl4llm.base.records import Score

_FLOAT32_MAX = 3.4e38


class FunctionScorer:
    """Scores with `reward(completion, answer, **row)`, or with a function in TRL's style.

    Plain functions run on the caller's thread, since some checkers need the main thread's signals.
    Async ones run together on a background loop while sampling goes on.
    """

    def __init__(self, function: Callable[..., Any], *, timeout: float | None = None) -> None:
        self._function, self._timeout = function, timeout
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self._names = [p.name for p in named]
        self._required = [p.name for p in named if p.default is p.empty]
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._takes_lists = "completions" in self._names

    def check(self, rows: Sequence[Mapping[str, Any]], places: Sequence[str]) -> None:
        """Refuses a row that lacks a column which the function requires."""
        given = ["prompts", "completions"] if self._takes_lists else ["completion"]
        for row, place in zip(rows, places, strict=True):
            offered = {*row, *given, "completion_ids"}
            for name in set(self._required) - offered:
                advice = f"The reward needs it, but {place} does not have it; add or rename it."
                raise unknown("column", name, map(str, offered), advice)
        if getattr(self._function, "checked_at_start", False):
            results = (self._call({"completion": "", "answer": row["answer"]}) for row in rows)
            if isinstance(first := next(results), Exception) and all(
                isinstance(r, Exception) for r in results
            ):
                raise UsageError(
                    f"the reward {self._function.__name__} can score no row. At {places[0]}, "
                    f"{first}. Repair the answers, or pass another --reward."
                )

    def submit(
        self, row: Mapping[str, Any], texts: Sequence[str], tokens: Sequence[Sequence[int]]
    ) -> Future[list[Score]]:
        if self._takes_lists:
            results = [self._call(self._list_arguments(row, texts, tokens))]
        else:
            results = [
                self._call(_arguments(row, *reply)) for reply in zip(texts, tokens, strict=True)
            ]
        if any(map(inspect.isawaitable, results)):
            scoring = self._await_scores(results, len(texts))
            return asyncio.run_coroutine_threadsafe(scoring, _background_loop())
        done: Future[list[Score]] = Future()
        done.set_result(self._scores(results, len(texts)))
        return done

    def _call(self, offered: dict[str, Any]) -> Any:
        """The result, or the exception that was raised in its place."""
        wanted = {k: v for k, v in offered.items() if self._takes_all or k in self._names}
        try:
            return self._function(**wanted)
        except (Exception, SystemExit) as error:
            return error

    async def _await_scores(self, results: list[Any], count: int) -> list[Score]:
        async def settle(result: Awaitable[Any] | Any) -> Any:
            try:
                if inspect.isawaitable(result):
                    return await asyncio.wait_for(result, self._timeout)
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                return error
            return result

        return self._scores(await asyncio.gather(*map(settle, results)), count)

    def _scores(self, results: list[Any], count: int) -> list[Score]:
        if not self._takes_lists:
            return [_to_score(result) for result in results]
        (values,) = results
        if isinstance(values, BaseException):
            return [_to_score(values)] * count
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != count:
            return [Score(None, f"returned {values!r:.80}, not a list of {count} numbers")] * count
        return [_to_score(value) for value in values]

    @staticmethod
    def _list_arguments(
        row: Mapping[str, Any], texts: Sequence[str], tokens: Sequence[Sequence[int]]
    ) -> dict[str, Any]:
        """As TRL does, replies to a list of messages are themselves lists of messages."""
        chat = not isinstance(row["prompt"], str)
        columns = {name: [value] * len(texts) for name, value in _copied(row).items()}
        return columns | {
            "prompts": columns["prompt"],
            "completions": [[{"role": "assistant", "content": t}] if chat else t for t in texts],
            "completion_ids": [list(ids) for ids in tokens],
        }


def _arguments(row: Mapping[str, Any], text: str, tokens: Sequence[int]) -> dict[str, Any]:
    return {**_copied(row), "completion": text, "completion_ids": list(tokens)}


def _copied(row: Mapping[str, Any]) -> dict[str, Any]:
    """A reward that changes a list which it is given must not change the data."""
    return {k: copy.deepcopy(v) if isinstance(v, list | dict | set) else v for k, v in row.items()}


def _to_score(result: Any) -> Score:
    if isinstance(result, BaseException):
        return Score(None, f"{type(result).__name__}: {result}")
    try:
        value = math.nan if isinstance(result, str | bytes) else float(result)
    except (TypeError, ValueError, OverflowError):
        value = math.nan
    return Score(value) if abs(value) < _FLOAT32_MAX else Score(None, f"returned {result!r:.80}")


@cache
def _background_loop() -> asyncio.AbstractEventLoop:
    """One for the process, since clients that users keep are bound to the loop that they met."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="jaxrl4llm-rewards", daemon=True).start()
    return loop
