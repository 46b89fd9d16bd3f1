"""Chooses the engine's fixed shapes from the work and the devices' memory."""

from dataclasses import dataclass

from jaxrl4llm.base.errors import require_at_least
from jaxrl4llm.base.sizes import ceil_div, round_up
from jaxrl4llm.models.decoder import Decoder, parameter_count
from jaxrl4llm.sharding.mesh import device_memory, on_cpu
from jaxrl4llm.sharding.rules import SLOTS, ways

# The shares of a device that the sampler's cache and weights may take; the learner needs the rest.
_CACHE_SHARE = 0.2
_WEIGHT_SHARE = 0.15


@dataclass(frozen=True)
class Rollout:
    """How sampling is carried out. Neither setting changes what is drawn, beyond rounding.

    Attributes:
        slots: Replies decoded at once. By default, as many as are asked for and fit.
        tokens_per_dispatch: Tokens decoded for each slot between two visits to the host.
    """

    slots: int | None = None
    tokens_per_dispatch: int = 16

    def __post_init__(self) -> None:
        require_at_least(1, self, "slots", "tokens_per_dispatch")


@dataclass(frozen=True)
class EngineSizes:
    slots: int
    prompt_length: int
    total_length: int
    prefill_chunk: int
    fanout: int
    tokens_per_dispatch: int
    fsdp: bool


def choose_sizes(
    decoder: Decoder, rollout: Rollout, *, replies: int, prompt_length: int, max_new_tokens: int
) -> EngineSizes:
    """Sizes for `replies` at a time, to prompts of at most `prompt_length` tokens."""
    mesh, cpu = decoder.mesh, on_cpu(decoder.mesh)
    total_length = round_up(prompt_length + max_new_tokens, 16 if cpu else 128)
    slots = rollout.slots or _even_waves(replies, _most_slots(decoder, total_length))
    weights = parameter_count(decoder.shapes()) * decoder.dtype.itemsize
    return EngineSizes(
        slots=round_up(slots, ways(mesh, SLOTS)),
        prompt_length=prompt_length,
        total_length=total_length,
        prefill_chunk=min(32 if cpu else 512, round_up(prompt_length, 16)),
        fanout=min(slots, 8),
        tokens_per_dispatch=rollout.tokens_per_dispatch,
        # Gathering weights for every token is slow, so they are split only when they must be.
        fsdp=weights / mesh.shape["tensor"] > _WEIGHT_SHARE * device_memory(mesh),
    )


def slot_bytes(decoder: Decoder, total_length: int) -> float:
    """What one slot's cache takes of a device that holds it."""
    c, mesh = decoder.config, decoder.mesh
    head_shards = mesh.shape["tensor"] if c.kv_heads % mesh.shape["tensor"] == 0 else 1
    whole = 2 * c.layers * c.kv_heads * c.head_dim * total_length * decoder.dtype.itemsize
    return float(whole / head_shards)


def _most_slots(decoder: Decoder, total_length: int) -> int:
    mesh = decoder.mesh
    fit = max(int(_CACHE_SHARE * device_memory(mesh) / slot_bytes(decoder, total_length)), 1)
    # Beyond these, matrix products are no more efficient and idle slots cost more.
    return min(fit, 64 if on_cpu(mesh) else 256) * ways(mesh, SLOTS)


def _even_waves(replies: int, most: int) -> int:
    return ceil_div(replies, ceil_div(replies, most))
