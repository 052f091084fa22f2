"""The op of a mixture of experts with FP8 weights and activations: its spec, reference and samples.

`w8a8_moe(codes, scales, logits, gate_up, down, shared=None)` is `moe` on the dequantized
activations. `codes` and `scales` are `QuantizedActivations` in `FP8_GROUPS`, and each expert
quantizes the input of its down projection in the same way.
"""

import functools
from dataclasses import dataclass, fields
from typing import Any

import torch

from turnout.dispatch.kernel import ANY_COUNT
from turnout.dispatch.op import Cost, Function, Op
from turnout.ops.moe.format import ExpertWeights
from turnout.ops.moe.op import MOE, run_experts
from turnout.ops.moe.spec import ExpertsSpec
from turnout.ops.quantize.format import (
    FP8_GROUP_SIZE,
    FP8_GROUPS,
    QuantizedActivations,
    dequantize_activations,
    quantize_activations,
)
from turnout.ops.samples import Sample
from turnout.ops.w8a8_linear.op import W8A8_TOKENS
from turnout.platforms.device import Device

# Up to this many tokens for the average expert, FP8 activations gain nothing on an H100.
MAX_WEIGHT_ONLY_LOAD = 32


@dataclass(frozen=True, kw_only=True)
class W8A8ExpertsSpec:
    """The sizes, scales and routing of a layer of SwiGLU experts, as in `ExpertsSpec`."""

    dtype: torch.dtype  # of the logits, the shared expert's output and the result
    experts: int
    top_k: int
    hidden: int
    inner: int
    block_scales: bool = False  # Blocks of 128 by 128 have a scale each. Otherwise rows do.
    scale_dtype: torch.dtype = torch.float32
    renormalize: bool = True
    shared_expert: bool = False

    @functools.cached_property
    def weight_only(self) -> ExpertsSpec:
        """The same layer's spec for activations that are not quantized."""
        return ExpertsSpec(
            **{field.name: getattr(self, field.name) for field in fields(self)},
            weight_type="fp8",
            group_size=FP8_GROUP_SIZE if self.block_scales else None,
            shared_weight=True,
        )

    @property
    def tokens(self) -> range:
        """The token counts at which a layer uses this op."""
        max_weight_only = MAX_WEIGHT_ONLY_LOAD * self.experts // self.top_k
        return range(max(max_weight_only + 1, W8A8_TOKENS.start), ANY_COUNT.stop)


def find_w8a8_spec(spec: ExpertsSpec) -> W8A8ExpertsSpec | None:
    """Returns a layer's spec for this op, or None if its experts cannot take FP8 activations."""
    is_plain_swiglu = spec.activation == "swiglu" and not spec.bias and not spec.interleaved
    has_whole_groups = spec.hidden % FP8_GROUP_SIZE == 0 and spec.inner % FP8_GROUP_SIZE == 0
    has_blocks = spec.group_size == FP8_GROUP_SIZE and spec.block_scales
    has_fp8 = spec.weight_type == "fp8" and (has_blocks or spec.group_size is None)
    # An expert's output is stored before it is weighted, which could overflow float16.
    if not (is_plain_swiglu and has_whole_groups and has_fp8 and spec.dtype == torch.bfloat16):
        return None
    values = {field.name: getattr(spec, field.name) for field in fields(W8A8ExpertsSpec)}
    values["block_scales"] = has_blocks
    return W8A8ExpertsSpec(**values)


def _reference(spec: W8A8ExpertsSpec, device: Device) -> Function:
    def round_inner(inner: torch.Tensor) -> torch.Tensor:
        quantized = quantize_activations(inner.to(spec.dtype), FP8_GROUPS)
        return dequantize_activations(quantized, FP8_GROUPS)

    def w8a8_moe(
        codes: torch.Tensor,
        scales: torch.Tensor,
        logits: torch.Tensor,
        gate_up: ExpertWeights,
        down: ExpertWeights,
        shared: torch.Tensor | None = None,
    ) -> torch.Tensor:
        x = dequantize_activations(QuantizedActivations(codes, scales), FP8_GROUPS)
        out = run_experts(spec.weight_only, x, logits, gate_up, down, shared, round_inner)
        return out.to(spec.dtype)

    return w8a8_moe


def _quantized(sample: Sample[ExpertsSpec]) -> Sample[W8A8ExpertsSpec]:
    """Returns a sample function for this op, given one of `moe`'s."""

    def sample_w8a8(spec: W8A8ExpertsSpec, tokens: int, device: torch.device) -> tuple[Any, ...]:
        x, *others = sample(spec.weight_only, tokens, device)
        return *quantize_activations(x, FP8_GROUPS), *others

    return sample_w8a8


def _cost(spec: W8A8ExpertsSpec, tokens: int) -> Cost:
    """Counts half of the FLOPs, since a roofline has the rate of 16-bit tensor cores."""
    weight_only = MOE.cost(spec.weight_only, tokens)
    return Cost(weight_only.bytes - tokens * spec.hidden, weight_only.flops // 2)


W8A8_MOE = Op(
    name="w8a8_moe",
    spec=W8A8ExpertsSpec,
    reference=_reference,
    reference_capturable=False,
    sample=_quantized(MOE.sample),
    awkward=_quantized(MOE.awkward),
    cost=_cost,
    weight_arguments=(3, 4),
)
