"""The order of 4-bit codes in which Hopper's threads unpack them with the fewest instructions."""

import torch

from turnout.dispatch.layout import Layout
from turnout.ops.quantized_linear.format import QuantizedWeight
from turnout.ops.quantized_linear.op import QuantizedLinearSpec

BLOCK_INPUTS = 32  # Codes move only within this many inputs of a row.
_CHUNK_BYTES = 1 << 24  # repacked at one time


def _arrange(spec: QuantizedLinearSpec, weight: QuantizedWeight) -> tuple[QuantizedWeight]:
    """Permutes the codes in place, so that each 32-bit word holds four pairs of one thread.

    Of a block's 16 pairs of neighbours, word i gets pairs i, i + 4, i + 8 and i + 12. The first
    codes of those pairs fill its low half, and the second codes its high half.
    """
    for chunk in weight.codes.view(-1).split(_CHUNK_BYTES):
        by_word = chunk.view(-1, 4, 4).transpose(1, 2)  # Each byte is a pair.
        nibbles = torch.cat([by_word & 15, by_word >> 4], dim=2)
        packed = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
        chunk.copy_(packed.flatten())
    return (weight,)


INTERLEAVED = Layout(name="hopper", arrange=_arrange)
