"""The op of RMSNorm and LayerNorm: its spec, reference and samples.

`norm(x, weight, bias=None, residual=None)` returns x [tokens, size], normalised.

Where the spec has a residual, x is first added to it in place, and that sum is what is normalised.
Where it has an output format, the result is `QuantizedActivations`.
"""

from dataclasses import dataclass
from typing import Any

import torch

from turnout.dispatch.op import Cost, Function, Op
from turnout.ops.launch import check_optional, check_tensor
from turnout.ops.quantize.format import ActivationFormat, expand_scales, quantize_activations
from turnout.ops.samples import with_outliers
from turnout.platforms.device import Device


@dataclass(frozen=True, kw_only=True)
class NormSpec:
    """The size and kind of a norm."""

    dtype: torch.dtype
    size: int
    eps: float
    centered: bool = False  # LayerNorm, with a bias; otherwise RMSNorm
    unit_offset: bool = False  # the factor is 1 + weight, added in float32
    residual: bool = False  # fusion
    output_format: ActivationFormat | None = None  # fusion


def _reference(spec: NormSpec, device: Device) -> Function:
    def norm(
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        residual: None = None,
    ) -> Any:
        values = x.float()
        if spec.centered:
            values = values - values.mean(-1, keepdim=True)
        factor = 1 + weight.float() if spec.unit_offset else weight
        scaled = values * torch.rsqrt(values.square().mean(-1, keepdim=True) + spec.eps) * factor
        return (scaled if bias is None else scaled + bias).to(x.dtype)

    return norm


def check_arguments(
    spec: NormSpec,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
) -> None:
    """Checks the arguments for a kernel that reads by address."""
    tokens = x.shape[0]
    check_tensor("x", x, spec.dtype, tokens, spec.size, contiguous_dims=2)
    check_tensor("weight", weight, spec.dtype, spec.size)
    check_optional(spec.centered, "bias", bias, spec.dtype, spec.size)
    check_optional(spec.residual, "residual", residual, spec.dtype, tokens, spec.size)


def _complete(spec: NormSpec, plain: Function) -> Function:
    """Returns `plain`, between the addition to the residual and the quantization in PyTorch."""

    def norm(
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
    ) -> Any:
        out = plain(x if residual is None else residual.add_(x), weight, bias)
        return quantize_activations(out, spec.output_format) if spec.output_format else out

    return norm


def _sample(spec: NormSpec, tokens: int, device: torch.device) -> tuple[Any, ...]:
    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=spec.dtype, device=device)

    bias = normal(spec.size) if spec.centered else None
    residual = normal(tokens, spec.size) if spec.residual else None
    x = normal(tokens, spec.size) + 0.5
    weight = (0 if spec.unit_offset else 1) + 0.2 * normal(spec.size)
    return x, weight, bias, residual


def _cost(spec: NormSpec, tokens: int) -> Cost:
    result_bytes = 1 if spec.output_format else spec.dtype.itemsize
    other_bytes = (3 if spec.residual else 1) * spec.dtype.itemsize
    return Cost(tokens * spec.size * (result_bytes + other_bytes))


NORM = Op(
    name="norm",
    spec=NormSpec,
    reference=_reference,
    sample=_sample,
    awkward=with_outliers(_sample),
    cost=_cost,
    expand_scales=lambda spec, scales: expand_scales(scales, spec.output_format, spec.size),
    fusions=("residual", "output_format"),
    complete=_complete,
)
