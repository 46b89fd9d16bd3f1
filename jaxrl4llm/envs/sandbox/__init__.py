"""Sandboxes that keep their state between commands, as ROCK's do, on bubblewrap.

`wire`, `supervisor`, `sessions` and `kernel` run inside, so they import only the standard library
and each other.
"""

from jaxrl4llm.envs.sandbox.box import Result, Sandbox
from jaxrl4llm.envs.sandbox.pool import SandboxPool
from jaxrl4llm.rewards.sandbox import SandboxBroken

__all__ = ["Result", "Sandbox", "SandboxBroken", "SandboxPool"]
