"""Environments with GEM's `reset` and `step`, and what they are built from.

Each name is imported on first use, since every episode's process imports this package.
"""

from typing import TYPE_CHECKING

from jaxrl4llm.base.lazy import lazy_names

if TYPE_CHECKING:
    from jaxrl4llm.envs.catalogue import make, register
    from jaxrl4llm.envs.games import Countdown, FrozenLake, GuessTheNumber, LookUp, Sokoban
    from jaxrl4llm.envs.gem import GemEnv
    from jaxrl4llm.envs.protocol import Env, Wrapper
    from jaxrl4llm.envs.remote import RemoteEnv
    from jaxrl4llm.envs.sandbox import Sandbox, SandboxBroken, SandboxPool
    from jaxrl4llm.envs.tasks import Question, maths, search_qa, terminal
    from jaxrl4llm.envs.tools import Mcp, Python, Search, Shell, ToolError, ToolsBroken, WithTools
    from jaxrl4llm.envs.vector import Vector
    from jaxrl4llm.envs.wrappers import EpisodeStatistics, History

__all__ = [
    "Countdown",
    "Env",
    "EpisodeStatistics",
    "FrozenLake",
    "GemEnv",
    "GuessTheNumber",
    "History",
    "LookUp",
    "Mcp",
    "Python",
    "Question",
    "RemoteEnv",
    "Sandbox",
    "SandboxBroken",
    "SandboxPool",
    "Search",
    "Shell",
    "Sokoban",
    "ToolError",
    "ToolsBroken",
    "Vector",
    "WithTools",
    "Wrapper",
    "make",
    "maths",
    "register",
    "search_qa",
    "terminal",
]

_HOMES = {
    "catalogue": "make register",
    "games": "Countdown FrozenLake GuessTheNumber LookUp Sokoban",
    "gem": "GemEnv",
    "protocol": "Env Wrapper",
    "remote": "RemoteEnv",
    "sandbox": "Sandbox SandboxBroken SandboxPool",
    "tasks": "Question maths search_qa terminal",
    "tools": "Mcp Python Search Shell ToolError ToolsBroken WithTools",
    "vector": "Vector",
    "wrappers": "EpisodeStatistics History",
}
__getattr__, __dir__ = lazy_names(__name__, _HOMES)
