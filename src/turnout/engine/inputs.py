"""The model's part of a step as plain arrays, which refer to no sequence and can be sent to other ranks."""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from turnout.engine.kv_cache.spec import KVCacheSpec
from turnout.engine.scheduler import Work
from turnout.multimodal.items import Placeholder

Ints = NDArray[np.int32]


class Pages(NamedTuple):
    block_tables: Ints  # [groups, sequences, width]
    seq_lens: Ints
    cu_seqlens: Ints


class Step(NamedTuple):
    token_ids: Ints  # -1 - n stands for the nth token that the last step sampled, which is still on the device
    positions: Ints  # [axes, tokens]
    slot_mapping: Ints  # [groups, tokens]
    outputs: Ints  # the tokens whose hidden states are wanted
    decode: Pages | None
    prefill: Pages | None
    spans: list[Placeholder]  # which count the step's rows


def describe_step(work: list[Work], layout: KVCacheSpec, axes: int) -> Step:
    counts = [each.stop - each.start for each in work]
    rows = [0, *itertools.accumulate(counts)]
    owner = np.repeat(np.arange(len(work)), counts)
    index = (
        np.arange(rows[-1])
        + np.array([each.start - row for each, row in zip(work, rows, strict=False)])[owner]
    )
    deltas = np.array([each.seq.prompt.position_delta for each in work])
    positions = np.tile(index + deltas[owner], (axes, 1)).astype(np.int32)
    tables = np.zeros(
        (len(layout.windows), len(work), layout.blocks(max(each.stop for each in work))), np.int32
    )
    token_ids: list[int] = []
    spans: list[Placeholder] = []
    for number, (each, row) in enumerate(zip(work, rows, strict=False)):
        seq = each.seq
        token_ids += seq.tokens[each.start : each.stop]
        if each.stop > len(seq.tokens):
            token_ids.append(-1 - seq.sampled_row)
        for group, table in enumerate(seq.block_tables):
            tables[group, number, : len(table)] = table
        if seq.prompt.positions is not None and each.start < seq.prompt_length:
            given = seq.prompt.positions[:, each.start : each.stop]
            positions[:, row : row + given.shape[1]] = given
            spans += [
                span.moved(row - each.start)
                for span in seq.prompt.placeholders_within(each.start, each.stop)
            ]
    slots = (
        tables[:, owner, index // layout.block_size] * layout.block_size + index % layout.block_size
    )

    def pages(first: int, stop: int) -> Pages | None:
        if first == stop:
            return None
        seq_lens = np.array([each.stop for each in work[first:stop]], np.int32)
        cu_seqlens = np.array(rows[first : stop + 1], np.int32) - rows[first]
        return Pages(
            tables[:, first:stop, : layout.blocks(int(seq_lens.max()))], seq_lens, cu_seqlens
        )

    decodes = counts.count(1)
    outputs = [
        row
        for each, end in zip(work, rows[1:], strict=True)
        for row in range(end - each.outputs, end)
    ]
    return Step(
        np.array(token_ids, np.int32),
        positions,
        slots.astype(np.int32),
        np.array(outputs, np.int32),
        pages(0, decodes),
        pages(decodes, len(work)),
        spans,
    )
