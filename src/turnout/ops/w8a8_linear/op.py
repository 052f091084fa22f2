"""The op of a linear layer with 8-bit weights and activations: its spec, reference and samples.

`w8a8_linear(codes, scales, weight, bias=None, residual=None)` is `linear` on the dequantized
operands. `codes` and `scales` are `QuantizedActivations`, in the spec's `input_format`.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from turnout.dispatch.kernel import ANY_COUNT
from turnout.dispatch.op import Cost, Function, Op
from turnout.ops.launch import check_optional
from turnout.ops.linear.op import add_fusions
from turnout.ops.quantize.format import (
    ActivationFormat,
    ActivationType,
    QuantizedActivations,
    check_activations,
    dequantize_activations,
    expand_scales,
    quantize_activations,
)
from turnout.ops.quantize.op import QuantizeSpec, awkward_activations
from turnout.ops.quantized_linear.format import QuantizedWeight
from turnout.ops.quantized_linear.op import QUANTIZED_LINEAR, QuantizedLinearSpec, check_weight
from turnout.platforms.device import Device

# With few tokens a product only waits for its weights, so 8-bit activations would gain nothing.
WEIGHT_ONLY_TOKENS = range(1, 65)
W8A8_TOKENS = range(WEIGHT_ONLY_TOKENS.stop, ANY_COUNT.stop)
BLOCK_ROWS = 128
EXPERT_TILE = 128  # rows


class ExpertTiles(NamedTuple):
    """Which weight of a stack each tile of EXPERT_TILE rows takes, for `w8a8_moe`."""

    experts: torch.Tensor | None = None  # int32 [tiles]
    num_tiles: torch.Tensor | None = None  # int32 [1]: the tiles that are in use, from the first


ONE_WEIGHT = ExpertTiles()


@dataclass(frozen=True, kw_only=True)
class W8A8LinearSpec:
    """The shape, formats and fusions of a linear layer with 8-bit weights and activations."""

    dtype: torch.dtype  # of the bias, the residual and the result
    outputs: int
    inputs: int
    weight_type: ActivationType
    group_size: int | None = None  # the inputs that share a scale; None for all of them
    # The activations have the weight's groups. If it has none, they may have these.
    input_group_size: int | None = None
    scale_dtype: torch.dtype = torch.float32  # of the weight's scales
    # Each run of BLOCK_ROWS outputs, counted from the first, has the same scales.
    block_scales: bool = False
    bias: bool = False
    activation: str | None = None  # fusion: "gelu", "gelu_tanh" or "swiglu"
    residual: bool = False  # fusion
    output_format: ActivationFormat | None = None  # fusion: the result is `QuantizedActivations`

    def __post_init__(self) -> None:
        if self.group_size and self.input_group_size:
            raise ValueError("input_group_size is only for a weight that has no groups")

    @functools.cached_property
    def input_format(self) -> ActivationFormat:
        return ActivationFormat(self.weight_type, self.group_size or self.input_group_size)

    @functools.cached_property
    def weight_only(self) -> QuantizedLinearSpec:
        """The same layer's spec for activations that are not quantized."""
        return QuantizedLinearSpec(
            dtype=self.dtype,
            outputs=self.outputs,
            inputs=self.inputs,
            weight_type=self.weight_type,
            group_size=self.group_size,
            scale_dtype=self.scale_dtype,
            shared_weight=True,
            bias=self.bias,
            activation=self.activation,
            residual=self.residual,
        )

    @property
    def results(self) -> int:
        """The number of values that the layer gives for each token."""
        return self.weight_only.results


def check_arguments(
    spec: W8A8LinearSpec,
    codes: torch.Tensor,
    scales: torch.Tensor,
    weight: QuantizedWeight,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
) -> None:
    """Checks the arguments for a kernel that takes every tensor as contiguous."""
    check_activations(spec.input_format, spec.inputs, codes, scales)
    check_weight(spec.weight_only, weight)
    check_optional(spec.bias, "bias", bias, spec.dtype, spec.outputs)
    check_optional(spec.residual, "residual", residual, spec.dtype, codes.shape[0], spec.results)


def _reference(spec: W8A8LinearSpec, device: Device) -> Function:
    weight_only = QUANTIZED_LINEAR.reference(spec.weight_only, device)

    def w8a8_linear(
        codes: torch.Tensor,
        scales: torch.Tensor,
        weight: QuantizedWeight,
        bias: torch.Tensor | None = None,
        residual: None = None,
    ) -> Any:
        x = dequantize_activations(QuantizedActivations(codes, scales), spec.input_format)
        return weight_only(x, weight, bias).to(spec.dtype)

    return w8a8_linear


def _complete(spec: W8A8LinearSpec, plain: Function) -> Function:
    """Returns `plain`, followed by the activation, the residual and the quantization in PyTorch."""
    fused = add_fusions(spec, lambda x, weight, bias: plain(*x, weight, bias))

    def w8a8_linear(codes: torch.Tensor, scales: torch.Tensor, *others: Any) -> Any:
        out = fused(QuantizedActivations(codes, scales), *others)
        return quantize_activations(out, spec.output_format) if spec.output_format else out

    return w8a8_linear


def _sample(spec: W8A8LinearSpec, tokens: int, device: torch.device) -> tuple[Any, ...]:
    x, weight, bias, residual = QUANTIZED_LINEAR.sample(spec.weight_only, tokens, device)
    if spec.block_scales:
        by_block = weight.scales[:, ::BLOCK_ROWS]
        weight.scales.copy_(by_block.repeat_interleave(BLOCK_ROWS, dim=1)[:, : spec.outputs])
    return *quantize_activations(x, spec.input_format), weight, bias, residual


def _awkward(spec: W8A8LinearSpec, tokens: int, device: torch.device) -> tuple[Any, ...]:
    input_spec = QuantizeSpec(dtype=spec.dtype, size=spec.inputs, output_format=spec.input_format)
    x = awkward_activations(input_spec, tokens, device)
    _, _, *others = _sample(spec, tokens, device)
    return *quantize_activations(x, spec.input_format), *others


def _cost(spec: W8A8LinearSpec, tokens: int) -> Cost:
    """Counts half of the FLOPs, since a roofline has the rate of 16-bit tensor cores."""
    result_bytes = 1 if spec.output_format else spec.dtype.itemsize
    result_bytes += spec.residual * spec.dtype.itemsize
    moved = spec.weight_only.weight_bytes + tokens * (spec.inputs + spec.results * result_bytes)
    return Cost(moved, tokens * spec.outputs * spec.inputs)


W8A8_LINEAR = Op(
    name="w8a8_linear",
    spec=W8A8LinearSpec,
    reference=_reference,
    sample=_sample,
    awkward=_awkward,
    cost=_cost,
    weight_arguments=(2,),
    expand_scales=lambda spec, scales: expand_scales(scales, spec.output_format, spec.results),
    fusions=("activation", "residual", "output_format"),
    complete=_complete,
)
