"""The host side of an update: credit, minibatches and packing around the compiled steps."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl4llm.algorithms import Algorithm
from jaxrl4llm.base.batch import Batch
from jaxrl4llm.base.errors import require
from jaxrl4llm.base.protocols import Params, Poll, no_poll
from jaxrl4llm.learner import steps
from jaxrl4llm.learner.needs import find_needs
from jaxrl4llm.learner.packing import Layout, MicroBatch, pack
from jaxrl4llm.learner.scoring import score
from jaxrl4llm.learner.settings import Updates, choose_layout
from jaxrl4llm.learner.steps import TrainState
from jaxrl4llm.models.model import Model
from jaxrl4llm.sharding.rules import ROWS, fitted, param_shardings, replicated


class Learner:
    """Updates a policy. It holds compiled programs and no weights.

    Attributes:
        needs: What the algorithm reads; `needs.reference` says whether `update` wants one.
        state_shapes: The `TrainState` as shapes with shardings.
    """

    def __init__(self, model: Model, algorithm: Algorithm, updates: Updates) -> None:
        self._decoder, self._updates = model.decoder, updates
        self.needs = find_needs(algorithm)
        shapes = jax.eval_shape(self._initial_state, model.decoder.shapes())
        placed, whole = param_shardings(shapes, model.decoder.mesh), replicated(model.decoder.mesh)
        self.state_shapes: TrainState = jax.tree.map(
            lambda leaf, at: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=at),
            shapes,
            placed,
        )
        self._init = jax.jit(self._initial_state, out_shardings=placed)
        self._credit = jax.jit(algorithm.assign_credit)
        self._weights = jax.jit(algorithm.weights)
        self._score = jax.jit(partial(score, model.decoder), static_argnums=0, out_shardings=whole)
        self._zeros = jax.jit(partial(jax.tree.map, jnp.zeros_like), out_shardings=placed.params)
        self._accumulate = jax.jit(
            partial(steps.accumulate, model.decoder, algorithm),
            static_argnums=0,
            donate_argnums=2,
            out_shardings=(placed.params, whole),
        )
        self._compiled: dict[Any, dict[int, Any]] = {}
        self._apply = jax.jit(
            partial(steps.apply, updates), donate_argnums=0, out_shardings=(placed, whole)
        )

    def init(self, params: Params) -> TrainState:
        """A state with its own copy of `params`, which stay usable, as a reference for example."""
        return TrainState(*self._init(params))

    def logp(self, params: Params, batch: Batch) -> np.ndarray:
        """`[B, T]` log-probabilities of the batch's tokens, and 0 outside its mask."""
        layout, logp = self._layout(batch), np.zeros(batch.mask.shape, np.float32)
        layout = layout._replace(lengths=(layout.length,))
        for micro in pack(batch, batch.valid, layout):
            # Derived columns play no part, and each new set of them would compile again.
            inputs = micro._replace(batch=Batch(**vars(micro.batch) | {"derived": {}}))
            scored = np.asarray(self._score(layout, params, self._put(inputs)).logp)
            logp[micro.sources[micro.sources >= 0]] = scored[micro.sources >= 0]
        return logp

    def update(
        self,
        state: TrainState,
        batch: Batch,
        *,
        reference: Params | None = None,
        seed: int | tuple[int, ...] = 0,
        poll: Poll = no_poll,
    ) -> tuple[TrainState, dict[str, float | None]]:
        """Makes one step's updates, and consumes `state`.

        Args:
            state: Use the returned one afterwards.
            batch: From `collate`.
            reference: The frozen weights behind `ref_logp`.
            seed: Orders the minibatches.
            poll: Called until the first update is applied; if it raises, `state` is untouched.

        Returns:
            The new state, and means over the updates and over the tokens that were computed.
        """
        batch, layout = self._prepare(state.params, reference, batch), self._layout(batch)
        sums: dict[str, float] = defaultdict(float)
        norms: list[float] = []
        tokens = 0
        for minibatch in self._minibatches(batch, seed):
            weighted = minibatch.with_columns(weights=np.asarray(self._weights(minibatch)))
            micros = pack(weighted, self._rows_that_matter(weighted), layout)
            grads = self._gradient(state.params, micros, layout, sums, no_poll if norms else poll)
            state, norm = self._apply(state, grads)
            del grads
            norms.append(float(norm))
            tokens += sum(int(micro.batch.mask.sum()) for micro in micros)
        return state, _summarize(sums, norms, tokens)

    def _initial_state(self, params: Params) -> TrainState:
        return TrainState(jax.tree.map(jnp.copy, params), self._updates.optimizer.init(params))

    def _layout(self, batch: Batch) -> Layout:
        return choose_layout(self._decoder, self._updates, batch, len(np.unique(batch.group_ids)))

    def _put(self, micro: MicroBatch) -> Any:
        mesh = self._decoder.mesh
        return jax.device_put(micro, jax.tree.map(lambda x: fitted(mesh, x.shape, ROWS), micro))

    def _prepare(self, params: Params, reference: Params | None, batch: Batch) -> Batch:
        if self.needs.reference:
            require(reference, "the algorithm reads ref_logp; pass update(..., reference=params).")
            batch = batch.with_columns(ref_logp=self.logp(reference or {}, batch))
        if self.needs.early_old_logp or self._updates.epochs * self._updates.minibatches > 1:
            batch = batch.with_columns(old_logp=self.logp(params, batch))
        credited: Batch = jax.device_get(self._credit(batch))
        return credited

    def _minibatches(self, batch: Batch, seed: int | tuple[int, ...]) -> Iterator[Batch]:
        random, groups = np.random.default_rng(seed), np.unique(batch.group_ids[batch.valid])
        for _ in range(self._updates.epochs):
            for chosen in np.array_split(random.permutation(groups), self._updates.minibatches):
                if len(chosen):
                    yield batch.keep(np.isin(batch.group_ids, chosen))

    def _rows_that_matter(self, batch: Batch) -> np.ndarray:
        if not self.needs.skips_ties:
            return np.asarray(batch.valid)
        moving = batch.valid & (batch["advantages"] != 0).reshape(len(batch.mask), -1).any(axis=1)
        # When every group ties one is still computed, so that entropy and logp_gap are measured.
        first_group = batch.group_ids == batch.group_ids[batch.valid].min()
        return np.asarray(moving if moving.any() else first_group)

    def _accumulators(self, layout: Layout, example: MicroBatch) -> dict[int, Any]:
        """A program for each row length, all compiled at once so that no later step stalls."""
        columns, structure = jax.tree.flatten(example.batch)
        key = (layout, structure, *(column.shape for column in columns))
        if key not in self._compiled:
            with ThreadPoolExecutor() as compilers:  # Compiling launches nothing on a device.
                jobs = {
                    n: compilers.submit(self._lower(layout, example, n).compile)
                    for n in layout.lengths
                }
            self._compiled[key] = {length: job.result() for length, job in jobs.items()}
        return self._compiled[key]

    def _lower(self, layout: Layout, example: MicroBatch, length: int) -> Any:
        rows = jax.tree.map(partial(np.resize, new_shape=(layout.rows, length)), example.packed)
        weights, micro = self.state_shapes.params, self._put(example._replace(packed=rows))
        return self._accumulate.lower(layout, weights, weights, micro)

    def _gradient(
        self,
        params: Params,
        micros: list[MicroBatch],
        layout: Layout,
        sums: dict[str, float],
        poll: Poll,
    ) -> Any:
        grads = self._zeros(params)
        programs = self._accumulators(layout, micros[0])
        for done, micro in enumerate(micros):
            poll(done / len(micros))
            grads, added = programs[micro.packed.tokens.shape[1]](params, grads, self._put(micro))
            for name, value in jax.device_get(added).items():
                sums[name] += float(value)
        return grads


def _summarize(sums: dict[str, float], norms: list[float], tokens: int) -> dict[str, float | None]:
    """Values that were not measured, because no row was valid, are `None`."""
    metrics: dict[str, float | None] = dict.fromkeys(["loss", "grad_norm", "entropy", "logp_gap"])
    if norms:
        metrics |= {name: total / tokens for name, total in sums.items()}
        metrics |= {"loss": sums["loss"] / len(norms), "grad_norm": float(np.mean(norms))}
    skipped = int(np.sum(~np.isfinite(norms)))
    counts = {"updates": len(norms) - skipped, "skipped_updates": skipped, "trained_tokens": tokens}
    return metrics | counts
