"""The micro-batch layouts that could serve a batch, from the fastest to the smallest."""

import numpy as np

from jaxrl4llm.base.batch import Batch
from jaxrl4llm.base.sizes import ceil_div, round_up
from jaxrl4llm.learner.packing.buckets import buckets_for
from jaxrl4llm.learner.packing.pack import Layout
from jaxrl4llm.learner.packing.sharing import RowShape, Workload, prefers_whole_sequences
from jaxrl4llm.learner.packing.token_masks import mask_words
from jaxrl4llm.learner.settings import Updates
from jaxrl4llm.models.decoder import Decoder
from jaxrl4llm.models.heads.logprobs import Chunking
from jaxrl4llm.models.own.decoder import FlaxDecoder
from jaxrl4llm.sharding.mesh import on_cpu, on_one_cpu, row_shards

_CPU_LENGTH_SHARES = (0.25, 0.5, 0.7, 0.85, 1)
_REPLY_TOKENS_PER_PROMPT_TOKEN = 6
# A row has space for a reply in every so many tokens. cuDNN keeps a row's length of statistics for
# each sequence, so whole ones get fewer.
_TOKENS_PER_REPLY, _TOKENS_PER_SEGMENT = 16, 256


def layout_options(
    decoder: Decoder,
    updates: Updates,
    batch: Batch,
    *,
    whole_groups: bool = False,
    full_width: bool = False,
    few_replies: bool = False,
) -> list[Layout]:
    """Returns the micro-batch layouts to try, from the fastest to the one that needs least memory.

    Memory is saved first by recomputing layers, and then by shorter rows. The layouts depend on the
    batch's shape and not on its contents, so that one compilation serves. With `full_width`,
    a micro-batch's replies are unpacked into arrays that are as wide as the budget. With
    `few_replies` a row has no more than would fit at that width, since their padding is costly.
    """
    cpu, shards = on_cpu(decoder.mesh), row_shards(decoder.mesh)
    splits, is_own = decoder.mesh.shape["sequence"], isinstance(decoder, FlaxDecoder)
    few_replies |= is_own
    replies, reply_length, prompt_length = len(batch.mask), batch.budget, batch.prompts.shape[1] - 1
    group_sizes = np.unique(batch.group_ids, return_counts=True)[1]

    def tokens(samples: int, share: bool = not batch.embeddings.size) -> int:
        return prompt_length * (1 if share else samples) + samples * reply_length

    # Rows hold whole groups if they can, and enough of them for efficient matrix products.
    group_tokens = tokens(ceil_div(replies, len(group_sizes)))
    inseparable_replies = int(group_sizes.max()) if whole_groups else 1
    efficient, longest = (800, 1280) if cpu else (4096 * splits, 8192 * splits)
    if cpu:  # Each row computes its prompt again, so a long one gets up to four replies.
        sharing = min(ceil_div(_REPLY_TOKENS_PER_PROMPT_TOKEN * prompt_length, reply_length), 4)
        longest = min(max(longest, tokens(sharing)), 4 * longest)
    available = ceil_div(len(group_sizes), updates.minibatches * shards)
    groups_per_row = min(ceil_div(efficient, group_tokens), available)
    wanted = updates.row_length or min(group_tokens * groups_per_row, longest)
    block = 512 if not cpu else 128 if reply_length >= 512 else 64
    whole_blocks = block * splits
    # A CPU compiles quickly and pays dearly for padding, so rows that are not full are cut shorter.
    shares = _CPU_LENGTH_SHARES if cpu and not (decoder.is_tiny or is_own) else (1,)

    def row_shape(wanted: int, least: int, tokens_each: int) -> RowShape:
        length = round_up(max(wanted, least), whole_blocks)
        tokens_each = prompt_length + reply_length if few_replies else tokens_each
        return RowShape(length, min(replies, max(length // tokens_each, inseparable_replies)))

    def rows(wanted: int) -> tuple[RowShape, RowShape]:
        """Returns the shape of a tree, and that of a row of whole sequences."""
        as_tree = as_whole = wanted
        if not (cpu or updates.row_length):
            # Or replies that use their whole budget could leave nearly half of each row empty.
            as_whole = tokens(round(wanted / tokens(1)), False)
            if wanted < group_tokens:
                as_tree = tokens(round((wanted - tokens(0)) / (tokens(1) - tokens(0))))
        tree = row_shape(as_tree, tokens(inseparable_replies), _TOKENS_PER_REPLY)
        return tree, row_shape(as_whole, tokens(inseparable_replies, False), _TOKENS_PER_SEGMENT)

    work = Workload(prompt_length, reply_length, ceil_div(replies, len(group_sizes)))
    fused = not is_own and prefers_whole_sequences(decoder, work, *rows(wanted), block)

    def layout(wanted: int, remat: bool, fused: bool) -> Layout:
        length, most = rows(wanted)[1 if fused else 0]
        remat = remat if updates.remat is None else updates.remat
        lengths = {round_up(int(share * length), whole_blocks) for share in shares}
        # Rows that only the budget makes so long take a CPU's memory, and gain it no speed.
        short = round_up(longest, whole_blocks) if cpu and length > 2 * max(wanted, longest) else 0
        buckets = buckets_for(length, most, reply_length, inseparable_replies)
        return Layout(
            rows=shards,
            lengths=tuple(sorted({*lengths, short or length})),
            replies=most,
            block=block,
            logits=logit_chunking(decoder, remat),
            remat=remat,
            whole_groups=whole_groups,
            kept_bytes=0 if is_own else _kept_bytes(decoder, remat) * length // splits,
            tile=batch.tile_table.like,
            tile_tokens=batch.tile_table.tokens_each,
            buckets=() if full_width or few_replies else buckets,
            short_length=short,
            segments=most + 1 if fused else 0,
            mixture=decoder.config if decoder.config.experts else None,
            nested=not decoder.config.is_recurrent,
            mask_words=mask_words(batch),
        )

    halvings = range(1 if updates.row_length else wanted.bit_length())
    options = [layout(wanted, False, fused), *(layout(wanted >> n, True, fused) for n in halvings)]
    if options[-1].length > (tree := layout(wanted >> halvings[-1], True, False)).length:
        options.append(tree)
    return list(dict.fromkeys(options))


def logit_chunking(decoder: Decoder, remat: bool) -> Chunking:
    """Chooses how logits are computed in chunks.

    An accelerator's rows are too long to keep their logits, and may be split between devices.
    """
    if not on_cpu(decoder.mesh):
        return Chunking(8192 * decoder.mesh.shape["tensor"])
    return Chunking(4096, blocks=4, keep=not remat) if on_one_cpu(decoder.mesh) else Chunking(1024)


def _kept_bytes(decoder: Decoder, remat: bool) -> int:
    """Returns the bytes that the backward pass keeps for each token.

    They are the layers' inputs, and without `remat` the results of their matrix products.
    """
    c = decoder.config
    widened = 0 if c.experts else c.mlp_width * (1 if c.style.mlp == "plain" else 2)
    sharded = 2 * (c.heads + c.kv_heads) * c.head_dim + widened
    products = (c.width + sharded // decoder.mesh.shape["tensor"]) * decoder.dtype.itemsize
    return int(c.layers * (4 * c.width + (0 if remat else products)))
