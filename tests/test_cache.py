"""Attention through a cache, against whole attention maps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl4llm.models.cache import KV, cached
from jaxrl4llm.models.sibling_cache import Rows, cached_for_siblings
from tests.support import ONE_DEVICE, assert_trees_close, mesh_for
from tests.test_attention import dense, normal


@pytest.fixture(params=["cpu", "tpu"])
def reading(request, monkeypatch):
    """They differ in the size of a block, and in how narrow heads are written."""
    monkeypatch.setattr("jaxrl4llm.models.cache.platform", lambda _: request.param)


def through_cache(mesh, positions, length, window=None, active=None, dead=np.s_[:0]):
    """What the active rows get from a cache with NaN at the dead places, and what they should."""
    positions, (q, k, v, _) = np.array(positions), normal(len(positions), length)
    own, kept = (np.arange(len(q))[:, None], positions), np.array([k, v])
    kept[:, :, dead] = kept[:, *own] = np.nan
    cache = KV(kept[0].swapaxes(1, 2), kept[1].swapaxes(1, 2))

    @jax.jit
    def run(positions, active, *arguments):
        return cached(positions, mesh_for(mesh), active)(*arguments)

    mixed, written = run(positions, active, q[own], k[own], v[own], cache, window)
    kept[:, *own] = k[own], v[own]
    np.testing.assert_array_equal(written.keys, kept[0].swapaxes(1, 2))
    np.testing.assert_array_equal(written.values, kept[1].swapaxes(1, 2))
    assert np.isfinite(mixed).all()
    distance = positions[..., None] - np.arange(length)
    want = jax.jit(dense, static_argnums=4)(q[own], k, v, distance, window)
    rows = np.s_[:] if active is None else active
    return np.asarray(mixed)[rows], np.asarray(want)[rows]


@pytest.mark.parametrize(
    ("mesh", "positions", "window"),
    [
        (ONE_DEVICE, [[0], [383], [384], [750], [1099]], None),
        ("fsdp=2,sequence=2,tensor=2", [[0], [600], [768], [1099]], 300),
        ("fsdp=2,sequence=2,tensor=2", [range(760, 792)], 20),
    ],
    ids=["decode", "split slots", "split prefill"],
)
def test_cached_attention_equals_dense(reading, mesh, positions, window):
    assert_trees_close(*through_cache(mesh, positions, 1100, window))


def test_only_the_blocks_that_active_rows_need_are_read(reading):
    """The second device has only finished rows, and each has one with a stale position."""
    positions, active = [[1300], [2000], [3], [1900]], np.array([True, False, False, False])
    dead = np.r_[:1024, 1536:2048]
    assert_trees_close(*through_cache("data=2", positions, 2048, 200, active, dead))


def test_a_rows_result_does_not_depend_on_its_neighbours(reading):
    got = [through_cache(ONE_DEVICE, [[700], [other]], 1100, 90)[0][0] for other in (0, 700, 1099)]
    np.testing.assert_array_equal(got[1:], got[:-1])


@pytest.mark.parametrize(
    "attention",
    [
        lambda at: cached(at[:, None], mesh_for(ONE_DEVICE)),
        lambda at: cached_for_siblings(Rows(jnp.arange(4), at, at > 0, at, at // 2), 4),
    ],
)
def test_decoding_copies_no_cache(attention):
    q, k, v, _ = normal(4, 1)
    cache = KV(*np.zeros((2, 4, 2, 8192, 8), np.float32))

    def decode(cache, start):
        def token(position, state):
            return attention(jnp.full(4, position))(state[0], k, v, state[1], None)

        return jax.lax.fori_loop(start, start + 4, token, (q, cache))

    memory = jax.jit(decode, donate_argnums=0).lower(cache, 0).compile().memory_analysis()
    assert memory.temp_size_in_bytes < cache.keys.nbytes / 2


@jax.jit
def for_siblings(rows, *arguments):
    return cached_for_siblings(rows, 4)(*arguments)


@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize("seed", range(6))
def test_siblings_read_their_prompt_from_the_first_and_get_what_dense_attention_gives(seed, window):
    """The prompts of the others, and all that idle or absent slots hold, are NaN."""
    random, count, slots, length = np.random.default_rng(seed), 11, 14, 300
    families = np.repeat(np.arange(count), random.integers(1, 5, count))[:count]
    shared = (random.integers(1, 280, count) * (random.random(count) < 0.8))[families]
    positions = random.integers(shared, length)
    firsts = np.searchsorted(families, families)
    positions, active = positions[firsts], np.arange(count) < random.integers(6, count + 1)
    positions[families == families[0]] = length - 1
    rows = Rows(random.permutation(slots)[:count], positions, active, families, shared)
    q, k, v, _ = normal(count, length)
    kept, own = np.full((2, slots, length, 2, 8), np.nan, np.float32), (np.arange(count), positions)
    for row in np.flatnonzero(active):
        k[row, : shared[row]], v[row, : shared[row]] = (
            x[firsts[row], : shared[row]] for x in (k, v)
        )
        kept[:, rows.slots[row]] = k[row], v[row]
        kept[:, rows.slots[row], positions[row]] = np.nan
        if row != firsts[row]:  # A last block may reach back, though it sees nothing there.
            kept[:, rows.slots[row], : min(shared[row], length - 32)] = np.nan
    new = (x[own][:, None] for x in (q, k, v))
    mixed, written = for_siblings(rows, *new, KV(*kept.swapaxes(2, 3)), window)
    kept[:, rows.slots, positions] = k[own], v[own]
    np.testing.assert_array_equal(written, kept.swapaxes(2, 3))
    want = dense(q[own][:, None], k, v, positions[:, None, None] - np.arange(length), window)
    assert np.isfinite(mixed).all()
    assert_trees_close(mixed[active], want[active])
