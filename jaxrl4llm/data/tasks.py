"""Tokenised examples, and the order in which a run draws them."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import numpy as np

from jaxrl4llm.base.errors import UsageError
from jaxrl4llm.base.records import Prompt, Task
from jaxrl4llm.data.examples import Examples

Item = TypeVar("Item")


def tokenize(examples: Examples, encode: Callable[[Prompt], tuple[int, ...]]) -> list[Task]:
    """Encodes every prompt, so that one that does not fit is found before any work is done."""
    tasks = []
    for index, (row, place) in enumerate(zip(examples.rows, examples.places, strict=True)):
        try:
            tasks.append(Task(row, encode(row["prompt"]), index))
        except UsageError as error:
            raise UsageError(f"{place}: {error}") from error
    return tasks


class Epochs(Generic[Item]):
    """Each task once an epoch. The order follows from the seed, so one integer resumes it."""

    def __init__(self, tasks: Sequence[Item], *, seed: int, shuffle: bool = True) -> None:
        self._tasks, self._seed, self._shuffle = tasks, seed, shuffle
        self._epoch, self._order = -1, np.arange(len(tasks))

    def __call__(self, draw: int) -> Item:
        epoch, place = divmod(draw, len(self._tasks))
        if self._shuffle and epoch != self._epoch:
            # NumPy keeps RandomState's stream the same across releases, unlike Generator's.
            random = np.random.RandomState([self._seed, epoch])
            self._epoch, self._order = epoch, random.permutation(len(self._tasks))
        return self._tasks[self._order[place]]
