"""The three forms in which FlashInfer's kernels read MXFP4 experts. Its own helpers do the reordering."""

import dataclasses
from collections.abc import Callable

import torch
from torch.nn.functional import pad

from turnout.dispatch.layout import Layout
from turnout.ops.launch import ceil_div
from turnout.ops.mxfp4_moe.format import GROUP, Projection
from turnout.ops.mxfp4_moe.op import MoeSpec

CUTLASS_ALIGNMENT, TRTLLM_ALIGNMENT = 128, 256  # of the hidden size
_INNER_ALIGNMENT = 128
_EPILOGUE_TILE = 128  # rows; TensorRT-LLM's kernels are built for this one
_UNIT_SCALE = 127

# From one expert's padded bytes [outputs, inputs / 2], scales [outputs, inputs / 32] and bias, to the kernel's.
Convert = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], tuple[torch.Tensor, ...]]


def padded(spec: MoeSpec, alignment: int) -> MoeSpec:
    hidden, inner = ceil_div(spec.hidden, alignment), ceil_div(spec.inner, _INNER_ALIGNMENT)
    return dataclasses.replace(spec, hidden=hidden * alignment, inner=inner * _INNER_ALIGNMENT)


def _layer_bytes(spec: MoeSpec, bias_size: int) -> int:
    return spec.experts * sum(
        rows * (size // 2 + size // GROUP + bias_size) for rows, size in spec.shapes.values()
    )


def _arranged(
    projection: Projection, order: torch.Tensor, inputs: int, convert: Convert
) -> Projection:
    """One expert at a time, so that it needs little memory beside the result. Padding is zeros, so it adds nothing."""
    experts, outputs, groups = projection.scales.shape
    more_rows, more_groups = len(order) - outputs, inputs // GROUP - groups
    results: list[torch.Tensor] = []
    for expert, (blocks, scales, bias) in enumerate(zip(*projection, strict=True)):
        parts = convert(
            pad(blocks, (0, 0, 0, more_groups, 0, more_rows)).flatten(1)[order],
            pad(scales, (0, more_groups, 0, more_rows), value=_UNIT_SCALE)[order],
            pad(bias, (0, more_rows))[order],
        )
        results = results or [part.new_empty(experts, *part.shape) for part in parts]
        for result, part in zip(results, parts, strict=True):
            result[expert] = part
    return Projection(*results)


def _layout(name: str, alignment: int, convert: Convert, *, paired: bool, bias_size: int) -> Layout:
    """Up projections come before their gates: each before its own if `paired`, and otherwise all before the first."""

    def arrange(
        spec: MoeSpec, gate_up: Projection, down: Projection
    ) -> tuple[Projection, Projection]:
        wide, device = padded(spec, alignment), down.bias.device
        ups_first = torch.arange(2 * wide.inner, device=device).view(-1, 2).flip(1)
        return (
            _arranged(
                gate_up, (ups_first if paired else ups_first.T).flatten(), wide.hidden, convert
            ),
            _arranged(down, torch.arange(wide.hidden, device=device), wide.inner, convert),
        )

    def extra_bytes(spec: MoeSpec) -> int:
        return _layer_bytes(padded(spec, alignment), bias_size) - _layer_bytes(
            spec, spec.dtype.itemsize
        )

    return Layout(name=name, arrange=arrange, extra_bytes=extra_bytes)


def _for_sm90(
    blocks: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    from flashinfer import fused_moe

    blocks = fused_moe.interleave_moe_weights_for_sm90_mixed_gemm(
        weight=blocks[None], quant_type="fp4"
    )[0]
    return blocks, fused_moe.interleave_moe_scales_for_sm90_mixed_gemm(scales=scales[None])[0], bias


def _for_sm100(
    blocks: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    import flashinfer

    return (
        flashinfer.shuffle_matrix_a(input_tensor=blocks, epilogue_tile_m=_EPILOGUE_TILE),
        flashinfer.shuffle_matrix_sf_a(input_tensor=scales, epilogue_tile_m=_EPILOGUE_TILE).view(
            scales.shape
        ),
        flashinfer.shuffle_matrix_a(input_tensor=bias[:, None], epilogue_tile_m=_EPILOGUE_TILE)[
            :, 0
        ].float(),
    )


def _for_sm120(
    blocks: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    import flashinfer

    return blocks, flashinfer.block_scale_interleave(unswizzled_sf=scales).view(scales.shape), bias


SM90_LAYOUT = _layout("FlashInfer SM90", CUTLASS_ALIGNMENT, _for_sm90, paired=False, bias_size=2)
SM100_LAYOUT = _layout("FlashInfer SM100", TRTLLM_ALIGNMENT, _for_sm100, paired=True, bias_size=4)
SM120_LAYOUT = _layout("FlashInfer SM120", CUTLASS_ALIGNMENT, _for_sm120, paired=False, bias_size=2)
