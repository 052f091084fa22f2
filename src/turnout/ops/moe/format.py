"""The weights of one projection of every expert, in each format."""

from typing import Literal, NamedTuple

import torch

from turnout.ops.mxfp4_moe import format as mxfp4
from turnout.ops.quantized_linear.format import WEIGHT_TYPES, QuantizedWeight, WeightType
from turnout.ops.quantized_linear.format import dequantize as dequantize_linear

# None stands for a weight that is not quantized.
ExpertWeightType = WeightType | Literal["mxfp4"] | None
EXPERT_WEIGHT_TYPES: tuple[ExpertWeightType, ...] = (None, *WEIGHT_TYPES, "mxfp4")


class ExpertWeights(NamedTuple):
    """The tensors of one projection. Each is contiguous, and its first dimension is the experts.

    A quantized expert's first four tensors are those of a `QuantizedWeight`. MXFP4 keeps the
    checkpoint's order instead, so its scales are uint8 [experts, outputs, groups].
    """

    weight: torch.Tensor  # [experts, outputs, inputs], or inputs / 2 with 4 bits
    scales: torch.Tensor | None = None  # [experts, groups, outputs]
    zero_points: torch.Tensor | None = None  # uint8 [experts, groups, outputs]
    global_scales: torch.Tensor | None = None  # float32 [experts, outputs]
    bias: torch.Tensor | None = None  # [experts, outputs]

    def quantized(self, expert: int | slice) -> QuantizedWeight:
        """Returns views of one expert's quantized weight, or of a run of experts' weights."""
        assert self.scales is not None
        return QuantizedWeight(
            codes=self.weight[expert],
            scales=self.scales[expert],
            zero_points=None if self.zero_points is None else self.zero_points[expert],
            global_scales=None if self.global_scales is None else self.global_scales[expert],
        )


def dequantize(
    weights: ExpertWeights,
    weight_type: ExpertWeightType,
    group_size: int | None,
    expert: int,
    rows: slice = slice(None),
) -> torch.Tensor:
    """Returns some rows of one expert's weight, as float32 [rows, inputs]."""
    if weight_type is None:
        return weights.weight[expert, rows].float()
    if weight_type == "mxfp4":
        assert weights.scales is not None
        blocks = weights.weight[expert, rows].unflatten(1, (-1, mxfp4.GROUP // 2))
        return mxfp4.unpack(blocks, weights.scales[expert, rows])
    return dequantize_linear(weights.quantized(expert).rows(rows), weight_type, group_size)
