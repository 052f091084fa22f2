"""`activation(gate_up)` takes [tokens, 2 * size], gate first, and returns silu(gate) * up."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import silu

from turnout.dispatch.device import Device
from turnout.dispatch.op import Cost, Function, Op
from turnout.ops.samples import with_outliers


@dataclass(frozen=True, kw_only=True)
class ActivationSpec:
    dtype: torch.dtype
    size: int


def _reference(spec: ActivationSpec, device: Device) -> Function:
    def activation(gate_up: torch.Tensor) -> torch.Tensor:
        return silu(gate_up[:, : spec.size]).mul_(gate_up[:, spec.size :])

    return activation


def _sample(spec: ActivationSpec, tokens: int, device: torch.device) -> tuple[Any, ...]:
    return (3 * torch.randn(tokens, 2 * spec.size, dtype=spec.dtype, device=device),)


def _cost(spec: ActivationSpec, tokens: int) -> Cost:
    return Cost(3 * tokens * spec.size * spec.dtype.itemsize)


ACTIVATION = Op(
    name="activation",
    spec=ActivationSpec,
    reference=_reference,
    sample=_sample,
    awkward=with_outliers(_sample),
    cost=_cost,
)
