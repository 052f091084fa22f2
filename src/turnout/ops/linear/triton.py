"""`linear` in Triton, for the token counts of decoding."""

from typing import NamedTuple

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
    triton_kernel,
)
from turnout.ops.linear.op import ACTIVATIONS, LINEAR, LinearSpec, check_arguments
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform

MAX_TOKENS = 64
_FEW_OUTPUTS = 128  # as in a router


class Tiles(NamedTuple):
    """The tile sizes and launch settings of a kernel.

    `triton_code.Shape` explains the fields that it shares. A width of 1 uses no tensor cores.
    """

    rows: int
    width: int
    step: int
    warps: int
    stages: int = 1
    parts: int = 1
    start_next: Next = Next.LATE


def choose_tiles(spec: LinearSpec, platform: Platform, tokens: int) -> Tiles:
    """Returns the fastest tiles on an H100, with no more stages than fit this device."""
    if tokens == 1:
        return _single_token_tiles(spec, platform)
    if spec.outputs <= _FEW_OUTPUTS:  # all of the time is latency
        return Tiles(rows=2, width=1, step=min(next_power_of_two(spec.inputs), 2048), warps=4)
    tiles = _matrix_tiles(spec, platform, tokens)
    stage_bytes = (tiles.rows + tiles.width) * tiles.step * tiles.parts * spec.dtype.itemsize
    stages = min(pipeline_stages(tiles.stages, platform), platform.shared_memory // stage_bytes)
    return tiles._replace(stages=max(stages, 1))


def _single_token_tiles(spec: LinearSpec, platform: Platform) -> Tiles:
    padded_inputs = next_power_of_two(spec.inputs)
    min_rows = spec.outputs // spec.results  # a gate goes with its up projection
    if spec.outputs <= _FEW_OUTPUTS:  # all of the time is latency
        return Tiles(rows=min_rows, width=1, step=min(padded_inputs, 4096), warps=8)
    if padded_inputs <= 1024:
        # Programs start at a limited rate, so each must have enough to read.
        rows = min(2048 // padded_inputs, 16)
        return Tiles(rows=rows, width=1, step=padded_inputs, warps=4, start_next=Next.AT_ONCE)
    if platform.dependent_launch:
        if spec.inputs < 8192:
            tiles = Tiles(rows=2, width=1, step=256, warps=1)
        else:
            tiles = Tiles(rows=4, width=1, step=1024, warps=4)
        # In a model's layers, fetching 2,048 inputs early was the best.
        early_steps = min(2048, spec.inputs) // tiles.step
        return tiles._replace(parts=early_steps, start_next=Next.AT_ONCE)
    if spec.inputs < 8192:
        return Tiles(rows=min_rows, width=1, step=512, warps=min_rows)
    return Tiles(rows=min_rows, width=1, step=1024, warps=2)


def _matrix_tiles(spec: LinearSpec, platform: Platform, tokens: int) -> Tiles:
    if spec.dtype == torch.float32:  # with no tensor cores, a thread takes a row
        return Tiles(rows=32, width=4, step=32, warps=1, stages=3)
    width = max(next_power_of_two(tokens), 8)
    if tokens <= 16 and not _is_tall(spec):
        return Tiles(rows=16, width=width, step=64, warps=4, stages=5, parts=4)
    # Fewer stages leave room for two or three programs on a processor, so all run in one wave.
    programs_per_processor = ceil_div(spec.outputs, 64 * platform.processors)
    stages = {1: 6, 2: 4, 3: 3}.get(programs_per_processor, 4)
    max_width = 64 if spec.outputs >= 4096 else 32
    return Tiles(rows=64, width=min(max(width, 16), max_width), step=128, warps=4, stages=stages)


def _is_tall(spec: LinearSpec) -> bool:
    """Returns whether tiles of 64 rows make enough short programs to keep an H100's memory busy."""
    return spec.outputs >= 2560 and spec.inputs <= 3.5 * spec.outputs


def fastest(spec: LinearSpec, platform: Platform) -> range:
    """Returns the token counts at which this kernel beat PyTorch on an H100.

    They come from `benchmarks/linear.py`. Other cards keep their vendor's product.
    """
    if spec.weight_dtype:  # which PyTorch must widen first
        return range(1, 17)
    if platform.arch != "sm_90" or spec.dtype == torch.float32:
        return range(0)
    if spec.outputs <= _FEW_OUTPUTS:
        max_tokens = min(4096 // spec.outputs, MAX_TOKENS) if spec.inputs <= 4096 else 1
    elif spec.inputs < 1024 and spec.outputs > 8192:
        max_tokens = 1
    elif _is_tall(spec):
        level_past_16 = 6144 < spec.outputs < 65536 or 3072 < spec.inputs <= spec.outputs <= 4096
        max_tokens = 16 if level_past_16 else 32
    elif spec.inputs <= 4096:
        max_tokens = 16
    else:
        max_tokens = 8 if spec.outputs >= 2048 else 1
    return range(1, max_tokens + 1)


def _launcher(spec: LinearSpec, tiles: Tiles, platform: Platform) -> Function:
    """Returns a function that launches the kernel for these tiles."""
    from turnout.ops.linear.triton_code import Shape, matrix_kernel, vector_kernel

    kernel = matrix_kernel if tiles.width > 1 else vector_kernel
    launch_options = options(platform, tiles.start_next, tiles.warps, num_stages=tiles.stages)
    shape = Shape(
        outputs=spec.outputs,
        inputs=spec.inputs,
        activation=spec.activation or "",
        rows=tiles.rows,
        width=tiles.width,
        step=tiles.step,
        parts=tiles.parts,
    )

    def run(x: torch.Tensor, *others: torch.Tensor | None) -> torch.Tensor:
        tokens = x.shape[0]
        out = x.new_empty(tokens, spec.results)
        grid = ceil_div(spec.outputs, tiles.rows), ceil_div(tokens, tiles.width)
        kernel[grid](x, *others, out, tokens, shape, **launch_options)
        return out

    return run


def build(spec: LinearSpec, device: Device) -> Function:
    platform = device.platform
    by_count = [
        _launcher(spec, choose_tiles(spec, platform, tokens), platform)
        for tokens in range(MAX_TOKENS + 1)
    ]

    def linear(
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        check_arguments(spec, x, weight, bias, residual)
        out: torch.Tensor = by_count[min(x.shape[0], MAX_TOKENS)](x, weight, bias, residual)
        return out

    return linear


KERNEL = triton_kernel(
    op=LINEAR,
    build=build,
    tokens=range(1, MAX_TOKENS + 1),
    fastest=fastest,
    variants=lambda spec, platform: (1, 8, 16, 32, 64),
    handles=dict(
        dtype=FLOATS,
        weight_dtype=(None, torch.bfloat16, torch.float16),
        outputs=ANY,
        inputs=ANY,
        bias=ANY,
        activation=ACTIVATIONS,
        residual=ANY,
    ),
)
