"""The device side of sampling, behind JetStream's Engine API. Parameters are always an argument."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.stages import Lowered

from jaxrl4llm.base.protocols import Params
from jaxrl4llm.base.records import Parts, RequestId
from jaxrl4llm.models.attention.core import CacheLayer
from jaxrl4llm.models.decoder import Decoder
from jaxrl4llm.models.heads import lm_head
from jaxrl4llm.models.moe import no_routes
from jaxrl4llm.models.paged.backend import choose_kernel
from jaxrl4llm.models.paged.cache import (
    STATES,
    PagePool,
    Pool,
    StatePool,
    TablesByWindow,
    copy_pages,
)
from jaxrl4llm.models.paged.kernel import NULL_PAGE, PagedKernel
from jaxrl4llm.models.paged.plain import PlainKernel
from jaxrl4llm.models.vision.config import AXES
from jaxrl4llm.rollout.engine import prefill
from jaxrl4llm.rollout.engine.admission import AdmissionControl
from jaxrl4llm.rollout.engine.constrained import SlotMatchers, results_by_slot
from jaxrl4llm.rollout.engine.decode import (
    DecodeBatch,
    ResultTokens,
    SlotState,
    decode,
    decode_batch,
    read_step,
    sample_step,
)
from jaxrl4llm.rollout.engine.page_tables import CachedPrefix, PageTables, SequenceGroup
from jaxrl4llm.rollout.engine.sizes import EngineSizes, ProgramSizes
from jaxrl4llm.rollout.engine.token_sampling import SamplingSettings
from jaxrl4llm.rollout.engine.weight_sync import copy_for_sampling, sampler_weights
from jaxrl4llm.sharding.compiler import compile_together, sampler_options
from jaxrl4llm.sharding.memory import program_bytes
from jaxrl4llm.sharding.mesh import local_device, on_cpu
from jaxrl4llm.sharding.rules import SLOTS, fitted, replicated
from jaxrl4llm.sharding.waiting import paced

# How many sets of compiled programs the process keeps for later engines.
_CACHED_PROGRAM_SETS = 32


class Prefix(NamedTuple):
    """A prompt and the settings of its replies. It is computed once it has been inserted."""

    params: Params
    group: SequenceGroup
    settings: SamplingSettings
    embeddings: np.ndarray | None
    cached: CachedPrefix | None


class _Insertion(NamedTuple):
    """A prompt that has its slots and pages, and waits to be prefilled from token `start` on."""

    prefix: Prefix
    slots: list[int]
    start: int
    routes: np.ndarray | None


@dataclass
class DecodeState:
    """The KV cache and the state of the replies in it. The engine changes it in place.

    Attributes:
        cache: Each layer's pool of pages, on the device.
        slot_state: Where each slot's reply stands, on the device.
        pages: The host's page tables. The caller reports each dispatch to them, with `advance`.
        admission: Decides which requests start and which are preempted.
        counters: The tokens that were `prefilled`, and the `prefill_chunks` that held them.
        inserted: Prompts that the next `generate` computes.
        last_embeddings: By slot, the embedding that a new prompt ends with in place of a token.
        shifts: By slot, how far its prompt's images have shifted its rotary positions, if at all.
        row_slots: The slot of each row of the last dispatch, or -1 for padding.
        hidden: Those rows' last hidden states.
        prompt_routes: By slot, the routes of all but the last token of a prompt that was inserted.
            They are filled in when the caller delivers `pending_routes`.
        pending_routes: Those of the chunks that were launched, for the caller to take.
    """

    cache: list[Pool]
    slot_state: SlotState
    pages: PageTables
    admission: AdmissionControl
    counters: Counter[str] = field(default_factory=Counter)
    inserted: list[_Insertion] = field(default_factory=list)
    last_embeddings: dict[int, np.ndarray] = field(default_factory=dict)
    shifts: dict[int, float] = field(default_factory=dict)
    row_slots: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    hidden: jax.Array | None = None
    prompt_routes: dict[int, Parts] = field(default_factory=dict)
    pending_routes: list[prefill.PendingRoutes] = field(default_factory=list)


class Programs(NamedTuple):
    """An engine's jitted functions. They hold no weights and no pages."""

    new_state: Any
    embed: Any
    prefill: Any
    start: Any
    decode: Any
    logits: Any
    read_step: Any = None
    sample_step: Any = None


class Engine:
    """The inference engine: a fixed set of compiled programs over a paged KV cache.

    No prompt or sampling setting compiles anything. As in JetStream 0.2.2, `prefill` gives no
    token. It computes nothing either: `generate` first computes all the prompts that were inserted
    since the last call, together, and then decodes their last tokens beside the running replies.
    JetStream's `sampler` argument carries our `SamplingSettings`, a row for each reply.

    Attributes:
        kernels: The paged attention kernel that each kind of layer uses.
    """

    samples_per_slot = 1

    def __init__(self, decoder: Decoder, sizes: EngineSizes) -> None:
        self.decoder, self.sizes = decoder, sizes
        self.kernels = {
            layer: choose_kernel(decoder, layer)
            for layer in dict.fromkeys(decoder.attention_layers)
        }
        # Only the plain kernel reads the pages that siblings share once for all of them.
        self._groups_siblings = any(
            isinstance(choice.kernel, PlainKernel) and not layer.window
            for layer, choice in self.kernels.items()
        )
        kernels = tuple((layer, choice.kernel) for layer, choice in self.kernels.items())
        self._spec = _ProgramSpec(decoder, kernels, sizes.for_programs)

    @functools.cached_property
    def programs(self) -> Programs:
        """The jitted functions, which every engine with the same `_ProgramSpec` shares."""
        return _jit_programs(self._spec)

    @property
    def mesh(self) -> Mesh:
        return self.decoder.mesh

    @property
    def max_concurrent_decodes(self) -> int:
        return self.sizes.slots

    @property
    def max_prefill_length(self) -> int:
        return self.sizes.prompt_length

    def load_params(self, params: Params) -> Params:
        """Returns the engine's own copy of a learner's parameters, which survives donation."""
        return copy_for_sampling(self.decoder, params)

    def init_decode_state(self) -> DecodeState:
        """Allocates an empty cache."""
        cache, slot_state = self.programs.new_state()
        pages = PageTables(self.sizes)
        return DecodeState(cache, slot_state, pages, AdmissionControl(pages))

    def prefill(
        self,
        *,
        params: Params,
        padded_tokens: Sequence[int],
        true_length: int,
        sampler: SamplingSettings,
        embeddings: np.ndarray | None = None,
        episodes: Sequence[RequestId] = (),
        cached: CachedPrefix | None = None,
    ) -> Prefix:
        """Describes a prompt for `bulk_insert`.

        The rows of `embeddings` take the places, in order, of the tokens below 0. `cached` is what
        admission found of the prompt in the cache; without it, `bulk_insert` looks that up.
        """
        tokens = tuple(padded_tokens[:true_length])
        group = SequenceGroup(tokens, sampler.start, sampler.budget, episodes)
        return Prefix(params, group, sampler, embeddings, cached)

    def insert(self, prefix: Prefix, decode_state: DecodeState, slot: int) -> DecodeState:
        return self.bulk_insert(prefix, decode_state, [slot])

    def bulk_insert(
        self, prefix: Prefix, decode_state: DecodeState, slots: Sequence[int]
    ) -> DecodeState:
        """Puts reply `i` into `slots[i]`. `admission.admit` says which slots have enough pages."""
        pages = decode_state.pages
        for slot in np.compress(pages.in_use[list(slots)], slots):
            self.release(decode_state, slot)
        cached = prefix.cached or pages.find_prefix(pages.replica_of[slots[0]], prefix.group)
        start, new, routes = len(cached.tokens), None, cached.routes
        if self.sizes.records_routes:
            assert sum(map(len, routes)) == start, "a cached prefix has a route for each token"
            new = no_routes(self.decoder.config, len(prefix.group.tokens) - 1 - start)
            routes += (new,)
            decode_state.prompt_routes.update(dict.fromkeys(slots, routes))
        pages.assign(slots, prefix.group, cached, routes)
        decode_state.inserted.append(_Insertion(prefix, list(slots), start, new))
        decode_state.counters["prefilled"] += len(prefix.group.tokens) - start
        return decode_state

    def release(self, decode_state: DecodeState, slot: int) -> DecodeState:
        """Frees a slot's pages. The device runs its programs in order, so it need not be told."""
        self.compute_prompts(decode_state)  # Others may be about to share this slot's pages.
        decode_state.pages.release(slot)
        decode_state.shifts.pop(slot, None)
        return decode_state

    def generate(
        self,
        params: Params,
        decode_state: DecodeState,
        *,
        until_free: bool = False,
        matchers: SlotMatchers | None = None,
    ) -> tuple[DecodeState, ResultTokens]:
        """Samples up to `tokens_per_dispatch` tokens a slot; `until_free` stops when one ends.

        With `matchers`, it waits for each token, since the next one's mask depends on it.
        """
        state = decode_state
        self.compute_prompts(state)
        state.pages.extend()
        batch, state.row_slots = decode_batch(state.pages, group_siblings=self._groups_siblings)
        if state.last_embeddings or state.shifts:
            width = self.decoder.width
            embeddings = np.zeros((len(batch.slots), width + AXES * bool(state.shifts)), np.float32)
            for row, slot in enumerate(state.row_slots.tolist()):
                embeddings[row, :width] = state.last_embeddings.get(slot, 0)
                embeddings[row, width:] = state.shifts.get(slot, 0)
            batch = batch._replace(embeddings=embeddings)
            state.last_embeddings.clear()
        if matchers:
            return state, self._generate_masked(params, state, batch, until_free, matchers)
        outputs = self.programs.decode(
            params, state.cache, state.slot_state, batch, np.bool_(until_free)
        )
        state.cache, state.slot_state, results, state.hidden = paced(self.mesh, outputs)
        if self.sizes.lookahead:  # Or the copy would wait behind the next dispatch.
            results.copy_to_host_async()
        return state, results

    def last_logits(self, params: Params, decode_state: DecodeState) -> dict[int, np.ndarray]:
        """Returns, by slot, the `[V]` logits that the last dispatch sampled its last token from."""
        logits = np.asarray(self.programs.logits(params, decode_state.hidden))
        return {slot: logits[row] for row, slot in enumerate(decode_state.row_slots) if slot >= 0}

    def compute_prompts(self, state: DecodeState) -> None:
        """Launches the prefill of the inserted prompts, and starts their replies."""
        if not state.inserted:
            return
        inserted, state.inserted = state.inserted, []
        params, tables = inserted[0].prefix.params, state.pages.for_device
        starting, prompts = SlotState.idle(self.sizes.slots), []
        for prefix, slots, start, unfilled in inserted:
            tokens = np.array(prefix.group.tokens, np.int32)
            shifts = prefill.rotary_shifts(self.decoder, tokens, prefix.embeddings)
            prompts.append(
                prefill.Prompt(slots[0], tokens[:-1], start, prefix.embeddings, unfilled, shifts)
            )
            if shifts is not None:
                state.shifts.update(dict.fromkeys(slots, shifts[-1, 0]))
            settings = SamplingSettings(*(column[: len(slots)] for column in prefix.settings))
            new = SlotState(settings, max(tokens[-1], -1), len(tokens) - 1, settings.start, True)
            for column, values in zip(*map(jax.tree.leaves, (starting, new)), strict=True):
                column[slots] = values
            if prefix.embeddings is not None and tokens[-1] < 0:
                state.last_embeddings.update(
                    dict.fromkeys(slots, prefix.embeddings[-1, : self.decoder.width])
                )
        for chunk in prefill.chunks(self.decoder, self.sizes, tables, prompts):
            inputs = self.programs.embed(params, chunk.tokens, chunk.embeddings)
            state.cache, routes = self.programs.prefill(params, state.cache, inputs, chunk.batch)
            if routes is not None:
                routes.copy_to_host_async()
                state.pending_routes.append(prefill.PendingRoutes(routes, chunk.targets))
            state.counters["prefill_chunks"] += 1
            paced(self.mesh, state.cache)
        copies = self._last_page_copies(tables, inserted)
        started = self.programs.start(state.cache, state.slot_state, starting, copies)
        state.cache, state.slot_state = paced(self.mesh, started)
        state.pages.slide(np.array([prompt.slot for prompt in prompts]))

    def working_bytes(self) -> int:
        """Compiles the large programs, and returns the memory they need besides the weights."""
        weights = sampler_weights(self.decoder)
        tokens = np.zeros(self._spec.chunk_inputs().shape[:2], np.int32)
        lower_embed = partial(self.programs.embed.lower, weights, tokens, None)
        lowerings: list[Any] = [self.lower_generate, self.lower_prefill, lower_embed]
        if not on_cpu(self.mesh) and local_device(self.mesh):
            # An accelerator would otherwise stand idle while each is compiled, at its first use.
            lowerings += [partial(self.lower_generate, bucket) for bucket in self.sizes.buckets[1:]]
        return max(program_bytes(program, weights) for program in compile_together(*lowerings)[:2])

    def lower_generate(self, bucket: int | None = None) -> Lowered:
        """Lowers the decode program for `bucket` rows on each replica, by default the most."""
        pages = PageTables(self.sizes)
        pages.in_use[: bucket or self.sizes.slots_per_replica] = True
        batch, _ = decode_batch(pages, group_siblings=self._groups_siblings)
        inputs = sampler_weights(self.decoder), self._spec.cache(), self._spec.slot_state()
        return self.programs.decode.lower(*inputs, batch, np.False_)

    def lower_prefill(self) -> Lowered:
        """Lowers the program that prefills one chunk."""
        empty = prefill.make_chunk(self.decoder, self.sizes, PageTables(self.sizes).for_device, ())
        inputs = sampler_weights(self.decoder), self._spec.cache(), self._spec.chunk_inputs()
        return self.programs.prefill.lower(*inputs, empty.batch)

    def _generate_masked(
        self,
        params: Params,
        state: DecodeState,
        batch: DecodeBatch,
        until_free: bool,
        matchers: SlotMatchers,
    ) -> ResultTokens:
        """Decodes a token at a time. An accelerator runs the layers while the host makes masks.

        A token that has been read must be sampled from, since a recurrent state has moved on.
        """

        def read() -> tuple[jax.Array, jax.Array | None]:
            outputs = self.programs.read_step(params, state.cache, state.slot_state, batch)
            state.cache, hidden, routes = paced(self.mesh, outputs)
            return hidden, routes

        steps, ahead, should_end = list[Any](), None, False
        while ahead or not should_end:
            (state.hidden, routes), forbidden = ahead or read(), matchers.forbidden(state.row_slots)
            state.slot_state, rows = self.programs.sample_step(
                params, state.slot_state, batch.slots, state.hidden, forbidden
            )
            should_end |= len(steps) + 1 == self.sizes.tokens_per_dispatch
            ahead = read() if self.sizes.lookahead and not should_end else None
            rows, routes = jax.device_get((rows, routes))
            steps.append((rows, routes))
            matchers.advance(state.row_slots, rows.tokens, rows.active)
            has_ended = (rows.valid & ~rows.active).any()
            should_end |= not (matchers and rows.active.any()) or (until_free and has_ended)
        return results_by_slot(steps, state.row_slots, self.sizes.slots)

    def _last_page_copies(
        self, tables: TablesByWindow, inserted: Sequence[_Insertion]
    ) -> TablesByWindow:
        """Returns `[slots, 2]` sources and targets, for each sibling's own copy of a page.

        That is a page which is partly filled, or one with a recurrent state.
        """
        copies = {window: np.full((self.sizes.slots, 2), NULL_PAGE, np.int32) for window in tables}
        for prefix, (first, *siblings), *_ in inserted:
            last, filled = divmod(len(prefix.group.tokens) - 1, self.sizes.page_size)
            for window, table in tables.items():
                if filled or window == STATES:
                    entry = 0 if window == STATES else last
                    copies[window][siblings, 0] = table[first, entry]
                    copies[window][siblings, 1] = table[siblings, entry]
        return copies


def clear_program_cache() -> None:
    """Makes later engines trace their programs again, as after patching code that they run."""
    _jit_programs.cache_clear()


@dataclass(frozen=True)
class _ProgramSpec:
    """Everything that an engine's programs are built from, and so the key that they are cached by.

    The decoder brings the architecture, mesh, dtype and quantisation. `kernels` has each kind of
    attention layer's. The methods return the shapes and shardings of the programs' inputs.
    """

    decoder: Decoder
    kernels: tuple[tuple[CacheLayer, PagedKernel], ...]
    sizes: ProgramSizes

    def cache(self) -> list[Pool]:
        mesh, dtype, pages = self.decoder.mesh, self.decoder.cache_dtype, dict(self.sizes.pages)
        kernels, size = dict(self.kernels), self.sizes.page_size
        return [
            PagePool.shaped(mesh, layer, kernels[layer], pages[layer.window], size, dtype)
            if isinstance(layer, CacheLayer)
            else StatePool.shaped(mesh, layer, self.sizes.states)
            for layer in self.decoder.cache_layers
        ]

    def slot_state(self) -> SlotState:
        idle = SlotState.idle(self.sizes.slots)
        return jax.tree.map(lambda column: self._by_slot(column.shape, column.dtype), idle)

    def chunk_inputs(self) -> jax.ShapeDtypeStruct:
        tokens = self.sizes.replicas * self.sizes.prefill_rows * self.sizes.prefill_row
        return self._by_slot((tokens, 1, self.decoder.input_width), np.dtype(np.float32))

    def _by_slot(self, shape: tuple[int, ...], dtype: np.dtype) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=fitted(self.decoder.mesh, shape, SLOTS))


@functools.lru_cache(maxsize=_CACHED_PROGRAM_SETS)
def _jit_programs(spec: _ProgramSpec) -> Programs:
    """Wraps the programs in `jit`. They see nothing but `spec`, so a cached one is never stale."""
    decoder, sizes, mesh = spec.decoder, spec.sizes, spec.decoder.mesh
    shapes = spec.cache(), spec.slot_state()
    cache, slot_state = jax.tree.map(lambda leaf: leaf.sharding, shapes)

    jit_model = partial(jax.jit, compiler_options=sampler_options(mesh, decoder.dtype))

    def new_state() -> tuple[list[Pool], SlotState]:
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)

    return Programs(
        new_state=jax.jit(new_state, out_shardings=(cache, slot_state)),
        embed=jax.jit(decoder.embed_each, out_shardings=spec.chunk_inputs().sharding),
        prefill=jit_model(
            partial(prefill.prefill_chunk, decoder, sizes),
            out_shardings=(cache, replicated(mesh)),
            donate_argnums=1,
        ),
        start=jax.jit(
            partial(_start_replies, mesh), out_shardings=(cache, slot_state), donate_argnums=(0, 1)
        ),
        decode=jax.jit(
            partial(decode, decoder, sizes),
            out_shardings=(cache, slot_state, replicated(mesh), None),
            donate_argnums=(1, 2),
            compiler_options=sampler_options(mesh, decoder.dtype, loops=True),
        ),
        logits=jit_model(partial(lm_head.logits, decoder), out_shardings=replicated(mesh)),
        read_step=jit_model(
            partial(read_step, decoder, sizes),
            out_shardings=(cache, None, replicated(mesh)),
            donate_argnums=1,
        ),
        sample_step=jit_model(
            partial(sample_step, decoder, sizes),
            out_shardings=(slot_state, replicated(mesh)),
            donate_argnums=1,
        ),
    )


def _start_replies(
    mesh: Mesh,
    cache: list[Pool],
    current: SlotState,
    starting: SlotState,
    copies: TablesByWindow,
) -> tuple[list[Pool], SlotState]:
    """Copies the siblings' last pages, and overwrites the slots that are active in `starting`."""

    def merged(old: jax.Array, new: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(starting.active, range(1, old.ndim)), new, old)

    return copy_pages(mesh, cache, copies), jax.tree.map(merged, current, starting)
