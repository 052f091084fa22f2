"""MXFP4 as checkpoints store it.

A block is 32 E2M1 codes, low nibble first, with one power-of-two scale.
"""

from typing import NamedTuple

import torch

GROUP = 32  # weights in a block
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
VALUES = (*_MAGNITUDES, *(-value for value in _MAGNITUDES))  # by code
NAN_SCALE = 255  # any other byte stands for 2 ** (byte - 127)
# What each scale byte stands for. It is a table because not every device has this dtype.
POWERS = torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e8m0fnu).float()


class Projection(NamedTuple):
    """One linear layer of every expert."""

    blocks: torch.Tensor  # uint8 [experts, outputs, inputs / 32, 16]
    scales: torch.Tensor  # uint8 [experts, outputs, inputs / 32]
    bias: torch.Tensor  # [experts, outputs]


def unpack(blocks: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Returns blocks [..., groups, 16] times their scales as exact float32 [..., groups * 32]."""
    values = torch.tensor(VALUES, dtype=torch.float32, device=blocks.device)
    pairs = torch.cartesian_prod(values, values).flip(1)  # by byte
    weights = torch.nn.functional.embedding(blocks.int(), pairs).flatten(-2)
    factors = torch.nn.functional.embedding(scales.int(), POWERS.to(blocks.device)[:, None])
    return weights.mul_(factors).flatten(-2)
