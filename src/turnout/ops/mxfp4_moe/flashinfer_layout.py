"""The three layouts in which FlashInfer's kernels read MXFP4 experts.

FlashInfer's own helpers do the reordering.
"""

import dataclasses
from collections.abc import Callable

import torch
from torch.nn.functional import pad

from turnout.dispatch.layout import Layout
from turnout.ops.launch import ceil_div
from turnout.ops.mxfp4_moe.format import GROUP, Projection
from turnout.ops.mxfp4_moe.op import MoeSpec

CUTLASS_ALIGNMENT = 128  # of the hidden size
TRTLLM_ALIGNMENT = 256  # of the hidden size
_INNER_ALIGNMENT = 128
_EPILOGUE_TILE = 128  # rows; TensorRT-LLM's kernels are built for this one
_UNIT_SCALE = 127

# Converts one expert's padded bytes [outputs, inputs / 2], scales [outputs, inputs / 32] and bias
# to the kernel's layout.
Convert = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], tuple[torch.Tensor, ...]]


def padded(spec: MoeSpec, alignment: int) -> MoeSpec:
    """Returns the spec with its sizes rounded up to what a kernel takes."""
    hidden = ceil_div(spec.hidden, alignment) * alignment
    inner = ceil_div(spec.inner, _INNER_ALIGNMENT) * _INNER_ALIGNMENT
    return dataclasses.replace(spec, hidden=hidden, inner=inner)


def _layer_bytes(spec: MoeSpec, bias_size: int) -> int:
    """Returns the bytes of one layer's codes, scales and biases."""
    return spec.experts * sum(
        rows * (size // 2 + size // GROUP + bias_size) for rows, size in spec.shapes.values()
    )


def _arranged(
    projection: Projection, order: torch.Tensor, inputs: int, convert: Convert
) -> Projection:
    """Returns a projection that is padded, has its rows in `order`, and is converted.

    It takes one expert at a time, so that it needs little memory beside the result. Padding is
    zeros, so it adds nothing to any sum.
    """
    experts, outputs, groups = projection.scales.shape
    extra_rows = len(order) - outputs
    extra_groups = inputs // GROUP - groups
    results: list[torch.Tensor] = []
    for expert, (blocks, scales, bias) in enumerate(zip(*projection, strict=True)):
        parts = convert(
            pad(blocks, (0, 0, 0, extra_groups, 0, extra_rows)).flatten(1)[order],
            pad(scales, (0, extra_groups, 0, extra_rows), value=_UNIT_SCALE)[order],
            pad(bias, (0, extra_rows))[order],
        )
        if not results:
            results = [part.new_empty(experts, *part.shape) for part in parts]
        for result, part in zip(results, parts, strict=True):
            result[expert] = part
    return Projection(*results)


def _layout(name: str, alignment: int, convert: Convert, *, paired: bool, bias_size: int) -> Layout:
    """Returns a layout in which up projections come before their gates.

    Each comes before its own gate if `paired`, and otherwise all come before the first gate.
    """

    def arrange(
        spec: MoeSpec, gate_up: Projection, down: Projection
    ) -> tuple[Projection, Projection]:
        padded_spec = padded(spec, alignment)
        device = down.bias.device
        ups_first = torch.arange(2 * padded_spec.inner, device=device).view(-1, 2).flip(1)
        gate_up_order = (ups_first if paired else ups_first.T).flatten()
        down_order = torch.arange(padded_spec.hidden, device=device)
        return (
            _arranged(gate_up, gate_up_order, padded_spec.hidden, convert),
            _arranged(down, down_order, padded_spec.inner, convert),
        )

    def extra_bytes(spec: MoeSpec) -> int:
        arranged_bytes = _layer_bytes(padded(spec, alignment), bias_size)
        return arranged_bytes - _layer_bytes(spec, spec.dtype.itemsize)

    return Layout(name=name, arrange=arrange, extra_bytes=extra_bytes)


def _for_sm90(
    blocks: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    from flashinfer import fused_moe

    interleave_weights = fused_moe.interleave_moe_weights_for_sm90_mixed_gemm
    interleave_scales = fused_moe.interleave_moe_scales_for_sm90_mixed_gemm
    blocks = interleave_weights(weight=blocks[None], quant_type="fp4")[0]
    scales = interleave_scales(scales=scales[None])[0]
    return blocks, scales, bias


def _for_sm100(
    blocks: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    import flashinfer

    tile = _EPILOGUE_TILE
    shuffled_blocks = flashinfer.shuffle_matrix_a(input_tensor=blocks, epilogue_tile_m=tile)
    shuffled_scales = flashinfer.shuffle_matrix_sf_a(input_tensor=scales, epilogue_tile_m=tile)
    shuffled_bias = flashinfer.shuffle_matrix_a(input_tensor=bias[:, None], epilogue_tile_m=tile)
    return shuffled_blocks, shuffled_scales.view(scales.shape), shuffled_bias[:, 0].float()


def _for_sm120(
    blocks: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    import flashinfer

    return blocks, flashinfer.block_scale_interleave(unswizzled_sf=scales).view(scales.shape), bias


SM90_LAYOUT = _layout("FlashInfer SM90", CUTLASS_ALIGNMENT, _for_sm90, paired=False, bias_size=2)
SM100_LAYOUT = _layout("FlashInfer SM100", TRTLLM_ALIGNMENT, _for_sm100, paired=True, bias_size=4)
SM120_LAYOUT = _layout("FlashInfer SM120", CUTLASS_ALIGNMENT, _for_sm120, paired=False, bias_size=2)
