"""PyTorch's own matrix product: cuBLAS on NVIDIA GPUs."""

import torch

from turnout.dispatch.kernel import ANY, Kernel
from turnout.dispatch.op import Function
from turnout.ops.launch import FLOATS
from turnout.ops.linear.op import LINEAR, LinearSpec
from turnout.platforms.device import Device

# The values of a 16-bit weight that are widened at one time. PyTorch's product rearranges x for
# each chunk, so chunks should be large, but from 32 MiB glibc takes fresh pages for each.
_WIDENED_VALUES = 7 << 20


def build(spec: LinearSpec, device: Device) -> Function:
    def linear(
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        residual: None = None,
    ) -> torch.Tensor:
        return torch.nn.functional.linear(x, weight, bias)

    def widening_linear(
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        residual: None = None,
    ) -> torch.Tensor:
        rows = min(max(_WIDENED_VALUES // spec.inputs, 1), spec.outputs)
        out = x.new_empty(x.shape[0], spec.outputs)
        buffer = x.new_empty(rows, spec.inputs)
        for chunk, columns in zip(weight.split(rows), out.split(rows, dim=1), strict=True):
            torch.mm(x, buffer[: len(chunk)].copy_(chunk).T, out=columns)
        return out if bias is None else out.add_(bias)

    return widening_linear if spec.weight_dtype else linear


KERNEL = Kernel(
    op=LINEAR,
    provider="torch",
    build=build,
    platforms=ANY,
    handles=dict(
        dtype=FLOATS,
        outputs=ANY,
        inputs=ANY,
        weight_dtype=(None, torch.bfloat16, torch.float16),
        bias=ANY,
    ),
)
