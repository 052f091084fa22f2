"""The op of a linear layer with quantized weights: its spec, reference and samples.

`quantized_linear(x, weight, bias=None, residual=None)` is `linear` on the dequantized weight, which
is given as a `QuantizedWeight`. x is not quantized.
"""

from dataclasses import dataclass
from typing import Any

import torch

from turnout.dispatch.op import Cost, Function, Op
from turnout.ops.launch import ceil_div, check_optional, check_tensor
from turnout.ops.linear.op import add_fusions
from turnout.ops.quantized_linear.format import (
    CODE_DTYPES,
    CODES_PER_BYTE,
    QuantizedWeight,
    WeightType,
    dequantize,
)
from turnout.ops.samples import random_weight, with_outliers
from turnout.platforms.device import Device

SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn)
_DEQUANTIZED_VALUES = 1 << 24  # of the weight, at one time
_CODE_DEVIATIONS = {"fp8": 100.0, "int8": 74.0, "int4": 4.6, "fp4": 2.9}  # in a sample


@dataclass(frozen=True, kw_only=True)
class QuantizedLinearSpec:
    """The shape, weight format and fusions of a linear layer with quantized weights."""

    dtype: torch.dtype
    outputs: int
    inputs: int
    weight_type: WeightType
    group_size: int | None = None  # the inputs that share a scale; None for all of them
    scale_dtype: torch.dtype = torch.float32
    zero_points: bool = False  # int4 only
    # `w8a8_linear` reads the same weight for larger batches, so it cannot be repacked.
    shared_weight: bool = False
    bias: bool = False
    activation: str | None = None  # fusion: "gelu", "gelu_tanh" or "swiglu"
    residual: bool = False  # fusion

    @property
    def results(self) -> int:
        """The number of values that the layer gives for each token."""
        return self.outputs // 2 if self.activation == "swiglu" else self.outputs

    @property
    def groups(self) -> int:
        """The number of scales that each output has."""
        return ceil_div(self.inputs, self.group_size) if self.group_size else 1

    @property
    def row_bytes(self) -> int:
        """The size of one output's codes."""
        return self.inputs // CODES_PER_BYTE[self.weight_type]

    @property
    def weight_bytes(self) -> int:
        """The size of all the weight's tensors."""
        group_bytes = self.scale_dtype.itemsize + self.zero_points
        global_scale_bytes = 4 if self.weight_type == "fp4" else 0
        return self.outputs * (self.row_bytes + self.groups * group_bytes + global_scale_bytes)


def empty_weight(spec: QuantizedLinearSpec, device: torch.device) -> QuantizedWeight:
    """Allocates the tensors of a weight."""

    def empty(dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    return QuantizedWeight(
        codes=empty(CODE_DTYPES[spec.weight_type], spec.outputs, spec.row_bytes),
        scales=empty(spec.scale_dtype, spec.groups, spec.outputs),
        zero_points=empty(torch.uint8, spec.groups, spec.outputs) if spec.zero_points else None,
        global_scales=empty(torch.float32, spec.outputs) if spec.weight_type == "fp4" else None,
    )


def check_weight(spec: QuantizedLinearSpec, weight: QuantizedWeight) -> None:
    """Raises ValueError for a weight that a kernel would misread."""
    code_dtype = CODE_DTYPES[spec.weight_type]
    by_group = (spec.groups, spec.outputs)
    is_fp4 = spec.weight_type == "fp4"
    check_tensor("codes", weight.codes, code_dtype, spec.outputs, spec.row_bytes, contiguous_dims=2)
    check_tensor("scales", weight.scales, spec.scale_dtype, *by_group, contiguous_dims=2)
    check_optional(spec.zero_points, "zero_points", weight.zero_points, torch.uint8, *by_group)
    check_optional(is_fp4, "global_scales", weight.global_scales, torch.float32, spec.outputs)


def check_arguments(
    spec: QuantizedLinearSpec,
    x: torch.Tensor,
    weight: QuantizedWeight,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
) -> None:
    """Checks the arguments for a kernel that takes every tensor as contiguous."""
    check_tensor("x", x, spec.dtype, x.shape[0], spec.inputs, contiguous_dims=2)
    check_weight(spec, weight)
    check_optional(spec.bias, "bias", bias, spec.dtype, spec.outputs)
    check_optional(spec.residual, "residual", residual, spec.dtype, x.shape[0], spec.results)


def _reference(spec: QuantizedLinearSpec, device: Device) -> Function:
    chunk_rows = max(_DEQUANTIZED_VALUES // spec.inputs, 1)

    def quantized_linear(
        x: torch.Tensor,
        weight: QuantizedWeight,
        bias: torch.Tensor | None = None,
        residual: None = None,
    ) -> Any:
        x_float = x.float()
        out = x.new_empty(len(x), spec.outputs)
        for start in range(0, spec.outputs, chunk_rows):
            chunk = slice(start, start + chunk_rows)
            product = x_float @ dequantize(weight.rows(chunk), spec.weight_type, spec.group_size).T
            out[:, chunk] = product if bias is None else product + bias[chunk]
        return out

    return quantized_linear


def sample_weight(spec: QuantizedLinearSpec, device: torch.device) -> QuantizedWeight:
    """Returns a random weight that keeps its input's variance, and whose scales all differ."""
    weight = empty_weight(spec, device)
    draw_codes(weight, spec.weight_type)
    draw_scales(weight, spec.weight_type, deviation=spec.inputs**-0.5)
    return weight


def draw_codes(weight: QuantizedWeight, weight_type: WeightType) -> None:
    """Fills a weight's codes with random ones."""

    def draw_fp8(codes: torch.Tensor) -> None:
        values = torch.randn(codes.shape, device=codes.device) * _CODE_DEVIATIONS["fp8"]
        values[::7] /= 4096  # into the subnormal range
        codes.copy_(values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8))

    draw = draw_fp8 if weight_type == "fp8" else lambda codes: codes.random_(256)
    random_weight(weight.codes.view(torch.uint8), draw)


def draw_scales(weight: QuantizedWeight, weight_type: WeightType, deviation: float) -> None:
    """Fills a weight's scales and zero points, so that random codes get about this deviation."""
    scale = deviation / _CODE_DEVIATIONS[weight_type]
    factors = torch.empty(weight.scales.shape, device=weight.scales.device)
    random_weight(factors, lambda values: values.uniform_(0.4, 1.6))
    if weight.global_scales is None:
        weight.scales.copy_(factors * scale)
    else:  # NVFP4's block scales lie near the top of FP8's range
        weight.scales.copy_(factors * 256)
        weight.global_scales.uniform_(0.5, 1.5).mul_(scale / 256)
    if weight.zero_points is not None:
        random_weight(weight.zero_points, lambda values: values.random_(16))


def _sample(spec: QuantizedLinearSpec, tokens: int, device: torch.device) -> tuple[Any, ...]:
    x = torch.randn(tokens, spec.inputs, dtype=spec.dtype, device=device)
    bias = x.new_empty(spec.outputs).normal_() if spec.bias else None
    residual = x.new_empty(tokens, spec.results).normal_() if spec.residual else None
    return x, sample_weight(spec, device), bias, residual


def _cost(spec: QuantizedLinearSpec, tokens: int) -> Cost:
    values = tokens * (spec.inputs + spec.results * (1 + spec.residual))
    moved = spec.weight_bytes + values * spec.dtype.itemsize
    return Cost(moved, 2 * tokens * spec.outputs * spec.inputs)


QUANTIZED_LINEAR = Op(
    name="quantized_linear",
    spec=QuantizedLinearSpec,
    reference=_reference,
    sample=_sample,
    awkward=with_outliers(_sample),
    cost=_cost,
    weight_arguments=(1,),
    takes_layouts=True,
    fusions=("activation", "residual"),
    complete=add_fusions,
)
