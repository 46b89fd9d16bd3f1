"""The compiled loop that draws the next few tokens of every slot."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl4llm.base.protocols import Params
from jaxrl4llm.models import head
from jaxrl4llm.models.attention import Attend
from jaxrl4llm.models.cache import KV, cached
from jaxrl4llm.models.decoder import Decoder
from jaxrl4llm.models.sibling_cache import Rows, cached_for_siblings
from jaxrl4llm.rollout.results import ResultTokens
from jaxrl4llm.rollout.sampling import Settings, draw_on, goes_on
from jaxrl4llm.rollout.sizing import EngineSizes
from jaxrl4llm.sharding.mesh import on_one_cpu


class Heads(NamedTuple):
    """Where replies stand: the last token drawn, its position, and how many there are."""

    settings: Settings
    tokens: Any
    positions: Any
    counts: Any
    active: Any


class DecodeState(NamedTuple):
    """Slots that were filled together are a family, whose first `shared` places are the same."""

    cache: list[KV]
    heads: Heads
    families: Any
    shared: Any


def decode(
    decoder: Decoder,
    sizes: EngineSizes,
    width: int,
    params: Params,
    state: DecodeState,
    until_free: jax.Array,
) -> tuple[DecodeState, ResultTokens]:
    """At most `width` slots may be live."""
    shape, before = (sizes.slots, sizes.tokens_per_dispatch), state.heads

    def unfinished(carry: tuple[Any, ...]) -> Any:
        step, active = carry[0], carry[1].heads.active
        return (step < shape[1]) & active.any() & ~(until_free & (active != before.active).any())

    def advance(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        step, state, tokens, logp = carry
        if on_one_cpu(decoder.mesh):
            state, drawn = _in_live_slots(decoder, params, state, width, sizes.fanout)
        else:
            state, drawn = _in_every_slot(decoder, params, state)
        tokens = tokens.at[:, step].set(state.heads.tokens)
        return step + 1, state, tokens, logp.at[:, step].set(drawn)

    start = (0, state, jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32))
    _, state, tokens, logp = jax.lax.while_loop(unfinished, advance, start)
    valid = jnp.arange(shape[1]) < (state.heads.counts - before.counts)[:, None]
    return state, ResultTokens.of(tokens, valid, state.heads.counts, logp)


def _in_every_slot(
    decoder: Decoder, params: Params, state: DecodeState
) -> tuple[DecodeState, jax.Array]:
    attend = cached(state.heads.positions[:, None], decoder.mesh, state.heads.active)
    cache, heads, logp = _next_token(decoder, params, state.cache, state.heads, attend)
    return state._replace(cache=cache, heads=heads), logp


def _in_live_slots(
    decoder: Decoder, params: Params, state: DecodeState, width: int, largest_family: int
) -> tuple[DecodeState, jax.Array]:
    slots = jnp.lexsort((state.families, ~state.heads.active))[:width]
    own = jax.tree.map(lambda column: column[slots], state.heads)
    rows = Rows(slots, own.positions, own.active, state.families[slots], state.shared[slots])
    attend = cached_for_siblings(rows, min(largest_family, width))
    cache, own, logp = _next_token(decoder, params, state.cache, own, attend)
    heads = jax.tree.map(lambda whole, part: whole.at[slots].set(part), state.heads, own)
    by_slot = jnp.zeros(len(heads.active)).at[slots].set(logp)
    return state._replace(cache=cache, heads=heads), by_slot


def _next_token(
    decoder: Decoder, params: Params, cache: list[KV], was: Heads, attend: Attend
) -> tuple[list[KV], Heads, jax.Array]:
    embeddings = decoder.embed(params, was.tokens[:, None])
    hidden, cache = decoder.apply(params, embeddings, was.positions[:, None], attend, cache)
    logits = head.logits(decoder, params, hidden[:, 0])
    tokens, logp = draw_on(decoder.mesh, logits, was.settings, was.counts)
    counts = was.counts + was.active
    active = was.active & goes_on(tokens, counts, was.settings)
    return cache, Heads(was.settings, tokens, was.positions + was.active, counts, active), logp
