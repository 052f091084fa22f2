"""Adds the rounding of its result to a product that cannot do that itself.

A scale depends on all the results that share it. No tile has all of a token's, and only the tallest
tiles have a whole group.
"""

from typing import Any

from turnout.dispatch.op import Function
from turnout.ops.quantize import triton as triton_quantize
from turnout.ops.quantize.format import ACTIVATION_FORMATS
from turnout.ops.quantize.op import QuantizeSpec
from turnout.ops.w8a8_linear.op import W8A8LinearSpec
from turnout.platforms.device import Device

OUTPUT_FORMATS = (None, *ACTIVATION_FORMATS)


def with_rounding(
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
