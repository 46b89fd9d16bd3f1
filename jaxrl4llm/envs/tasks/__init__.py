"""Environments in which one task is solved with tools. docs/tools.md is the manual."""

from jaxrl4llm.envs.tasks.arithmetic import maths
from jaxrl4llm.envs.tasks.commands import terminal
from jaxrl4llm.envs.tasks.lookup import search_qa
from jaxrl4llm.envs.tasks.task import Question

__all__ = ["Question", "maths", "search_qa", "terminal"]
