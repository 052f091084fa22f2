"""PyTorch's product, and then SwiGLU in one Triton launch where PyTorch would take two."""

from typing import Any

import torch

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.launch import FLOATS, Next, ceil_div, options, triton_kernel
from turnout.ops.linear import torch as plain
from turnout.ops.linear.op import LINEAR, LinearSpec
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform

TILE = 1024  # with four warps, one 16-byte load of 16-bit values for each thread


def with_swiglu(product: Function, results: int, platform: Platform) -> Function:
    """Returns a linear layer's product, followed by SwiGLU."""
    from turnout.ops.linear.triton_code import swiglu_kernel

    launch_options = options(platform, Next.AT_ONCE)

    def linear(
        x: torch.Tensor,
        weight: Any,
        bias: torch.Tensor | None = None,
        residual: None = None,
    ) -> torch.Tensor:
        gate_up = product(x, weight, bias)
        out = x.new_empty(x.shape[0], results)
        programs = x.shape[0] * ceil_div(results, TILE)
        swiglu_kernel[(programs,)](gate_up, out, results, TILE, **launch_options)
        return out

    return linear


def build(spec: LinearSpec, device: Device) -> Function:
    return with_swiglu(plain.build(spec, device), spec.results, device.platform)


KERNEL = triton_kernel(
    op=LINEAR,
    provider="torch_triton",
    build=build,
    priority=5,
    variants=lambda spec, platform: (2,),
    handles=dict(
        dtype=FLOATS,
        outputs=ANY,
        inputs=ANY,
        weight_dtype=(None, *FLOATS[:2]),
        bias=ANY,
        activation=("swiglu",),
    ),
)
