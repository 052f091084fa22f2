"""PyTorch's own matrix product: cuBLAS on NVIDIA GPUs."""

import torch

from turnout.dispatch.device import Device
from turnout.dispatch.kernel import ANY, Kernel
from turnout.dispatch.op import Function
from turnout.ops.launch import FLOATS
from turnout.ops.linear.op import LINEAR, LinearSpec


def build(spec: LinearSpec, device: Device) -> Function:
    def linear(
        x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, residual: None = None
    ) -> torch.Tensor:
        return torch.nn.functional.linear(x, weight, bias)

    return linear


KERNEL = Kernel(
    op=LINEAR,
    provider="torch",
    build=build,
    platforms=ANY,
    handles=dict(dtype=FLOATS, outputs=ANY, inputs=ANY, bias=ANY),
)
