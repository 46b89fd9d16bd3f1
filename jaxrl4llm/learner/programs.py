"""Compiles a step in the first layout that fits, and for every row length at once."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh

from jaxrl4llm.base.batch import Batch
from jaxrl4llm.learner.packing import Layout, MicroBatch, micro_shapes
from jaxrl4llm.sharding.room import Room, bytes_per_device, program_bytes
from jaxrl4llm.sharding.rules import ROWS, fitted
from jaxrl4llm.sharding.transfer import from_host

# The layouts that could serve a batch, from the fastest to the smallest.
Layouts = Callable[[Batch], Sequence[Layout]]
_ADVICE = ", set --lora-rank, lower --max-new-tokens, or raise the mesh's sequence axis"


@dataclass(frozen=True)
class Ladder:
    """One step's programs, by row length."""

    mesh: Mesh
    layout: Layout
    programs: dict[int, Any]

    @property
    def result(self) -> Any:
        """The shapes that a call returns."""
        return next(iter(self.programs.values())).out_info

    def __call__(self, micro: MicroBatch, *trees: Any) -> Any:
        placed = jax.tree.map(lambda x: from_host(x, fitted(self.mesh, x.shape, ROWS)), micro)
        return self.programs[micro.packed.tokens.shape[1]](*trees, placed)


class Programs:
    """The compilations of a jitted `step(layout, *trees, micro)`, which `phase` names."""

    def __init__(self, phase: str, step: Any, mesh: Mesh, room: Room) -> None:
        self._phase, self._step, self._mesh, self._room = phase, step, mesh, room
        self._ladders: dict[Any, Ladder] = {}

    def prepare(self, layouts: Sequence[Layout], batch: Batch, *trees: Any, held: Any) -> Ladder:
        """For micro-batches that are packed from `batch`, even if this time there are none.

        `held` has those of the `trees` that the room already counts.
        """
        columns, structure = jax.tree.flatten(batch)
        key = (
            tuple(layouts),
            structure,
            jax.tree.structure(trees),
            *((column.shape[1:], column.dtype) for column in columns),
        )

        def need(layout: Layout) -> int:
            self._ladders[key] = ladder = self._compile(layout, batch, trees)
            return program_bytes(ladder.programs[layout.length], held)

        if key not in self._ladders:
            # A compilation takes minutes to fail, so those that cannot succeed are left out.
            beside = bytes_per_device(trees) - bytes_per_device(held)
            spare = self._room.spare(self._mesh) - beside
            hopeful = [layout for layout in layouts if layout.kept_bytes <= spare]
            self._room.fit(self._phase, self._mesh, hopeful or layouts[-1:], need, _ADVICE)
        return self._ladders[key]

    def _compile(self, layout: Layout, batch: Batch, trees: Any) -> Ladder:
        with ThreadPoolExecutor() as compilers:  # Compiling launches nothing on a device.
            jobs = {
                length: compilers.submit(self._lower(layout, batch, length, trees).compile)
                for length in layout.lengths
            }
        return Ladder(self._mesh, layout, {length: job.result() for length, job in jobs.items()})

    def _lower(self, layout: Layout, batch: Batch, length: int, trees: Any) -> Any:
        micro = jax.tree.map(
            lambda leaf: leaf.update(sharding=fitted(self._mesh, leaf.shape, ROWS)),
            micro_shapes(batch, layout, length),
        )
        return self._step.lower(layout, *trees, micro)
