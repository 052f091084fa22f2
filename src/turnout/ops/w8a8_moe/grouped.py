"""Launches the kernels of `w8a8_moe`: route, gather, gate and up, down, combine.

The activations are gathered so that each expert's pairs are consecutive rows, padded to whole
tiles. Both projections are then kernels of `w8a8_linear`, in which each tile has its own weight.
"""

from collections.abc import Callable
from typing import Any

import torch

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.launch import FLOATS, Next, options
from turnout.ops.moe.format import ExpertWeights
from turnout.ops.moe.grouped import max_tiles
from turnout.ops.moe.routing import make_combiner, make_router
from turnout.ops.moe.spec import MAX_EXPERTS, ProjectionName, check_operands
from turnout.ops.quantize.format import (
    FP8_GROUP_SIZE,
    FP8_GROUPS,
    check_activations,
    empty_activations,
)
from turnout.ops.w8a8_linear.op import EXPERT_TILE, ExpertTiles, W8A8LinearSpec
from turnout.ops.w8a8_moe.op import W8A8ExpertsSpec
from turnout.platforms.device import Device

# Returns a launcher of `w8a8_linear` that takes stacked weights and `ExpertTiles`.
BuildProduct = Callable[[W8A8LinearSpec, Device], Function]

_WHOLE_GROUPS = range(FP8_GROUP_SIZE, 1 << 17, FP8_GROUP_SIZE)
HANDLES: dict[str, Any] = dict(
    dtype=(torch.bfloat16,),
    experts=range(1, MAX_EXPERTS + 1),
    top_k=ANY,
    hidden=_WHOLE_GROUPS,
    inner=_WHOLE_GROUPS,
    block_scales=ANY,
    scale_dtype=FLOATS,
    renormalize=ANY,
    shared_expert=ANY,
)


def grouped_w8a8_moe(spec: W8A8ExpertsSpec, device: Device, build: BuildProduct) -> Function:
    """Returns the op, whose projections come from `build`."""
    from turnout.ops.w8a8_moe.triton_code import gather_kernel

    platform = device.platform
    route = make_router(spec.weight_only, platform, spec.tokens.start)
    project_up = build(_linear_spec(spec, "gate_up"), device)
    project_down = build(_linear_spec(spec, "down"), device)
    combine = make_combiner(spec.weight_only, platform, spec.tokens.start)
    groups = FP8_GROUPS.groups(spec.hidden)
    constants = (spec.experts, spec.top_k, EXPERT_TILE, FP8_GROUP_SIZE)
    gather_options = options(platform, Next.LATE)

    def w8a8_moe(
        codes: torch.Tensor,
        scales: torch.Tensor,
        logits: torch.Tensor,
        gate_up: ExpertWeights,
        down: ExpertWeights,
        shared: torch.Tensor | None = None,
    ) -> torch.Tensor:
        tokens = codes.shape[0]
        check_activations(FP8_GROUPS, spec.hidden, codes, scales)
        check_operands(spec.weight_only, tokens, logits, gate_up, down, shared)
        routed = route(logits)

        num_tiles = max_tiles(spec.weight_only, tokens, EXPERT_TILE)
        gathered = empty_activations(FP8_GROUPS, num_tiles * EXPERT_TILE, spec.hidden, codes.device)
        pair_rows = logits.new_empty(tokens * spec.top_k, dtype=torch.int32)
        tiles = ExpertTiles(pair_rows.new_empty(num_tiles), pair_rows.new_empty(1))
        gather_kernel[groups, num_tiles](
            codes.view(torch.uint8),
            scales,
            routed.lists,
            routed.counts,
            gathered.codes.view(torch.uint8),
            gathered.scales,
            pair_rows,
            *tiles,
            tokens,
            spec.hidden,
            *constants,
            **gather_options,
        )

        inner = project_up(*gathered, gate_up.quantized(slice(None)), None, None, tiles)
        parts = project_down(*inner, down.quantized(slice(None)), None, None, tiles)
        return combine(parts, logits, shared, routed.weights, pair_rows)

    return w8a8_moe


def _linear_spec(spec: W8A8ExpertsSpec, name: ProjectionName) -> W8A8LinearSpec:
    """Returns the spec that one expert's projection would have as a linear layer."""
    outputs, inputs = spec.weight_only.shapes[name]
    is_gated = name == "gate_up"
    return W8A8LinearSpec(
        dtype=spec.dtype,
        outputs=outputs,
        inputs=inputs,
        weight_type="fp8",
        group_size=FP8_GROUP_SIZE if spec.block_scales else None,
        input_group_size=None if spec.block_scales else FP8_GROUP_SIZE,
        scale_dtype=spec.scale_dtype,
        block_scales=spec.block_scales,
        activation="swiglu" if is_gated else None,
        output_format=FP8_GROUPS if is_gated else None,
    )
