"""`quantize` in one Triton launch, which can also apply SwiGLU first."""

import torch

from turnout.dispatch.op import Function
from turnout.ops.launch import (
    FLOATS,
    Next,
    ceil_div,
    check_tensor,
    next_power_of_two,
    options,
    triton_kernel,
)
from turnout.ops.quantize.format import (
    ACTIVATION_FORMATS,
    QuantizedActivations,
    empty_activations,
)
from turnout.ops.quantize.op import QUANTIZE, QuantizeSpec
from turnout.platforms.device import Device

SIZES = range(1, 65537)  # a row with one scale is held by one program
_TILE = 2048  # values of a row with many scales


def build(spec: QuantizeSpec, device: Device, swiglu: bool = False) -> Function:
    """Returns `quantize`. With `swiglu`, it takes gates and up projections, side by side."""
    from turnout.ops.quantize.triton_code import QuantConfig, quantize_kernel

    form = spec.output_format
    width = _TILE if form.group_size else next_power_of_two(spec.size)
    quant = QuantConfig(form.code_type, spec.size, form.group_size or width)
    num_inputs = 2 * spec.size if swiglu else spec.size
    launch_options = options(device.platform, Next.AT_ONCE, warps=min(max(width // 1024, 4), 16))

    def quantize(x: torch.Tensor) -> QuantizedActivations:
        tokens = x.shape[0]
        check_tensor("x", x, spec.dtype, tokens, num_inputs, contiguous_dims=2)
        out = empty_activations(form, tokens, spec.size, x.device)
        quantize_kernel[tokens, ceil_div(spec.size, width)](
            x, out.codes.view(torch.uint8), out.scales, quant, width, swiglu, **launch_options
        )
        return out

    return quantize


KERNEL = triton_kernel(
    op=QUANTIZE,
    build=build,
    handles=dict(dtype=FLOATS, size=SIZES, output_format=ACTIVATION_FORMATS),
)
