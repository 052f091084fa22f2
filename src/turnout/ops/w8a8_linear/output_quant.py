"""Quantizes a product's result: in the kernel's epilogue, or else in a second launch.

A scale depends on all the results that share it. No tile has all of a token's, and only the tallest
tiles have a whole group.
"""

from typing import Any

import torch

from turnout.dispatch.op import Function
from turnout.ops.quantize import triton as triton_quantize
from turnout.ops.quantize.format import (
    ACTIVATION_FORMATS,
    FP8_GROUPS,
    Activations,
    empty_activations,
)
from turnout.ops.quantize.op import QuantizeSpec
from turnout.ops.w8a8_linear.op import W8A8LinearSpec
from turnout.platforms.device import Device

OUTPUT_FORMATS = (None, *ACTIVATION_FORMATS)


def empty_result(
    spec: W8A8LinearSpec, tokens: int, fuses_quant: bool, device: torch.device
) -> tuple[Activations, torch.Tensor, torch.Tensor | None]:
    """Allocates a kernel's result, in FP8 groups if `fuses_quant` is set.

    Returns the result, and then the values or codes and the scales that the kernel writes.
    """
    if fuses_quant:
        result = empty_activations(FP8_GROUPS, tokens, spec.results, device)
        return result, result.codes.view(torch.uint8), result.scales
    values = torch.empty(tokens, spec.results, dtype=spec.dtype, device=device)
    return values, values, None


def with_output_quant(
    product: Function, spec: W8A8LinearSpec, device: Device, swiglu: bool = False
) -> Function:
    """Returns `product`, followed by a Triton launch if the spec has an output format.

    With `swiglu`, that launch applies the activation too.
    """
    if spec.output_format is None:
        return product
    quantize_spec = QuantizeSpec(
        dtype=spec.dtype, size=spec.results, output_format=spec.output_format
    )
    quantize = triton_quantize.build(quantize_spec, device, swiglu)

    def w8a8_linear(*arguments: Any) -> Any:
        return quantize(product(*arguments))

    return w8a8_linear
