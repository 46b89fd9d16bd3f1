"""Advantage estimators as pure functions of arrays. They need JAX and chex alone.

Group ids are any integers, in any order, and groups may differ in size. A group whose rewards are
all equal, such as a group of one, gets exactly 0. Rows outside `valid` get 0 and affect no other.
Likewise, whatever a masked token holds, NaN included, reaches no result.
"""

from jaxrl4llm.advantages.groups import dr_grpo, grpo, lite_ppo, normalize, rloo
from jaxrl4llm.advantages.tokens import gae, reinforce_pp, top_fraction, whiten
from jaxrl4llm.advantages.turns import chunk_returns, gigpo, rebn, turn_returns

__all__ = [
    "chunk_returns",
    "dr_grpo",
    "gae",
    "gigpo",
    "grpo",
    "lite_ppo",
    "normalize",
    "rebn",
    "reinforce_pp",
    "rloo",
    "top_fraction",
    "turn_returns",
    "whiten",
]
