"""The residual addition and the norm in one Triton launch."""

import torch

from turnout.dispatch.device import Device
from turnout.dispatch.kernel import ANY, Kernel
from turnout.dispatch.op import Function
from turnout.ops.launch import FLOATS, GPUS, TRITON, expect, options, power_of_two
from turnout.ops.norm.op import NORM, NormSpec


def build(spec: NormSpec, device: Device) -> Function:
    from turnout.ops.norm.triton_code import norm_kernel

    width = power_of_two(spec.size)
    launch = options(warps=min(max(width // 512, 1), 16))

    def norm(
        x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        tokens = x.shape[0]
        expect("x", x, spec.dtype, tokens, spec.size, dense=2)
        expect("weight", weight, spec.dtype, spec.size)
        if (bias is not None) != spec.centered or (residual is not None) != spec.residual:
            raise ValueError("bias and residual must be given exactly where the spec asks for them")
        if bias is not None:
            expect("bias", bias, spec.dtype, spec.size)
        if residual is not None:
            expect("residual", residual, spec.dtype, tokens, spec.size, dense=2)
        out = torch.empty_like(x)
        norm_kernel[(tokens,)](x, weight, bias, residual, out, spec.size, spec.eps, width, **launch)
        return out

    return norm


KERNEL = Kernel(
    op=NORM,
    provider="triton",
    build=build,
    platforms=GPUS,
    requires=TRITON,
    priority=10,
    handles=dict(dtype=FLOATS, size=range(1, 32769), eps=ANY, centered=ANY, residual=ANY),  # a row fits in registers
)
