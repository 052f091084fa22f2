"""Random quantized weights, for benchmarks."""

from collections.abc import Sequence

import torch

from turnout.layers.quantization.scheme import Scheme
from turnout.ops.quantize.format import MAX_CODES
from turnout.ops.quantized_linear.format import CODE_DTYPES, INT4_ZERO, QuantizedWeight

WEIGHT_DEVIATION = 0.01  # of every random weight, also after dequantizing
# 8-bit codes are normal, with their largest at about four deviations. 4-bit codes are uniform.
_CODE_DEVIATIONS = {"fp8": 100.0, "int8": 32.0, "int4": 4.64, "fp4": 2.93}


def random_weight(
    scheme: Scheme, shape: Sequence[int], generator: torch.Generator
) -> QuantizedWeight:
    """Returns a weight with random codes, and scales that give it the stated deviation.

    `shape` is [outputs, inputs], or [experts, outputs, inputs].
    """
    *stack, outputs, inputs = shape
    device = generator.device
    weight_type = scheme.weight_type
    deviation = _CODE_DEVIATIONS[weight_type]
    if weight_type == "fp8" or weight_type == "int8":
        values = torch.empty(shape, dtype=torch.float32, device=device)
        values.normal_(std=deviation, generator=generator)
        values.clamp_(-MAX_CODES[weight_type], MAX_CODES[weight_type])
        codes = (values if weight_type == "fp8" else values.round_()).to(CODE_DTYPES[weight_type])
    else:
        codes = torch.empty(*stack, outputs, inputs // 2, dtype=torch.uint8, device=device)
        codes.random_(256, generator=generator)

    by_group = (*stack, scheme.groups(inputs), outputs)
    scales = torch.full(by_group, WEIGHT_DEVIATION / deviation, dtype=torch.float32, device=device)
    if weight_type == "fp4":
        ones = torch.ones_like(scales).to(scheme.scale_dtype)
        return QuantizedWeight(codes, ones, global_scales=scales[..., 0, :])
    if not scheme.zero_points:
        return QuantizedWeight(codes, scales)
    zero_points = torch.empty(by_group, dtype=torch.uint8, device=device)
    zero_points.random_(INT4_ZERO - 1, INT4_ZERO + 1, generator=generator)
    return QuantizedWeight(codes, scales, zero_points)
