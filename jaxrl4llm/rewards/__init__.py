"""The built-in rewards. Each is a function that your own reward can call."""

from jaxrl4llm.rewards.choices import choice
from jaxrl4llm.rewards.judging import judge
from jaxrl4llm.rewards.matching import exact, last_number
from jaxrl4llm.rewards.maths import math
from jaxrl4llm.rewards.programs import code
from jaxrl4llm.rewards.puzzles import countdown, reasoning_gym
from jaxrl4llm.rewards.rules import instructions
from jaxrl4llm.rewards.service import remote
from jaxrl4llm.rewards.style import format, length, repetition

__all__ = [
    "choice",
    "code",
    "countdown",
    "exact",
    "format",
    "instructions",
    "judge",
    "last_number",
    "length",
    "math",
    "reasoning_gym",
    "remote",
    "repetition",
]
