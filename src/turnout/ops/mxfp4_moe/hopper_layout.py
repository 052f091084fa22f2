"""MXFP4 rearranged so that a thread reads whole words of the very operands that it gives a tensor core.

Outputs are cut into panels, each contiguous so that a tile's reads are long runs, and panels into slabs of 16 rows.
A panel's blocks are [group, slab, pair of rows, 16 words of 16 bits], and its scales are [group, row].

- Word j holds weights j and j + 16 of both rows, so a gate and its up projection end in one thread.
- A shift and a mask drop each weight's bits into a bfloat16, whose value is then the weight's times 2 ** -126. That
  needs no table, and no special case for 0.5.
- One multiplication applies the scale and undoes that factor, all but 2 ** -HEADROOM, so the multiplier is finite.
"""

import itertools

import torch

from turnout.dispatch.layout import Layout
from turnout.ops.mxfp4_moe.format import Projection

HEADROOM = 16
SCALES = range(
    2 + HEADROOM, 129 + HEADROOM
)  # the bytes at which every weight is then a normal bfloat16
_PLACES = (
    (6, 7, 8, 15),
    (3, 4, 5, 12),
    (0, 1, 2, 9),
    (14, 10, 11, 13),
)  # of each weight's four bits, lowest first


def panel_slabs(outputs: int) -> int:
    """As many as divide the outputs, up to a tile's worth."""
    return min(outputs & -outputs, 128) // 16


def _objection(projection: Projection) -> str | None:
    blocks, scales, _ = projection
    lowest, highest = map(int, scales.aminmax())
    if lowest < SCALES.start:  # quantizers give a block of zeros the least scale, which is harmless
        used = (
            each[scale < SCALES.start].bitwise_and(0x77).any()
            for each, scale in zip(blocks, scales, strict=True)
        )
        lowest = lowest if any(used) else SCALES.start
    if lowest < SCALES.start or highest >= SCALES.stop:
        return f"its scales lie outside 2^{SCALES[0] - 127} to 2^{SCALES[-1] - 127}"
    return None


def _arrange(projection: Projection) -> Projection:
    """In place and one expert at a time, so that it needs little memory beside them."""
    experts, outputs, groups = projection.scales.shape
    panel = panel_slabs(outputs)
    # [expert, panel, slab, pair of rows, which row, group, half of the block, byte]
    blocks = projection.blocks.view(experts, -1, panel, 8, 2, groups, 2, 8)
    scales = projection.scales.view(experts, -1, panel * 16, groups)
    codes = [
        [sum((code >> bit & 1) << place for bit, place in enumerate(each)) for code in range(16)]
        for each in _PLACES
    ]
    # For each of a word's places and each byte of the checkpoint: its two weights, in two neighbouring words.
    pairs = [[[each[byte & 15], each[byte >> 4]] for byte in range(256)] for each in codes]
    tables = torch.tensor(pairs, dtype=torch.uint16).view(torch.int32)[..., 0].to(blocks.device)
    for panels, their_scales in zip(blocks, scales, strict=True):
        words = tables.new_zeros(len(panels), groups, panel, 8, 8)
        for table, (row, half) in zip(tables, itertools.product((0, 1), (0, 1)), strict=True):
            words |= table[panels[:, :, :, row, :, half].movedim(3, 1).int()]
        panels.view(torch.int32).view(words.shape).copy_(words)
        their_scales.view(-1, groups, panel * 16).copy_(their_scales.transpose(1, 2).clone())
    return projection


LAYOUT = Layout(
    name="Hopper",
    objection=_objection,
    arrange=lambda spec, *weights: tuple(map(_arrange, weights)),
)
