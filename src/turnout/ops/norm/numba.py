"""RMSNorm and LayerNorm on a CPU, with the residual."""

from typing import NamedTuple

import torch

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.cpu.launch import address, by_rows, launcher, numba_kernel
from turnout.ops.launch import FLOATS
from turnout.ops.norm.op import NORM, NormSpec, check_arguments
from turnout.platforms.device import Device


class Job(NamedTuple):
    """The arguments of a launch. Tensors are addresses, or 0 if they are absent."""

    x: int
    weight: int
    bias: int  # LayerNorm has one
    residual: int
    out: int
    tokens: int
    rows: int  # in a task
    size: int
    eps: float
    weight_offset: float


def build(spec: NormSpec, device: Device) -> Function:
    launch = launcher("norm", spec.dtype)
    constants = (spec.size, spec.eps, float(spec.unit_offset))

    def norm(
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        check_arguments(spec, x, weight, bias, residual)
        tokens = x.shape[0]
        out = x.new_empty((tokens, spec.size))
        tasks, rows = by_rows(tokens, spec.size)
        addresses = map(address, Job._fields, (x, weight, bias, residual, out))
        launch(tasks, Job._make((*addresses, tokens, rows, *constants)))
        return out

    return norm


KERNEL = numba_kernel(
    op=NORM,
    build=build,
    handles=dict(dtype=FLOATS, size=ANY, eps=ANY, centered=ANY, unit_offset=ANY, residual=ANY),
)
