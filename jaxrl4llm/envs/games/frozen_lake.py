"""FrozenLake, on maps that have a way across."""

import re

from jaxrl4llm.base.errors import require
from jaxrl4llm.base.types import check_type
from jaxrl4llm.envs.games import grid
from jaxrl4llm.envs.games.game import Game, Outcome
from jaxrl4llm.envs.games.grid import DIRECTIONS, Cell

_SIDEWAYS = {"up": ("left", "right"), "left": ("up", "down")}
_SIDEWAYS |= {"down": _SIDEWAYS["up"], "right": _SIDEWAYS["left"]}
_FINE = 10**9
# The expert looks so far ahead, and of two equally safe ways prefers the shorter.
_HORIZON, _DISCOUNT = 150, 1 - 1e-6


class FrozenLake(Game):
    """Crossing `size` by `size` squares, of which up to the share `holes` are holes.

    A move goes to one side with the chance `slip`. Gymnasium's slippery lake has 2/3.
    """

    _MOVE, _FORM = grid.DIRECTION, grid.FORM

    def __init__(
        self, *, size: int = 4, holes: float = 0.25, slip: float = 0.0, turns: int = 15
    ) -> None:
        super().__init__(turns)
        self._size = self._within("size", size, 2, 12)
        for name, share in {"holes": holes, "slip": slip}.items():
            check_type(f"FrozenLake.{name}", share, float)
            require(0 <= share < 1, f"FrozenLake.{name} is {share}; set it from 0 to below 1.")
        self._hole_count, self._slip = min(round(holes * size**2), size**2 - 2), slip

    def _begin(self) -> str:
        free = grid.cells(self._size)
        self._player = row, column = grid.take(self._dice, free)
        near = [cell for cell in free if abs(cell[0] - row) + abs(cell[1] - column) <= self._turns]
        self._goal = self._dice.pick(near)
        free.remove(self._goal)
        self._holes = [grid.take(self._dice, free) for _ in range(self._hole_count)]
        while not self._can_be_crossed():
            self._holes.pop()
        warning = " The ice is slippery, so you may slide to one side." if self._slip else ""
        return f"You are P. Walk to the goal G, and avoid the holes H.{warning}\n{self._board()}"

    def _can_be_crossed(self) -> bool:
        def onward(cell: Cell) -> list[tuple[str, Cell]]:
            return [] if cell in self._holes else [(d, self._moved(cell, d)) for d in DIRECTIONS]

        way = grid.shortest_way(self._player, onward, lambda cell: cell == self._goal)
        return way is not None and len(way) <= self._turns

    def _play(self, move: re.Match[str]) -> Outcome:
        before, direction = self._player, move[0].lower()
        slipped = self._dice.between(0, _FINE - 1) < self._slip * _FINE
        direction = self._dice.pick(_SIDEWAYS[direction]) if slipped else direction
        self._player = self._moved(before, direction)
        if self._player == self._goal:
            return Outcome("You reached the goal.", won=True)
        if self._player in self._holes:
            return Outcome("You fell into a hole.", won=False)
        verb = "slid" if slipped else "cannot move" if self._player == before else "moved"
        return Outcome(f"You {verb} {direction}.\n{self._board()}")

    def _moved(self, cell: Cell, direction: str) -> Cell:
        ahead = grid.beside(cell, direction)
        return ahead if min(ahead) >= 0 and max(ahead) < self._size else cell

    def _board(self) -> str:
        symbols = dict.fromkeys(self._holes, "H") | {self._goal: "G", self._player: "P"}
        return grid.drawn(range(self._size), lambda cell: symbols.get(cell, "."))

    def _state(self) -> str:
        return self._board()

    def _best(self) -> str:
        """The move with the best chance of arriving in time, by backward induction."""

        def chance(cell: Cell, direction: str) -> float:
            aside = sum(chances[self._moved(cell, side)] for side in _SIDEWAYS[direction]) / 2
            return (1 - self._slip) * chances[self._moved(cell, direction)] + self._slip * aside

        chances = {cell: float(cell == self._goal) for cell in grid.cells(self._size)}
        ice = chances.keys() - {self._goal, *self._holes}
        for _ in range(min(self._turns_left, _HORIZON) - 1):
            chances |= {cell: _DISCOUNT * max(chance(cell, d) for d in DIRECTIONS) for cell in ice}
        return max(DIRECTIONS, key=lambda direction: chance(self._player, direction))
