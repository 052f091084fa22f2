"""The op that quantizes activations to 8 bits: its spec, reference and samples.

`quantize(x)` returns x [tokens, size] as `QuantizedActivations`. It is for activations that come
from an op which cannot quantize them itself.
"""

from dataclasses import dataclass
from typing import Any

import torch

from turnout.dispatch.op import Cost, Function, Op
from turnout.ops.quantize.format import ActivationFormat, expand_scales, quantize_activations
from turnout.ops.samples import add_outliers
from turnout.platforms.device import Device


@dataclass(frozen=True, kw_only=True)
class QuantizeSpec:
    """The size of a token's activations, and the format that they are quantized to."""

    dtype: torch.dtype
    size: int
    output_format: ActivationFormat


def awkward_activations(spec: QuantizeSpec, tokens: int, device: torch.device) -> torch.Tensor:
    """Returns activations with outliers, and with rows of zeros like a CUDA graph's padding."""
    x = torch.randn(tokens, spec.size, dtype=spec.dtype, device=device)
    add_outliers(x)
    x[3::16] = 0
    return x


def _reference(spec: QuantizeSpec, device: Device) -> Function:
    return lambda x: quantize_activations(x, spec.output_format)


def _sample(spec: QuantizeSpec, tokens: int, device: torch.device) -> tuple[Any, ...]:
    return (torch.randn(tokens, spec.size, dtype=spec.dtype, device=device),)


def _cost(spec: QuantizeSpec, tokens: int) -> Cost:
    return Cost(tokens * spec.size * (spec.dtype.itemsize + 1))


QUANTIZE = Op(
    name="quantize",
    spec=QuantizeSpec,
    reference=_reference,
    sample=_sample,
    awkward=lambda spec, tokens, device: (awkward_activations(spec, tokens, device),),
    cost=_cost,
    expand_scales=lambda spec, scales: expand_scales(scales, spec.output_format, spec.size),
)
