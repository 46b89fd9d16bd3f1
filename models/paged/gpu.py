"""Paged attention on NVIDIA GPUs from Ampere on, through Pallas's Triton backend.

One kernel does prefill and decoding. Where a batch has too few queries to occupy a GPU's cores,
each row's pages are split between several, and their results are joined afterwards.
"""

import importlib.util
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl4llm.base.sizes import round_up
from jaxrl4llm.models.attention.core import MASKED_SCORE
from jaxrl4llm.models.paged.kernel import Arrays, QueryRows, by_head, by_token
from jaxrl4llm.sharding.hardware import capability

# A tensor core multiplies no fewer rows.
_FEWEST_QUERIES, _MOST_QUERIES = 16, 64
# A block's sums must stay in the registers of its four warps, which Gemma 4's heads would overflow.
_MOST_SUMS = 2**14
# A few thread blocks for each core of a large GPU. On an H100, more were no faster.
_THREAD_BLOCKS, _MOST_SPLITS = 1024, 8


def obstacle(device: Any, width: int, dtype: Any, cache_dtype: Any) -> str | None:
    """Returns why this device cannot use the kernel for such heads, or `None` if it can."""
    if not importlib.util.find_spec("jax.experimental.pallas.triton"):
        return f"JAX {jax.__version__} has no Triton backend (the extra `cuda` brings one)"
    needed = 8.9 if cache_dtype.itemsize == 1 else 8.0
    if capability(device) < needed:
        return f"the kernel needs an NVIDIA GPU of compute capability {needed}"
    if dtype.itemsize != 2:
        return f"the kernel would round {dtype.name} products"
    if width < 16 or width & (width - 1):
        return f"the kernel takes no heads of width {width}"
    return None


@dataclass(frozen=True)
class TritonKernel:
    """The paged attention kernel of NVIDIA GPUs. With `interpret`, Pallas runs it anywhere."""

    interpret: bool = False
    name = "Triton paged attention"
    head_axis = 1

    def shapes(self, pages: int, page_size: int, heads: int, width: int) -> list[tuple[int, ...]]:
        return [(pages, heads, page_size, width)] * 2

    def write(
        self, pool: Arrays, pages: jax.Array, offsets: jax.Array, k: jax.Array, v: jax.Array
    ) -> Arrays:
        # With an index for every leading axis, the compiler does not transpose the pool.
        places = pages[:, None], jnp.arange(k.shape[1]), offsets[:, None]
        return pool[0].at[places].set(k, mode="drop"), pool[1].at[places].set(v, mode="drop")

    def attend(self, pool: Arrays, q: jax.Array, rows: QueryRows, window: int) -> jax.Array:
        from jax.experimental import pallas as pl

        triton = importlib.import_module("jax.experimental.pallas.triton")
        count, tokens, heads, group, width = q.shape
        real = tokens * group
        most = min(_MOST_QUERIES, _MOST_SUMS // width)
        block = max(most if real >= most else 0, _FEWEST_QUERIES)
        padding = [(0, 0), (0, round_up(real, block) - real)]
        vectors = jnp.pad(by_head(q), [(0, 0), *padding, (0, 0)])
        limits = (
            jnp.pad(jnp.repeat(limit, group, axis=1), padding, mode="edge")
            for limit in rows.visible(tokens, window)
        )
        blocks = vectors.shape[2] // block
        splits = min(max(_THREAD_BLOCKS // (count * heads), 1), _MOST_SPLITS) if tokens == 1 else 1
        queries = pl.BlockSpec((None, None, block, width), lambda b, h, i: (b, h, i // splits, 0))
        each_query = pl.BlockSpec((None, block), lambda b, h, i: (b, i // splits))
        table = pl.BlockSpec((None, rows.table.shape[1]), lambda b, h, i: (b, 0))
        pages, _, page_size, _ = pool[0].shape
        head = pl.BlockSpec((pages, None, page_size, width), lambda b, h, i: (0, h, 0, 0))
        parts = count, heads, blocks * splits * block
        attended, log_totals = pl.pallas_call(
            partial(_attend_to_pages, splits),
            out_shape=(
                jax.ShapeDtypeStruct((*parts, width), q.dtype),
                jax.ShapeDtypeStruct(parts, jnp.float32),
            ),
            grid=(count, heads, blocks * splits),
            in_specs=[queries, each_query, each_query, table, head, head],
            out_specs=(
                pl.BlockSpec((None, None, block, width), lambda b, h, i: (b, h, i, 0)),
                pl.BlockSpec((None, None, block), lambda b, h, i: (b, h, i)),
            ),
            compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
            interpret=self.interpret,
            name="paged_attention",
        )(vectors, *limits, rows.table, *pool)
        if splits > 1:
            by_split = count, heads, blocks, splits, block
            shares = jax.nn.softmax(log_totals.reshape(by_split), axis=3)[..., None]
            attended = (shares * attended.reshape(*by_split, width)).sum(axis=3)
        return by_token(attended.reshape(vectors.shape)[:, :, :real], q)

    def pages_read(self, needed: np.ndarray, page_size: int, width: int) -> int:
        return int(needed.sum())


def _attend_to_pages(
    splits: int,
    q: Any,
    earliest: Any,
    latest: Any,
    table: Any,
    keys: Any,
    values: Any,
    out: Any,
    log_total: Any,
) -> None:
    """Attends with one block of one head's queries, by an online softmax over a part of its pages.

    `log_total` is the logarithm of that softmax's denominator, by which parts are weighted.
    """
    from jax.experimental import pallas as pl

    vectors, lowest, highest, page_size = q[...], earliest[...], latest[...], keys.shape[1]
    dot = partial(jnp.dot, preferred_element_type=jnp.float32)

    def visit(entry: jax.Array, running: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        (attended, total, peak), page = running, table[entry]
        places = entry * page_size + jnp.arange(page_size)[None]
        seen = (lowest[:, None] <= places) & (places <= highest[:, None])
        scores = jnp.where(seen, dot(vectors, keys[page].astype(q.dtype).T) * scale, MASKED_SCORE)
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        weights, decay = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
        added = dot(weights.astype(q.dtype), values[page].astype(q.dtype))
        return attended * decay[:, None] + added, total * decay + weights.sum(axis=1), new_peak

    scale, ones = q.shape[1] ** -0.5, jnp.ones(q.shape[0], jnp.float32)
    first, end = lowest.min() // page_size, (highest.max() + page_size) // page_size
    each = pl.cdiv(end - first, splits)
    first += each * (pl.program_id(2) % splits)
    end = jnp.minimum(first + each, end)
    start = jnp.zeros(q.shape, jnp.float32), ones, ones * MASKED_SCORE
    attended, total, peak = jax.lax.fori_loop(first, end, visit, start)
    out[...] = (attended / total[:, None]).astype(out.dtype)
    log_total[...] = peak + jnp.log(total)
