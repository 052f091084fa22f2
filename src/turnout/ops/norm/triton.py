"""The residual addition and the norm in one Triton launch."""

import torch

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.launch import FLOATS, Next, next_power_of_two, options, triton_kernel
from turnout.ops.norm.op import NORM, NormSpec, check_arguments
from turnout.platforms.device import Device


def build(spec: NormSpec, device: Device) -> Function:
    from turnout.ops.norm.triton_code import norm_kernel

    width = next_power_of_two(spec.size)
    launch_options = options(device.platform, Next.AT_ONCE, warps=min(max(width // 512, 1), 16))

    def norm(
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        check_arguments(spec, x, weight, bias, residual)
        tokens = x.shape[0]
        out = torch.empty_like(x)
        norm_kernel[(tokens,)](
            x, weight, bias, residual, out, spec.size, spec.eps, width, **launch_options
        )
        return out

    return norm


KERNEL = triton_kernel(
    op=NORM,
    build=build,
    # A row must fit in registers.
    handles=dict(dtype=FLOATS, size=range(1, 32769), eps=ANY, centered=ANY, residual=ANY),
)
