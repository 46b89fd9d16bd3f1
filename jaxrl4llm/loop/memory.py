"""Predicts what a run takes of one device, from shapes alone."""

import math
from typing import Any

import jax

from jaxrl4llm.base.collation import BatchShape, collate
from jaxrl4llm.learner.learner import Learner
from jaxrl4llm.learner.settings import saved_bytes
from jaxrl4llm.models.decoder import Decoder, parameter_count
from jaxrl4llm.rollout.sizing import Rollout, choose_sizes, slot_bytes
from jaxrl4llm.sharding.mesh import on_cpu, row_shards

# About what libraries and compiled programs were measured to hold.
_RUNTIME_BYTES = 2**30


def sampler_memory(decoder: Decoder, rollout: Rollout, **work: int) -> dict[str, float]:
    sizes, mesh = choose_sizes(decoder, rollout, **work), decoder.mesh
    ways = mesh.shape["tensor"] * (mesh.shape["fsdp"] if sizes.fsdp else 1)
    slots = sizes.slots / row_shards(mesh) + 1  # One more holds a prompt.
    return {
        "sampler's weights": parameter_count(decoder.shapes()) * decoder.dtype.itemsize / ways,
        "sampler's cache": slots * slot_bytes(decoder, sizes.total_length),
    }


def learner_memory(decoder: Decoder, learner: Learner, shape: BatchShape) -> dict[str, float]:
    state, layout = learner.state_shapes, learner.layout(collate([], shape))
    weights, mesh = _bytes(state.params), decoder.mesh
    return {
        "weights": weights + _bytes(state.frozen),
        "optimiser": _bytes(state.opt_state),
        "critics": _bytes(state.critics),
        "reference": weights * (learner.needs.reference and not state.frozen),
        # The sum so far, and one micro-batch's.
        "gradients": 2 * weights,
        "activations": saved_bytes(decoder, layout.length, layout.remat),
        # These are on the host, which is the device only on a CPU.
        "checkpoint being written": on_cpu(mesh) * _bytes(state[:3]),
        "Python and XLA": on_cpu(mesh) * _RUNTIME_BYTES / mesh.size,
    }


def _bytes(shapes: Any) -> float:
    leaves = jax.tree.leaves(shapes)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
