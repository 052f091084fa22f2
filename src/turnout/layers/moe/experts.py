"""A layer's routed experts: their weights, in 16 bits or in any scheme, and their op."""

from dataclasses import replace
from typing import NamedTuple

import torch

from turnout.config.experts import ExpertsConfig
from turnout.dispatch.kernel import ANY_COUNT
from turnout.layers.builder import Builder, Repackable
from turnout.layers.moe.param import ExpertsParam
from turnout.layers.moe.stored import ExpertsLayout, StackedProjection, StoredProjection
from turnout.layers.quantization.merging import merge_formats
from turnout.layers.quantization.scheme import Scheme
from turnout.layers.sharding import Shard, TPInfo
from turnout.ops.moe.format import ExpertWeights
from turnout.ops.moe.op import MOE
from turnout.ops.moe.spec import ExpertsSpec, ProjectionName, empty_weights
from turnout.ops.quantize.format import FP8_GROUPS, ActivationType
from turnout.ops.quantize.op import QUANTIZE, QuantizeSpec
from turnout.ops.quantized_linear.format import CODES_PER_BYTE
from turnout.ops.w8a8_moe.op import W8A8_MOE, find_w8a8_spec

_SHARD_ALIGNMENT = 32  # of a 16-bit expert's units on a rank, for the kernels' tiles


class _Part(NamedTuple):
    """One of the checkpoint's projections, and this rank's shard of it."""

    stored: StoredProjection
    scheme: Scheme | None
    output_shard: Shard
    input_shard: Shard


class RoutedExperts:
    """One op that picks each token's top-k experts and runs them. It returns a partial sum.

    Where FP8 experts ask for it, a large batch takes FP8 activations and another op.
    """

    def __init__(
        self, builder: Builder, config: ExpertsConfig, hidden_size: int, layout: ExpertsLayout
    ) -> None:
        parts = _find_parts(builder, config.intermediate_size, hidden_size, layout)
        (down,) = parts["down"]
        spec = ExpertsSpec(
            dtype=builder.dtype,
            experts=config.num_experts,
            top_k=config.top_k,
            hidden=hidden_size,
            inner=down.input_shard.padded_size,
            bias=layout.bias,
            interleaved=layout.interleaved,
            activation="swiglu" if config.swiglu_limit is None else "swiglu_oai",
            limit=config.swiglu_limit,
            alpha=config.swiglu_alpha,
            renormalize=config.renormalize,
            shared_expert=config.shared_intermediate_size is not None,
        )
        self.spec, activation_type = _with_format(
            spec, [*parts["gate_up"], down], builder.weight_dtype
        )

        quantizes = activation_type == "fp8" and activation_type in builder.activation_types
        w8a8_spec = find_w8a8_spec(self.spec) if quantizes else None
        self.weight_only_tokens = ANY_COUNT
        if w8a8_spec:
            self.spec = w8a8_spec.weight_only
            self.weight_only_tokens = range(1, w8a8_spec.tokens.start)
            quantize_spec = QuantizeSpec(
                dtype=builder.dtype, size=hidden_size, output_format=FP8_GROUPS
            )
            self.quantize = builder.op(QUANTIZE, quantize_spec, "experts", tokens=w8a8_spec.tokens)
            self.w8a8_kernel = builder.op(
                W8A8_MOE, w8a8_spec, "experts", in_decode_graph=True, tokens=w8a8_spec.tokens
            )
        self.kernel = builder.op(
            MOE, self.spec, "experts", in_decode_graph=True, tokens=self.weight_only_tokens
        )

        # After loading, the entries may be replaced with ones in the kernel's own layout.
        self.projections: dict[str, ExpertWeights] = {}
        param_names = []
        for name, merged_parts in parts.items():
            weights, names = _allocate(builder, self.spec, name, merged_parts)
            self.projections[f"{down.stored.module}.{name}_proj"] = weights
            param_names += names
        builder.repackable.append(Repackable(MOE, self.spec, self.projections, tuple(param_names)))

    def __call__(
        self,
        hidden_states: torch.Tensor,
        router_logits: torch.Tensor,
        shared_output: torch.Tensor | None = None,
    ) -> torch.Tensor:
        operands = (router_logits, *self.projections.values(), shared_output)
        if hidden_states.shape[0] < self.weight_only_tokens.stop:
            output: torch.Tensor = self.kernel(hidden_states, *operands)
            return output
        w8a8_output: torch.Tensor = self.w8a8_kernel(*self.quantize(hidden_states), *operands)
        return w8a8_output


def _find_parts(
    builder: Builder, intermediate_size: int, hidden_size: int, layout: ExpertsLayout
) -> dict[ProjectionName, list[_Part]]:
    """Returns the checkpoint's projections that make up each of the op's."""
    down_scheme = _find_scheme(builder, layout.down, hidden_size, intermediate_size)
    intermediate = _shard_intermediate(builder.tp, intermediate_size, down_scheme)
    hidden = Shard.of(hidden_size)

    if layout.interleaved:
        rows = intermediate.times(2)
    elif len(layout.gate_up) == 1:
        rows = intermediate.in_runs(1, 1)
    else:
        rows = intermediate
    gate_up = [
        _Part(stored, _find_scheme(builder, stored, rows.stored_size, hidden_size), rows, hidden)
        for stored in layout.gate_up
    ]
    return {"gate_up": gate_up, "down": [_Part(layout.down, down_scheme, hidden, intermediate)]}


def _find_scheme(
    builder: Builder, projection: StoredProjection, outputs: int, inputs: int
) -> Scheme | None:
    """Returns how a projection is quantized. Raises ValueError if the op cannot take that."""
    headers = builder.headers or {}
    quantization = builder.quantization
    scheme = None
    if quantization:
        stored = projection.headers(headers, quantization.tensor_names)
        scheme = quantization.scheme_for(projection.layer_name, outputs, inputs, stored)
    if headers:
        projection.check_alike(headers, scheme.tensors(outputs, inputs) if scheme else ["weight"])

    is_stacked = isinstance(projection, StackedProjection)
    if is_stacked and scheme and CODES_PER_BYTE[scheme.weight_type] > 1:
        raise ValueError(
            f"{projection.layer_name} stacks the experts in one tensor, "
            "but Turnout reads 4-bit experts only from a checkpoint that stores each by itself"
        )
    return scheme


def _shard_intermediate(tp: TPInfo, size: int, down_scheme: Scheme | None) -> Shard:
    """Returns this rank's units of each expert, in whole groups of the down projection."""
    if tp.size == 1:
        return Shard.of(size)
    if down_scheme:
        return tp.shard_in_groups(size, down_scheme.group_size or 1)
    return tp.shard(size, _SHARD_ALIGNMENT)


def _with_format(
    spec: ExpertsSpec, parts: list[_Part], weight_dtype: torch.dtype | None
) -> tuple[ExpertsSpec, ActivationType | None]:
    """Returns the spec with the one format that holds all the projections exactly.

    With it comes the type that the checkpoint wants their activations quantized to, if any.
    """
    types = {part.stored.layer_name: part.scheme and part.scheme.weight_type for part in parts}
    if len(set(types.values())) > 1:
        described = [f"{name} is {kind or 'not quantized'}" for name, kind in types.items()]
        raise ValueError(
            f"the projections of an expert must have one type of weight, but {', '.join(described)}"
        )

    schemes = {part.stored.layer_name: part.scheme for part in parts if part.scheme}
    if not schemes:
        return replace(spec, weight_dtype=weight_dtype), None
    output_shards = {part.stored.layer_name: part.output_shard for part in parts}
    merged = merge_formats(schemes, output_shards, *(part.input_shard for part in parts))
    quantized_spec = replace(
        spec,
        weight_type=merged.weight_type,
        group_size=merged.group_size,
        scale_dtype=merged.scale_dtype,
        zero_points=merged.zero_points,
        block_scales=merged.block_scales,
    )
    return quantized_spec, merged.activation_type


def _allocate(
    builder: Builder, spec: ExpertsSpec, name: ProjectionName, parts: list[_Part]
) -> tuple[ExpertWeights, list[str]]:
    """Allocates one of the op's projections, and returns it with the names of its params."""
    weights = empty_weights(spec, name, builder.device)
    param_names = []
    first_row = 0
    for part in parts:
        rows = slice(first_row, first_row + part.output_shard.local_size)
        first_row = rows.stop
        param_names.append(part.stored.layer_name)
        builder.params[part.stored.layer_name] = ExpertsParam(
            projection=part.stored,
            scheme=part.scheme,
            output_shard=part.output_shard,
            input_shard=part.input_shard,
            destination=weights,
            rows=rows,
            group_size=spec.group_size,
        )

    if spec.bias:
        (part,) = parts
        # The down projection's bias must count once in the all-reduce.
        bias_shard = builder.tp.on_first_rank(spec.hidden) if name == "down" else part.output_shard
        bias_name = f"{part.stored.layer_name}_bias"
        param_names.append(bias_name)
        weights = weights._replace(bias=builder.weight(bias_name, spec.experts, bias_shard))
    return weights, param_names
