"""`quantized_linear` in plain Triton, for any GPU, on weights in their canonical form."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.launch import (
    FLOATS,
    Next,
    ceil_div,
    next_power_of_two,
    options,
    pipeline_stages,
    shrink_to_fit,
    triton_kernel,
)
from turnout.ops.linear.op import ACTIVATIONS
from turnout.ops.quantized_linear.format import CODES_PER_BYTE, WEIGHT_TYPES, QuantizedWeight
from turnout.ops.quantized_linear.op import (
    QUANTIZED_LINEAR,
    SCALE_DTYPES,
    QuantizedLinearSpec,
    check_arguments,
)
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform

_MAX_DECODE_TOKENS = 64
_MAX_VECTOR_TOKENS = 4  # without tensor cores
_LOAD_BYTES = 16  # that a thread loads with one instruction
_EARLY_STEPS = 3  # whose weights wait in registers for the last kernel to end
_MERGED_ROWS = 512  # by one program


class Tiles(NamedTuple):
    """The tile sizes and launch settings of a kernel.

    `triton_code.Shape` explains the fields that it shares. A width of 1 uses no tensor cores.
    """

    rows: int
    width: int
    step: int
    warps: int
    stages: int = 1
    splits: int = 1
    early: int = 0
    start_next: Next = Next.LATE


def choose_tiles(spec: QuantizedLinearSpec, platform: Platform, tokens: int) -> Tiles:
    """Returns the tiles for a token count, shrunk to fit this device's shared memory.

    Those for one token were tuned on an H200. The others are conventional sizes.
    """
    if has_tensor_cores(spec, platform):
        prefers_vector = tokens == 1
        tiles = _tensor_core_tiles(tokens)
    else:
        prefers_vector = tokens <= _MAX_VECTOR_TOKENS
        tiles = Tiles(rows=64, width=16 if tokens <= 32 else 64, step=32, warps=4, stages=2)
    if prefers_vector and has_whole_spans(spec):
        return _vector_tiles(spec, platform)
    if tokens <= _MAX_DECODE_TOKENS:
        tiles = tiles._replace(splits=_splits(spec, platform, tiles))
    tiles = tiles._replace(stages=pipeline_stages(tiles.stages, platform))
    return shrink_to_fit(tiles, platform, partial(shared_bytes, spec=spec), _halve)


def has_tensor_cores(spec: QuantizedLinearSpec, platform: Platform) -> bool:
    """Returns whether Triton multiplies this dtype on tensor cores here."""
    return spec.dtype != torch.float32 and platform.arch != "sm_75"


def has_whole_spans(spec: QuantizedLinearSpec) -> bool:
    """Returns whether every 16 bytes of the codes are in one row and one group."""
    span = _LOAD_BYTES * CODES_PER_BYTE[spec.weight_type]
    return spec.inputs % span == 0 and _within_group(spec, span) == span


def _within_group(spec: QuantizedLinearSpec, span: int) -> int:
    """Returns the largest divisor of `span` such that no run of that size crosses a group's end."""
    return math.gcd(span, spec.group_size) if spec.group_size and spec.groups > 1 else span


def _vector_tiles(spec: QuantizedLinearSpec, platform: Platform) -> Tiles:
    """Returns tiles for one token. Narrower codes get more rows, to share each input's cost."""
    codes_per_byte = CODES_PER_BYTE[spec.weight_type]
    warp_bytes = _LOAD_BYTES * (64 if platform.kind == "rocm" else 32)
    warps = min(next_power_of_two(ceil_div(spec.row_bytes, warp_bytes)), 4)
    rows = 4 * codes_per_byte
    step = warps * warp_bytes * codes_per_byte
    early = early_inputs(spec.inputs, step)
    return Tiles(rows=rows, width=1, step=step, warps=warps, early=early, start_next=Next.AT_ONCE)


def early_inputs(inputs: int, step: int) -> int:
    """Returns the inputs whose weights the vector kernel loads before it waits."""
    return min(ceil_div(inputs, step), _EARLY_STEPS) * step


def _tensor_core_tiles(tokens: int) -> Tiles:
    if tokens > _MAX_DECODE_TOKENS:
        return Tiles(rows=128, width=128, step=64, warps=8, stages=3)
    return Tiles(rows=64, width=max(next_power_of_two(tokens), 16), step=128, warps=4, stages=4)


def _splits(spec: QuantizedLinearSpec, platform: Platform, tiles: Tiles) -> int:
    """Returns the splits that give each processor two programs, if those have enough to read."""
    wanted = ceil_div(2 * platform.processors, ceil_div(spec.outputs, tiles.rows))
    return next_power_of_two(min(wanted, spec.inputs // 1024, 8))


def _halve(tiles: Tiles) -> Tiles | None:
    """Returns the tiles with half the step or half the rows, or None if they cannot shrink."""
    if tiles.step > 32:
        return tiles._replace(step=tiles.step // 2)
    return tiles._replace(rows=tiles.rows // 2) if tiles.rows > 32 else None


def shared_bytes(tiles: Tiles, spec: QuantizedLinearSpec) -> int:
    """Returns an upper bound of the shared memory that matrix tiles take."""
    codes = tiles.rows * tiles.step // CODES_PER_BYTE[spec.weight_type]
    groups = tiles.rows * tiles.step // _span(spec, tiles) * (spec.scale_dtype.itemsize + 1)
    stage = codes + groups + tiles.width * tiles.step * spec.dtype.itemsize
    widened = tiles.rows * tiles.step * spec.dtype.itemsize  # where they do not stay in registers
    sums = tiles.rows * tiles.width * 4  # needed only after the others
    return max(tiles.stages * stage + widened, sums)


def _scales_weights(spec: QuantizedLinearSpec, tiles: Tiles) -> bool:
    """Returns whether a kernel scales its weights before the product, and not its sums after."""
    if spec.groups == 1 or tiles.width == 1:
        return False
    one_group_a_step = (spec.group_size or 0) % tiles.step == 0
    is_narrow = tiles.width <= _MAX_DECODE_TOKENS  # which leaves registers for a second set of sums
    # Triton fetches ahead only loads of four bytes for each thread.
    is_pipelined = spec.scale_dtype == torch.float32 and not spec.zero_points
    return not (one_group_a_step and is_narrow and is_pipelined)


def _span(spec: QuantizedLinearSpec, tiles: Tiles) -> int:
    """Returns how many consecutive inputs take each scale and zero point that a step loads."""
    if tiles.width == 1:
        return _LOAD_BYTES * CODES_PER_BYTE[spec.weight_type]
    if not _scales_weights(spec, tiles) and not spec.zero_points:
        return tiles.step
    # A large group's values are loaded several times over, so that each thread has four bytes.
    itemsize = 1 if spec.zero_points else spec.scale_dtype.itemsize
    spans = max(4 * 32 * tiles.warps // (tiles.rows * itemsize), 2)
    return _within_group(spec, max(tiles.step // spans, 16))


def _scaled_weights_fit(spec: QuantizedLinearSpec) -> bool:
    """Returns whether a code times its scale is sure to be within the range of the dtype."""
    if spec.dtype != torch.float16:
        return True
    if spec.weight_type == "fp4":
        return spec.scale_dtype == torch.float8_e4m3fn
    # Integers times float16 scales are what a float16 model was rounded to.
    return spec.weight_type != "fp8" and spec.scale_dtype == torch.float16


def as_bytes(weight: QuantizedWeight) -> QuantizedWeight:
    """Returns the weight with its 8-bit tensors as uint8. Triton has no FP8 on older GPUs."""
    codes, scales, zero_points, global_scales = weight
    if scales.itemsize == 1:
        scales = scales.view(torch.uint8)
    return QuantizedWeight(codes.view(torch.uint8), scales, zero_points, global_scales)


def make_shape(
    spec: QuantizedLinearSpec, tiles: Tiles, platform: Platform, interleaved: bool = False
) -> Any:
    """Returns the kernels' compile-time constants for these tiles."""
    from turnout.ops.quantized_linear.triton_code import Shape

    return Shape(
        outputs=spec.outputs,
        inputs=spec.inputs,
        activation=spec.activation or "",
        weight_type=spec.weight_type,
        codes_per_byte=CODES_PER_BYTE[spec.weight_type],
        interleaved=interleaved,
        groups=spec.groups,
        group_size=spec.group_size or spec.inputs,
        rows=tiles.rows,
        width=tiles.width,
        step=tiles.step,
        span=_span(spec, tiles),
        splits=tiles.splits,
        stages=tiles.stages,
        early=tiles.early if platform.dependent_launch else 0,
        scale_weights=_scales_weights(spec, tiles),
        normalize=_scales_weights(spec, tiles) and not _scaled_weights_fit(spec),
    )


def launcher(
    spec: QuantizedLinearSpec, tiles: Tiles, platform: Platform, interleaved: bool = False
) -> Function:
    """Returns a function that launches the kernels for these tiles.

    With `interleaved`, the vector kernel reads codes in the order of `hopper_layout`.
    """
    from turnout.ops.quantized_linear import triton_code as code
    from turnout.ops.quantized_linear.triton_vector_code import quantized_vector_kernel

    shape = make_shape(spec, tiles, platform, interleaved)
    launch_options = options(platform, tiles.start_next, tiles.warps, num_stages=tiles.stages)
    kernel = code.quantized_matrix_kernel if tiles.width > 1 else quantized_vector_kernel
    merge_shape = shape._replace(rows=_MERGED_ROWS, width=1)
    merge_options = options(platform, Next.AT_ONCE)

    def run(
        x: torch.Tensor,
        weight: QuantizedWeight,
        bias: torch.Tensor | None,
        residual: torch.Tensor | None,
    ) -> torch.Tensor:
        weight = as_bytes(weight)
        tokens = x.shape[0]
        out = x.new_empty(tokens, spec.results)
        grid = ceil_div(spec.outputs, tiles.rows), ceil_div(tokens, tiles.width), tiles.splits
        if tiles.splits == 1:
            kernel[grid](x, *weight, bias, residual, out, tokens, shape, **launch_options)
            return out
        sums = x.new_empty(tokens, tiles.splits, spec.outputs, dtype=torch.float32)
        kernel[grid](x, *weight, None, None, sums, tokens, shape, **launch_options)
        merge_grid = ceil_div(spec.outputs, _MERGED_ROWS), tokens
        code.merge_splits_kernel[merge_grid](
            sums, bias, residual, out, merge_shape, **merge_options
        )
        return out

    return run


def build(spec: QuantizedLinearSpec, device: Device) -> Function:
    platform = device.platform
    by_count = [
        launcher(spec, choose_tiles(spec, platform, tokens), platform)
        for tokens in range(_MAX_DECODE_TOKENS + 2)
    ]

    def quantized_linear(
        x: torch.Tensor,
        weight: QuantizedWeight,
        bias: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        check_arguments(spec, x, weight, bias, residual)
        run = by_count[min(x.shape[0], _MAX_DECODE_TOKENS + 1)]
        out: torch.Tensor = run(x, weight, bias, residual)
        return out

    return quantized_linear


def _variants(spec: QuantizedLinearSpec, platform: Platform) -> list[int]:
    """Returns a token count for each kind of tile."""
    counts = range(_MAX_DECODE_TOKENS + 1, 0, -1)
    return sorted({choose_tiles(spec, platform, tokens): tokens for tokens in counts}.values())


HANDLES: dict[str, Any] = dict(
    dtype=FLOATS,
    outputs=ANY,
    inputs=ANY,
    weight_type=WEIGHT_TYPES,
    group_size=ANY,
    scale_dtype=SCALE_DTYPES,
    zero_points=ANY,
    shared_weight=ANY,
    bias=ANY,
)
KERNEL = triton_kernel(
    op=QUANTIZED_LINEAR,
    build=build,
    variants=_variants,
    handles=dict(HANDLES, activation=ACTIVATIONS, residual=ANY),
)
