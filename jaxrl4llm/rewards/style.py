"""Rewards for a reply's form. The penalties run from 0 down to -1, so a sum adds them."""

import re
from collections.abc import Sequence
from typing import Literal

from jaxrl4llm.base.errors import UsageError, require
from jaxrl4llm.rewards.extraction import after_thinking, answer_part, final_answers
from jaxrl4llm.rewards.traits import Traits


@Traits(passes_at=None)
def format(
    completion: str,
    *,
    think: bool = True,
    mark: Literal["box", "tags"] | None = None,
    pattern: str | None = None,
) -> float:
    """1 if the reply reasons in one think block and then answers.

    Args:
        completion: The reply. The prompt may have opened its block.
        think: Whether the block is required.
        mark: The answer must be in a `\\boxed{}`, or in one pair of answer tags.
        pattern: A regular expression that all of the answer must match.
    """
    try:
        expression = re.compile(".+" if pattern is None else pattern, re.DOTALL)
    except re.error as error:
        raise UsageError(f"format's pattern {pattern!r} is broken ({error}); repair it.") from error
    thought, closed, _ = completion.strip().removeprefix("<think>").partition("</think>")
    one_block = completion.count("</think>") == 1 and "<think>" not in completion.strip()[1:]
    answer = after_thinking(completion).strip()
    marked = {
        None: True,
        "box": r"\boxed{" in answer and final_answers(answer),
        "tags": answer.count("answer>") == 2
        and "<answer>" in answer
        and answer_part(answer).strip(),
    }[mark]
    reasoned = closed and one_block and thought.strip()
    return float(bool((reasoned or not think) and marked and expression.fullmatch(answer)))


@Traits(passes_at=None)
def length(
    completion: str,
    completion_ids: Sequence[int] | None = None,
    *,
    start: int = 0,
    limit: int = 256,
    unit: Literal["tokens", "words", "characters"] = "tokens",
) -> float:
    """0 up to a length of `start`, and then falling evenly to -1 at `limit`."""
    require(0 <= start < limit, f"length's start is {start}; set it from 0 to below {limit}.")
    counted = {"tokens": completion_ids, "words": completion.split(), "characters": completion}[
        unit
    ]
    if counted is None:
        raise UsageError("length has no tokens to count here; use length(unit='words').")
    return max(min(start - len(counted), 0) / (limit - start), -1.0)


@Traits(passes_at=None)
def repetition(completion: str, *, words: int = 3) -> float:
    """Minus the share of runs of so many words that came earlier (after arXiv:2502.03373)."""
    require(words > 0, f"repetition's words is {words}; set it to 1 or more.")
    # Chinese and Japanese have no spaces, so each character counts as a word.
    pieces = re.findall(r"[\u3040-\u9fff]|[^\s\u3040-\u9fff]+", completion.casefold())
    runs = [tuple(pieces[n : n + words]) for n in range(len(pieces) - words + 1)]
    return len(set(runs)) / len(runs) - 1 if runs else 0.0
