"""Packs replies into rows of one length, in which replies to the same prompt share it.

A row holds a prompt without its last token, and each reply as a segment of its own that begins
with that token. So every reply has exactly one position for each token that it must predict. A turn
whose prompt goes on from an earlier turn's reply goes on in that turn's segment.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxrl4llm.base.batch import Array, Batch
from jaxrl4llm.base.sizes import ceil_div, round_up

_NO_PARENT = -1


class Layout(NamedTuple):
    """A micro-batch's shapes: `rows` with at most `replies` in each, cut to one of `lengths`.

    A device keeps at least `kept_bytes` for the backward pass, however that is compiled.
    """

    rows: int
    lengths: tuple[int, ...]
    replies: int
    block: int
    logit_chunk: int
    remat: bool
    whole_groups: bool = False
    kept_bytes: int = 0

    @property
    def length(self) -> int:
        return max(self.lengths)


class Packed(NamedTuple):
    """The model's inputs, `[rows, length]` each.

    The token `-1 - i` stands for embedding `i`, counting through all of the row's replies.
    """

    tokens: Array
    targets: Array
    positions: Array
    segments: Array
    parents: Array
    temperatures: Array


class MicroBatch(NamedTuple):
    """Packed rows, and the replies in them as a `Batch` of `rows * replies` rows.

    Reply `i` is row `sources[i]` of the full batch, or filler if that is -1. It lies in packed row
    `i // replies`, from position `starts[i]`.
    """

    packed: Packed
    batch: Batch
    starts: Array
    sources: Array


class _Strand(NamedTuple):
    """Replies that follow one another in a segment, and how long that is."""

    family: bytes
    replies: tuple[int, ...]
    length: int


@dataclass
class _Row:
    used: int = 0
    count: int = 0
    strands: dict[bytes, list[_Strand]] = field(default_factory=dict)


def pack(batch: Batch, selected: np.ndarray, layout: Layout) -> list[MicroBatch]:
    """Packs the valid rows of a host batch among the `[B]` selection."""
    rows = _Packer(batch, layout).assign(np.flatnonzero(selected & batch.valid).tolist())
    rows += [_Row()] * (-len(rows) % layout.rows)
    starts = range(0, len(rows), layout.rows)
    return [_lay_out(batch, rows[start : start + layout.rows], layout) for start in starts]


def micro_shapes(batch: Batch, layout: Layout, length: int) -> MicroBatch:
    """What `pack` makes of `batch` at one of the layout's lengths, as `ShapeDtypeStruct`s."""
    count, shape = layout.rows * layout.replies, jax.ShapeDtypeStruct
    ids, places = shape((layout.rows, length), np.int32), shape((count,), np.int32)
    replies = jax.tree.map(lambda column: shape((count, *column.shape[1:]), column.dtype), batch)
    packed = Packed(ids, ids, ids, ids, ids, temperatures=ids.update(dtype=np.float32))
    return MicroBatch(packed, replies, places, places)


def _reply_lengths(mask: np.ndarray) -> np.ndarray:
    return np.asarray((mask * np.arange(1, mask.shape[1] + 1)).max(axis=1))


def _whole(batch: Batch, reply: int) -> np.ndarray:
    """The reply after its prompt."""
    length = _reply_lengths(batch.mask[reply, None])[0]
    return np.r_[batch.prompts[reply, : batch.prompt_lengths[reply]], batch.tokens[reply, :length]]


def _strands(batch: Batch, replies: list[int], most: int) -> list[_Strand]:
    strands: list[_Strand] = []
    of_episode = defaultdict[int, list[int]](list)
    for reply in sorted(replies, key=batch.turn_ids.__getitem__):
        start, end = batch.prompt_lengths[reply], len(_whole(batch, reply))
        earlier = of_episode[batch.episode_ids[reply]]
        for place in reversed(earlier):
            family, before, _ = strands[place]
            if len(before) < most and _goes_on(batch, before[-1], reply):
                length = end - batch.prompt_lengths[before[0]]
                strands[place] = _Strand(family, (*before, reply), length)
                break
        else:
            family = batch.prompts[reply, :start].tobytes() + batch.embeddings[reply].tobytes()
            earlier.append(len(strands))
            strands.append(_Strand(family, (reply,), end - start))
    return strands


def _goes_on(batch: Batch, earlier: int, later: int) -> bool:
    so_far, prompt = _whole(batch, earlier), batch.prompts[later, : batch.prompt_lengths[later]]
    return bool(
        np.array_equal(prompt[: len(so_far)], so_far)
        and (prompt[len(so_far) :] >= 0).all()
        and np.array_equal(batch.embeddings[earlier], batch.embeddings[later])
    )


class _Packer:
    """First fit, largest first. A family is split, repeating its prompt, only to save a row."""

    def __init__(self, batch: Batch, layout: Layout) -> None:
        self.batch, self.layout = batch, layout

    def assign(self, replies: list[int]) -> list[_Row]:
        layout, units = self.layout, defaultdict(list)
        for strand in sorted(
            _strands(self.batch, replies, layout.replies), key=lambda strand: -strand.length
        ):
            group = self.batch.group_ids[strand.replies[0]]
            units[group if layout.whole_groups else strand.family].append(strand)
        cost = partial(self._cost, _Row())
        fewest = round_up(ceil_div(sum(map(cost, units.values())), layout.length), layout.rows)
        rows = [_Row() for _ in range(fewest)]
        largest_first = sorted(units.values(), key=cost, reverse=True)
        left = [unit for unit in largest_first if not self._place(rows, unit)]
        for piece in left if layout.whole_groups else [[one] for unit in left for one in unit]:
            if not self._place(rows, piece):
                rows.append(_Row())
                fits = self._place(rows[-1:], piece)
                assert fits, "a layout's rows hold the largest piece that cannot be split"
        return sorted((row for row in rows if row.count), key=lambda row: -row.used)

    def _cost(self, row: _Row, strands: list[_Strand]) -> int:
        prompts = {one.family: self.batch.prompt_lengths[one.replies[0]] - 1 for one in strands}
        new = sum(length for family, length in prompts.items() if family not in row.strands)
        return int(new + sum(strand.length for strand in strands))

    def _place(self, rows: list[_Row], strands: list[_Strand]) -> bool:
        replies = sum(len(strand.replies) for strand in strands)
        for row in sorted(rows, key=lambda row: strands[0].family not in row.strands):
            used, count = row.used + self._cost(row, strands), row.count + replies
            if used <= self.layout.length and count <= self.layout.replies:
                row.used, row.count = used, count
                for strand in strands:
                    row.strands.setdefault(strand.family, []).append(strand)
                return True
        return False


def _lay_out(batch: Batch, rows: list[_Row], layout: Layout) -> MicroBatch:
    length = min(size for size in layout.lengths if all(row.used <= size for row in rows))
    shape = (layout.rows, length)
    packed = Packed(
        tokens=np.zeros(shape, np.int32),
        targets=np.zeros(shape, np.int32),
        positions=np.zeros(shape, np.int32),
        # A segment is named by where it starts, so padding is many segments that see no other.
        segments=np.tile(np.arange(length, dtype=np.int32), (layout.rows, 1)),
        parents=np.full(shape, _NO_PARENT, np.int32),
        temperatures=np.ones(shape, np.float32),
    )
    starts = np.zeros((layout.rows, layout.replies), np.int32)
    sources = np.full_like(starts, -1)
    for index, row in enumerate(rows):
        placed = _write_row(Packed(*(column[index] for column in packed)), batch, row)
        sources[index, : len(placed)] = list(placed)
        starts[index, : len(placed)] = list(placed.values())
    flat = sources.ravel()
    # Filler repeats a real reply, so that terms meet no values that real data would not give them.
    replies = jax.tree.map(lambda column: column[np.where(flat < 0, flat[0], flat)], batch)
    return MicroBatch(packed, replies.keep(flat >= 0), starts.ravel(), flat)


def _write_row(out: Packed, batch: Batch, row: _Row) -> dict[int, int]:
    """Fills one row's columns, and returns where each reply starts."""
    starts: dict[int, int] = {}
    end = 0

    def append(tokens: np.ndarray, first_position: int, parent: int) -> slice:
        nonlocal end
        span = slice(end, end := end + len(tokens))
        out.tokens[span], out.segments[span], out.parents[span] = tokens, span.start, parent
        out.positions[span] = first_position + np.arange(len(tokens))
        return span

    for family in row.strands.values():
        first = family[0].replies[0]
        prompt = batch.prompts[first, : batch.prompt_lengths[first]]
        earlier = len(starts) * batch.embeddings.shape[1]
        prompt = np.where(prompt < 0, -earlier - np.cumsum(prompt < 0), prompt)
        shared = append(prompt[:-1], 0, _NO_PARENT)
        parent = shared.start if len(prompt) > 1 else _NO_PARENT
        for strand in family:
            targets = _whole(batch, strand.replies[-1])[len(prompt) :]
            span = append(np.concatenate([prompt[-1:], targets[:-1]]), len(prompt) - 1, parent)
            out.targets[span] = targets
            for reply in strand.replies:
                starts[reply] = span.start + batch.prompt_lengths[reply] - len(prompt)
                out.temperatures[starts[reply] : span.stop] = batch.temperatures[reply]
    return starts
