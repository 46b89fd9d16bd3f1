"""Guess the number."""

import re

from jaxrl4llm.envs.games.game import Game, Outcome

_LARGEST = 10**9


class GuessTheNumber(Game):
    """A number from `low` to `high`. Halving always finds one among `2**turns - 1`."""

    _MOVE = re.compile(r"(?:(?<![\w-])-)?(?<!\d)(?<!\d\.)\d{1,15}(?:,\d{3}){0,4}(?!\.?\d)")
    _FORM = "Reply with one whole number in \\boxed{}."

    def __init__(self, *, low: int = 1, high: int = 15, turns: int = 4) -> None:
        super().__init__(turns)
        self._low = self._within("low", low, -_LARGEST, _LARGEST - 1)
        self._high = self._within("high", high, low + 1, _LARGEST)

    def _begin(self) -> str:
        self._least, self._most = self._low, self._high
        self._secret = self._dice.between(self._low, self._high)
        return (
            f"Guess my number, from {self._low} to {self._high}. "
            "I will say if a guess is too low or too high."
        )

    def _play(self, move: re.Match[str]) -> Outcome:
        guess = int(move[0].replace(",", ""))
        if guess < self._secret:
            self._least = max(self._least, guess + 1)
            return Outcome(f"{guess} is too low.")
        if guess > self._secret:
            self._most = min(self._most, guess - 1)
            return Outcome(f"{guess} is too high.")
        self._least = self._most = guess
        return Outcome(f"{guess} is right.", won=True)

    def _state(self) -> tuple[int, int, int]:
        return self._least, self._most, self._secret

    def _best(self) -> str:
        return str((self._least + self._most) // 2)
