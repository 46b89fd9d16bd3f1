"""Games that need no download. Each pays 1 for a win, and has an expert."""

from jaxrl4llm.envs.games.countdown import Countdown
from jaxrl4llm.envs.games.frozen_lake import FrozenLake
from jaxrl4llm.envs.games.guess import GuessTheNumber
from jaxrl4llm.envs.games.look_up import LookUp
from jaxrl4llm.envs.games.sokoban import Sokoban

__all__ = ["Countdown", "FrozenLake", "GuessTheNumber", "LookUp", "Sokoban"]
