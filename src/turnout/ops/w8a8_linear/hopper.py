"""`w8a8_linear` on Hopper: FP8 or int8 with a scale for each row, or FP8 blocks of 128 by 128."""

import itertools
from typing import Any

import torch

from turnout.dispatch.kernel import ANY, Kernel
from turnout.dispatch.op import Function
from turnout.ops.launch import FLOATS, Next, ceil_div, check_aligned, hopper_kernel, options
from turnout.ops.linear.op import ACTIVATIONS
from turnout.ops.quantize.format import FP8_GROUP_SIZE, FP8_GROUPS
from turnout.ops.quantized_linear.format import QuantizedWeight
from turnout.ops.w8a8_linear.op import (
    EXPERT_TILE,
    ONE_WEIGHT,
    W8A8_LINEAR,
    W8A8_TOKENS,
    ExpertTiles,
    W8A8LinearSpec,
    check_arguments,
)
from turnout.ops.w8a8_linear.output_quant import OUTPUT_FORMATS, empty_result, with_output_quant
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform

_WIDTH = EXPERT_TILE  # tokens in a tile
_STEP = 128  # inputs at a time
_RING_BYTES = 192 << 10  # which leaves room for the results
# For the rows that a tile takes from each half of the weight, the relative time of a tile.
_TILE_TIMES = {128: 1.0, 64: 0.56, 32: 0.4}
_MAX_COMPARED_TOKENS = 2048  # beyond these, the tallest tile always runs


def _fuses_quant(spec: W8A8LinearSpec, rows: int) -> bool:
    """Returns whether a tile quantizes its results itself, for which it must hold whole groups."""
    return spec.output_format == FP8_GROUPS and rows == FP8_GROUP_SIZE


def _choose_rows(spec: W8A8LinearSpec, platform: Platform, tokens: int) -> int:
    """Returns the rows from each half of the weight with which the last wave ends soonest."""
    choices = [rows for rows in _TILE_TIMES if spec.outputs % (2 * rows) == 0]
    tallest = max(choices)
    if tokens > _MAX_COMPARED_TOKENS:
        return tallest
    # Shorter tiles need a launch to quantize, which pays only if half of the processors would idle.
    fills_device = 2 * _count_tiles(spec, tokens, tallest) > platform.processors
    if _fuses_quant(spec, tallest) and fills_device:
        return tallest

    def time(rows: int) -> float:
        waves = ceil_div(_count_tiles(spec, tokens, rows), platform.processors)
        return waves * _TILE_TIMES[rows]

    return min(choices, key=time)


def _count_tiles(spec: W8A8LinearSpec, tokens: int, rows: int) -> int:
    return ceil_div(tokens, _WIDTH) * (spec.outputs // (2 * rows))


def _variants(spec: W8A8LinearSpec, platform: Platform) -> list[int]:
    """Returns each token count at which the tiles change, since a plan may take any range."""
    counts = [W8A8_TOKENS.start, *range(_WIDTH + 1, _MAX_COMPARED_TOKENS + _WIDTH, _WIDTH)]
    runs = itertools.groupby(counts, key=lambda tokens: _choose_rows(spec, platform, tokens))
    return [next(run) for _, run in runs]


def launcher(spec: W8A8LinearSpec, rows: int, device: Device) -> Function:
    """Returns a function that launches the kernel with these rows from each half of the weight."""
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    from turnout.ops.w8a8_linear.hopper_code import Shape, w8a8_kernel

    platform = device.platform
    half = spec.outputs // 2
    fuses_quant = _fuses_quant(spec, rows)
    steps = ceil_div(spec.inputs, _STEP)
    shape = Shape(
        half=half,
        rows=rows,
        steps=steps,
        stages=min(_RING_BYTES // ((_WIDTH + 2 * rows) * _STEP), steps),
        activation=spec.activation or "",
        grouped_inputs=spec.input_format.group_size is not None,
        grouped_weights=spec.group_size is not None,
    )
    x_layout = NVMMASharedLayout(128, 8, rank=2)
    weight_layout = NVMMASharedLayout(128, 8, rank=3)
    out_bytes = 1 if fuses_quant else spec.dtype.itemsize
    out_layout = NVMMASharedLayout(min(rows * out_bytes, 128), 8 * out_bytes, rank=2)
    launch_options = options(platform, Next.AT_ONCE)
    describe = TensorDescriptor.from_tensor

    def run(
        codes: torch.Tensor,
        scales: torch.Tensor,
        weight: QuantizedWeight,
        bias: torch.Tensor | None,
        residual: torch.Tensor | None,
        expert_tiles: ExpertTiles = ONE_WEIGHT,
    ) -> Any:
        tokens = codes.shape[0]
        result, out, out_scales = empty_result(spec, tokens, fuses_quant, codes.device)
        num_tiles = _count_tiles(spec, tokens, rows)
        w8a8_kernel[(min(num_tiles, platform.processors),)](
            describe(codes, [_WIDTH // 2, _STEP], x_layout),
            scales,
            describe(weight.codes.view(-1, half, spec.inputs), [2, rows, _STEP], weight_layout),
            weight.scales,
            bias,
            residual,
            describe(out, [_WIDTH // 2, rows], out_layout),
            out_scales,
            *expert_tiles,
            num_tiles,
            shape,
            **launch_options,
        )
        return result

    return run if fuses_quant else with_output_quant(run, spec, device)


def build(spec: W8A8LinearSpec, device: Device) -> Function:
    platform = device.platform
    by_rows = {rows: launcher(spec, rows, device) for rows in _TILE_TIMES}

    def product(
        codes: torch.Tensor,
        scales: torch.Tensor,
        weight: QuantizedWeight,
        bias: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
    ) -> Any:
        check_arguments(spec, codes, scales, weight, bias, residual)
        check_aligned(codes=codes, weight=weight.codes, weight_scales=weight.scales)
        tokens = codes.shape[0]
        if tokens not in W8A8_TOKENS:  # the kernel reads and writes half a tile of them at once
            raise ValueError(f"codes must have at least {W8A8_TOKENS.start} rows, not {tokens}")
        rows = _choose_rows(spec, platform, tokens)
        return by_rows[rows](codes, scales, weight, bias, residual)

    return product


def _declare(**scale_fields: Any) -> Kernel:
    return hopper_kernel(
        op=W8A8_LINEAR,
        build=build,
        tokens=W8A8_TOKENS,
        variants=_variants,
        handles=dict(
            outputs=range(64, 1 << 24, 64),
            # The copy engine takes rows that are aligned to 16 bytes, a ring needs two stages, and
            # the sums of int8 products must fit int32.
            inputs=range(_STEP + 16, 1 << 17, 16),
            scale_dtype=FLOATS,
            bias=ANY,
            residual=ANY,
            activation=ACTIVATIONS,
            output_format=OUTPUT_FORMATS,
            **scale_fields,
        ),
    )


BY_BLOCK = _declare(weight_type=("fp8",), group_size=(_STEP,), block_scales=(True,))
FP8_BY_ROW = _declare(weight_type=("fp8",), input_group_size=(None, _STEP), block_scales=ANY)
INT8_BY_ROW = _declare(weight_type=("int8",), block_scales=ANY)
