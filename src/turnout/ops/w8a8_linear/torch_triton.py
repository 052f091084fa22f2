"""PyTorch's FP8 product, followed by SwiGLU and output quantization in one Triton launch."""

from typing import Any

import torch

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.launch import FLOATS, triton_kernel
from turnout.ops.quantized_linear.format import QuantizedWeight
from turnout.ops.w8a8_linear.op import W8A8_LINEAR, W8A8_TOKENS, W8A8LinearSpec
from turnout.ops.w8a8_linear.output_quant import OUTPUT_FORMATS, with_output_quant
from turnout.platforms.device import Device


def build(spec: W8A8LinearSpec, device: Device) -> Function:
    def product(
        codes: torch.Tensor,
        scales: torch.Tensor,
        weight: QuantizedWeight,
        bias: torch.Tensor | None = None,
        residual: None = None,
    ) -> Any:
        token_scales = scales.view(-1, 1)
        return torch._scaled_mm(
            codes, weight.codes.T, token_scales, weight.scales.float(), bias, out_dtype=spec.dtype
        )

    if spec.output_format:
        return with_output_quant(product, spec, device, swiglu=spec.activation == "swiglu")
    return W8A8_LINEAR.complete(spec, product)


_ALIGNED = range(16, 1 << 24, 16)
KERNEL = triton_kernel(
    op=W8A8_LINEAR,
    provider="torch_triton",
    build=build,
    platforms=("cuda",),
    archs=("sm_89", "sm_90", "sm_100", "sm_120"),
    tokens=W8A8_TOKENS,
    priority=15,
    variants=lambda spec, platform: (W8A8_TOKENS.start,),
    handles=dict(
        dtype=(torch.bfloat16,),
        outputs=_ALIGNED,
        inputs=_ALIGNED,
        weight_type=("fp8",),
        scale_dtype=FLOATS,
        block_scales=ANY,
        bias=ANY,
        activation=(None, "swiglu"),
        output_format=OUTPUT_FORMATS,
    ),
)
