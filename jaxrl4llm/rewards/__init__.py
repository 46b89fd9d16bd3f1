"""Built-in rewards, and the machinery that calls anyone's."""

from jaxrl4llm.rewards.builtin import exact, last_number

__all__ = ["exact", "last_number"]
