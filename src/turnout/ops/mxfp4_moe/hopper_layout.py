"""MXFP4 rearranged so that a thread reads, as whole words, its operands for a tensor core.

Outputs are cut into panels, each contiguous so that a tile's reads are long runs, and panels into
slabs of 16 rows. A panel's blocks are [group, slab, pair of rows, 16 words of 16 bits], and its
scales are [group, row].

- Word j holds weights j and j + 16 of both rows, so a gate and its up projection end in one thread.
- A shift and a mask drop each weight's bits into a bfloat16, whose value is then the weight's times
  2 ** -126. That needs no table, and no special case for 0.5.
- One multiplication applies the scale and undoes that factor, all but 2 ** -HEADROOM, so the
  multiplier is finite.
"""

import itertools

import torch

from turnout.dispatch.layout import Layout
from turnout.ops.mxfp4_moe.format import Projection

HEADROOM = 16
# The scale bytes at which every weight is then a normal bfloat16.
SCALES = range(2 + HEADROOM, 129 + HEADROOM)
# Where the bits of each of a word's four weights go, lowest bit first.
_BIT_POSITIONS = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (14, 10, 11, 13))


def panel_slabs(outputs: int) -> int:
    """Returns the slabs in a panel: as many as divide the outputs, up to a tile's worth."""
    return min(outputs & -outputs, 128) // 16


def _objection(projection: Projection) -> str | None:
    """Returns why the layout cannot hold this projection, or None if it can."""
    blocks, scales, _ = projection
    lowest, highest = map(int, scales.aminmax())
    if lowest < SCALES.start:
        # Quantizers give a block of zeros the lowest scale, which is harmless.
        any_nonzero = any(
            expert_blocks[expert_scales < SCALES.start].bitwise_and(0x77).any()
            for expert_blocks, expert_scales in zip(blocks, scales, strict=True)
        )
        if not any_nonzero:
            lowest = SCALES.start
    if lowest < SCALES.start or highest >= SCALES.stop:
        return f"its scales lie outside 2^{SCALES[0] - 127} to 2^{SCALES[-1] - 127}"
    return None


def _byte_tables() -> torch.Tensor:
    """Returns int32 [4, 256]: a checkpoint byte's two weights, in two neighbouring words.

    There is one table for each of the four positions that a weight can have in a word.
    """
    tables = []
    for positions in _BIT_POSITIONS:
        words = [
            sum((code >> bit & 1) << position for bit, position in enumerate(positions))
            for code in range(16)
        ]
        tables.append([[words[byte & 15], words[byte >> 4]] for byte in range(256)])
    return torch.tensor(tables, dtype=torch.uint16).view(torch.int32)[..., 0]


def _arrange(projection: Projection) -> Projection:
    """Rearranges a projection in place, one expert at a time, so that it needs little memory."""
    experts, outputs, groups = projection.scales.shape
    panel = panel_slabs(outputs)
    # [expert, panel, slab, pair of rows, which row, group, half of the block, byte]
    blocks = projection.blocks.view(experts, -1, panel, 8, 2, groups, 2, 8)
    scales = projection.scales.view(experts, -1, panel * 16, groups)
    tables = _byte_tables().to(blocks.device)
    for panels, expert_scales in zip(blocks, scales, strict=True):
        words = tables.new_zeros(len(panels), groups, panel, 8, 8)
        for table, (row, half) in zip(tables, itertools.product((0, 1), (0, 1)), strict=True):
            words |= table[panels[:, :, :, row, :, half].movedim(3, 1).int()]
        panels.view(torch.int32).view(words.shape).copy_(words)
        expert_scales.view(-1, groups, panel * 16).copy_(expert_scales.transpose(1, 2).clone())
    return projection


LAYOUT = Layout(
    name="Hopper",
    objection=_objection,
    arrange=lambda spec, *weights: tuple(map(_arrange, weights)),
)
