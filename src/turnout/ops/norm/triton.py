"""The residual addition and the norm in one Triton launch."""

import torch

from turnout.dispatch.device import Device
from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.launch import FLOATS, Next, expect, expect_if, options, power_of_two, triton_kernel
from turnout.ops.norm.op import NORM, NormSpec


def build(spec: NormSpec, device: Device) -> Function:
    from turnout.ops.norm.triton_code import norm_kernel

    width = power_of_two(spec.size)
    launch = options(device.platform, Next.AT_ONCE, warps=min(max(width // 512, 1), 16))

    def norm(
        x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        tokens = x.shape[0]
        expect("x", x, spec.dtype, tokens, spec.size, dense=2)
        expect("weight", weight, spec.dtype, spec.size)
        expect_if(spec.centered, "bias", bias, spec.dtype, spec.size)
        expect_if(spec.residual, "residual", residual, spec.dtype, tokens, spec.size)
        out = torch.empty_like(x)
        norm_kernel[(tokens,)](x, weight, bias, residual, out, spec.size, spec.eps, width, **launch)
        return out

    return norm


KERNEL = triton_kernel(
    op=NORM,
    build=build,
    handles=dict(dtype=FLOATS, size=range(1, 32769), eps=ANY, centered=ANY, residual=ANY),  # a row fits in registers
)
