"""The canonical form of a quantized weight, which every checkpoint format is converted to.

    weight[n, k] = (code[n, k] - zero_point[g, n]) * scale[g, n] * global_scale[n]

Here g is k // group_size, and the last group may be short. Every output has scales of its own. A
checkpoint's scale for a whole tensor or block is repeated, which is exact, and lets layers be
merged and sharded at any row.
"""

from typing import Literal, NamedTuple

import torch

# fp8 is E4M3 and fp4 is E2M1. int8 is signed, and int4 is unsigned.
WeightType = Literal["fp8", "int8", "int4", "fp4"]
WEIGHT_TYPES: tuple[WeightType, ...] = ("fp8", "int8", "int4", "fp4")
CODE_DTYPES = {
    "fp8": torch.float8_e4m3fn,
    "int8": torch.int8,
    "int4": torch.uint8,
    "fp4": torch.uint8,
}
CODES_PER_BYTE = {"fp8": 1, "int8": 1, "int4": 2, "fp4": 2}
FP8_MAX = 448.0
INT4_ZERO = 8  # the zero point of symmetric int4


class QuantizedWeight(NamedTuple):
    """The tensors of one quantized weight. Each is contiguous."""

    # [outputs, inputs]. With 4 bits it is [outputs, inputs / 2], low nibble first.
    # No code is NaN.
    codes: torch.Tensor
    scales: torch.Tensor  # [groups, outputs], in a float dtype that holds the checkpoint's exactly
    zero_points: torch.Tensor | None = None  # uint8 [groups, outputs], for asymmetric int4
    global_scales: torch.Tensor | None = None  # float32 [outputs], for fp4

    def rows(self, rows: slice) -> "QuantizedWeight":
        """Returns views of some outputs' part of the tensors, which may be stacks of experts."""
        return QuantizedWeight(
            codes=self.codes[..., rows, :],
            scales=self.scales[..., rows],
            zero_points=None if self.zero_points is None else self.zero_points[..., rows],
            global_scales=None if self.global_scales is None else self.global_scales[..., rows],
        )


def dequantize(
    weight: QuantizedWeight, weight_type: WeightType, group_size: int | None
) -> torch.Tensor:
    """Returns the weight as float32 [outputs, inputs]. With no `group_size`, a row is one group."""
    values = _decode(weight.codes, weight_type)
    num_inputs = values.shape[1]

    def for_each_input(by_group: torch.Tensor) -> torch.Tensor:
        by_row = by_group.float().T
        if group_size is None:
            return by_row
        return by_row.repeat_interleave(group_size, dim=1)[:, :num_inputs]

    if weight.zero_points is not None:
        values -= for_each_input(weight.zero_points)
    elif weight_type == "int4":
        values -= INT4_ZERO
    values *= for_each_input(weight.scales)
    if weight.global_scales is not None:
        values *= weight.global_scales[:, None]
    return values


def _decode(codes: torch.Tensor, weight_type: WeightType) -> torch.Tensor:
    """Returns the numbers that the codes stand for, as float32 [outputs, inputs]."""
    if CODES_PER_BYTE[weight_type] == 1:
        return codes.float()
    nibbles = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)
    if weight_type == "int4":
        return nibbles.float()
    # The values are computed, because a table on the host could not be read in a CUDA graph.
    # E2M1's bits, on either side of a float16's binary point, give the value times 2**-14.
    bits = nibbles.to(torch.int16)
    half = (bits & 7) << 9 | (bits & 8) << 12
    return half.view(torch.float16).float() * 2.0**14
