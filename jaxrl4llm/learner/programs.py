"""Compiles a step for every row length at once, so that no later batch stalls."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh

from jaxrl4llm.base.batch import Batch
from jaxrl4llm.learner.packing import Layout, MicroBatch, micro_shapes
from jaxrl4llm.sharding.rules import ROWS, fitted


@dataclass(frozen=True)
class Ladder:
    """One step's programs, by row length."""

    mesh: Mesh
    programs: dict[int, Any]

    @property
    def result(self) -> Any:
        """The shapes that a call returns."""
        return next(iter(self.programs.values())).out_info

    def __call__(self, micro: MicroBatch, *trees: Any) -> Any:
        placed = jax.device_put(
            micro, jax.tree.map(lambda x: fitted(self.mesh, x.shape, ROWS), micro)
        )
        return self.programs[micro.packed.tokens.shape[1]](*trees, placed)


class Programs:
    """The compilations of a jitted `step(layout, *trees, micro)`."""

    def __init__(self, step: Any, mesh: Mesh) -> None:
        self._step, self._mesh = step, mesh
        self._ladders: dict[Any, Ladder] = {}

    def prepare(self, layout: Layout, batch: Batch, *trees: Any) -> Ladder:
        """For micro-batches that are packed from `batch`, even if this time there are none."""
        columns, structure = jax.tree.flatten(batch)
        key = (
            layout,
            structure,
            jax.tree.structure(trees),
            *((column.shape[1:], column.dtype) for column in columns),
        )
        if key not in self._ladders:
            with ThreadPoolExecutor() as compilers:  # Compiling launches nothing on a device.
                jobs = {
                    length: compilers.submit(self._lower(layout, batch, length, trees).compile)
                    for length in layout.lengths
                }
            self._ladders[key] = Ladder(self._mesh, {n: job.result() for n, job in jobs.items()})
        return self._ladders[key]

    def _lower(self, layout: Layout, batch: Batch, length: int, trees: Any) -> Any:
        micro = jax.tree.map(
            lambda leaf: leaf.update(sharding=fitted(self._mesh, leaf.shape, ROWS)),
            micro_shapes(batch, layout, length),
        )
        return self._step.lower(layout, *trees, micro)
