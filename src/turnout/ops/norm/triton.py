"""The residual addition, the norm and the quantization to 8 bits in one Triton launch."""

import torch

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.launch import FLOATS, Next, next_power_of_two, options, triton_kernel
from turnout.ops.norm.op import NORM, NormSpec, check_arguments
from turnout.ops.quantize.format import ACTIVATION_FORMATS, QuantizedActivations, empty_activations
from turnout.platforms.device import Device


def build(spec: NormSpec, device: Device) -> Function:
    from turnout.ops.norm.triton_code import norm_kernel
    from turnout.ops.quantize.triton_code import QuantConfig

    width = next_power_of_two(spec.size)
    form = spec.output_format
    quant = form and QuantConfig(form.code_type, spec.size, min(form.group_size or width, width))
    constants = (spec.size, spec.eps, spec.unit_offset, width, quant)
    launch_options = options(device.platform, Next.AT_ONCE, warps=min(max(width // 512, 1), 16))

    def norm(
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor | QuantizedActivations:
        check_arguments(spec, x, weight, bias, residual)
        tokens = x.shape[0]
        launch = norm_kernel[(tokens,)]
        if form is None:
            out = torch.empty_like(x)
            launch(x, weight, bias, residual, out, None, *constants, **launch_options)
            return out
        quantized = empty_activations(form, tokens, spec.size, x.device)
        codes = quantized.codes.view(torch.uint8)
        launch(x, weight, bias, residual, codes, quantized.scales, *constants, **launch_options)
        return quantized

    return norm


KERNEL = triton_kernel(
    op=NORM,
    build=build,
    # A row must fit in registers.
    handles=dict(
        dtype=FLOATS,
        size=range(1, 32769),
        eps=ANY,
        centered=ANY,
        unit_offset=ANY,
        residual=ANY,
        output_format=(None, *ACTIVATION_FORMATS),
    ),
)
