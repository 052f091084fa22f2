"""`linear` in Triton, for the token counts of decoding."""

from typing import NamedTuple

import torch

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.launch import (
    FLOATS,
    Next,
    ceil_div,
    options,
    pipeline_stages,
    power_of_two,
    triton_kernel,
)
from turnout.ops.linear.op import ACTIVATIONS, LINEAR, LinearSpec, check_arguments
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform

MAX_TOKENS = 64
_FEW_OUTPUTS = 128  # as in a router


class Tiles(NamedTuple):
    """triton_code.Shape explains the fields that it shares. A width of 1 takes no tensor cores."""

    rows: int
    width: int
    step: int
    warps: int
    stages: int = 1
    parts: int = 1
    following: Next = Next.LATE


def choose_tiles(spec: LinearSpec, platform: Platform, tokens: int) -> Tiles:
    """The fastest on an H100, with no more stages than fit this device's shared memory."""
    whole, width = power_of_two(spec.inputs), max(power_of_two(tokens), 8)
    least = spec.outputs // spec.results  # rows, since a gate goes with its up projection
    if spec.outputs <= _FEW_OUTPUTS:  # all of the time is latency
        return (
            Tiles(least, 1, min(whole, 4096), 8)
            if tokens == 1
            else Tiles(2, 1, min(whole, 2048), 4)
        )
    if (
        tokens == 1 and whole <= 1024
    ):  # programs start at a limited rate, so each must have enough to read
        return Tiles(min(2048 // whole, 16), 1, whole, 4, following=Next.AT_ONCE)
    if (
        tokens == 1 and platform.dependent_launch
    ):  # in a model's layers, fetching 2,048 inputs early was the best
        rows, step, warps = (2, 256, 1) if spec.inputs < 8192 else (4, 1024, 4)
        return Tiles(
            rows, 1, step, warps, parts=min(2048, spec.inputs) // step, following=Next.AT_ONCE
        )
    if tokens == 1:
        return Tiles(least, 1, 512, least) if spec.inputs < 8192 else Tiles(least, 1, 1024, 2)
    if spec.dtype == torch.float32:  # no tensor cores: a thread takes a row
        tiles = Tiles(32, 4, 32, 1, 3)
    elif _tall(spec) or tokens > 16:
        # Fewer stages leave room for two or three programs on a processor, so that they all run in one wave.
        stages = {1: 6, 2: 4, 3: 3}.get(ceil_div(spec.outputs, 64 * platform.processors), 4)
        tiles = Tiles(64, min(max(width, 16), 64 if spec.outputs >= 4096 else 32), 128, 4, stages)
    else:
        tiles = Tiles(16, width, 64, 4, 5, parts=4)
    stage = (tiles.rows + tiles.width) * tiles.step * tiles.parts * spec.dtype.itemsize
    return tiles._replace(
        stages=max(min(pipeline_stages(tiles.stages, platform), platform.shared_memory // stage), 1)
    )


def _tall(spec: LinearSpec) -> bool:
    """Whether tiles of 64 rows make enough programs, each short enough, to keep an H100's memory busy."""
    return spec.outputs >= 2560 and spec.inputs <= 3.5 * spec.outputs


def fastest(spec: LinearSpec, platform: Platform) -> range:
    """Where it beat PyTorch on an H100, by `benchmarks/linear.py`. Other cards keep their vendor's product."""
    if spec.weight_dtype:  # which PyTorch must widen first
        return range(1, 17)
    if platform.arch != "sm_90" or spec.dtype == torch.float32:
        return range(0)
    if spec.outputs <= _FEW_OUTPUTS:
        most = min(4096 // spec.outputs, MAX_TOKENS) if spec.inputs <= 4096 else 1
    elif spec.inputs < 1024 and spec.outputs > 8192:
        most = 1
    elif _tall(spec):
        level_past_16 = 6144 < spec.outputs < 65536 or 3072 < spec.inputs <= spec.outputs <= 4096
        most = 16 if level_past_16 else 32
    else:
        most = 16 if spec.inputs <= 4096 else 8 if spec.outputs >= 2048 else 1
    return range(1, most + 1)


def _launcher(spec: LinearSpec, tiles: Tiles, platform: Platform) -> Function:
    from turnout.ops.linear.triton_code import Shape, matrix_kernel, vector_kernel

    kernel = matrix_kernel if tiles.width > 1 else vector_kernel
    launch = options(platform, tiles.following, tiles.warps, num_stages=tiles.stages)
    shape = Shape(
        spec.outputs,
        spec.inputs,
        spec.activation or "",
        tiles.rows,
        tiles.width,
        tiles.step,
        tiles.parts,
    )

    def run(x: torch.Tensor, *others: torch.Tensor | None) -> torch.Tensor:
        tokens = x.shape[0]
        out = x.new_empty(tokens, spec.results)
        grid = ceil_div(spec.outputs, tiles.rows), ceil_div(tokens, tiles.width)
        kernel[grid](x, *others, out, tokens, shape, **launch)
        return out

    return run


def build(spec: LinearSpec, device: Device) -> Function:
    platform = device.platform
    runs = [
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
        out: torch.Tensor = runs[min(x.shape[0], MAX_TOKENS)](x, weight, bias, residual)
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
