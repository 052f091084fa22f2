"""`linear` on Hopper, for more than one token."""

import bisect
from typing import NamedTuple

import torch

from turnout.dispatch.device import Device
from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.dispatch.platform import Platform
from turnout.ops.launch import Next, ceil_div, expect_aligned, hopper_kernel, options
from turnout.ops.linear.op import ACTIVATIONS, LINEAR, LinearSpec, check_arguments

_LIMITS = (16, 32, 64, 512)  # the token counts up to which each shape of tile serves. The last serves any more too.


class Tiles(NamedTuple):
    rows: int
    width: int
    step: int
    warps: int
    stages: int
    swap: bool
    each: int


def choose_tiles(spec: LinearSpec, platform: Platform, tokens: int) -> Tiles:
    """The fastest on an H100."""
    if tokens > 64:
        return Tiles(256, 128, 64, 8, 4, False, 1)
    return Tiles(64, tokens, 64, 4, 6, True, 2)


def _launcher(spec: LinearSpec, tiles: Tiles, platform: Platform) -> Function:
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    from turnout.ops.linear.hopper_code import Shape, linear_kernel

    half, steps = spec.outputs // 2, max(ceil_div(spec.inputs, tiles.step), 2)  # a ring takes two stages
    shape = Shape(half, steps, spec.activation or "", min(tiles.stages, steps), tiles.swap)
    layouts, launch = (
        [NVMMASharedLayout(128, 16, rank) for rank in (2, 3)],
        options(platform, Next.AT_ONCE, tiles.warps),
    )

    def run(x: torch.Tensor, weight: torch.Tensor, *others: torch.Tensor | None) -> torch.Tensor:
        tokens = x.shape[0]
        out, count = (
            x.new_empty(tokens, spec.results),
            ceil_div(tokens, tiles.width) * ceil_div(spec.outputs, tiles.rows),
        )
        if tokens:
            inputs = TensorDescriptor.from_tensor(x, [tiles.width, tiles.step], layouts[0])
            halves = TensorDescriptor.from_tensor(
                weight.view(2, half, -1), [2, tiles.rows // 2, tiles.step], layouts[1]
            )
            grid = (min(count, tiles.each * platform.processors),)
            linear_kernel[grid](inputs, halves, *others, out, count, shape, **launch)
        return out

    return run


def build(spec: LinearSpec, device: Device) -> Function:
    runs = [_launcher(spec, choose_tiles(spec, device.platform, tokens), device.platform) for tokens in _LIMITS]

    def linear(
        x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        check_arguments(spec, x, weight, bias, residual)
        expect_aligned(x=x, weight=weight)
        out: torch.Tensor = runs[bisect.bisect_left(_LIMITS, x.shape[0], hi=len(runs) - 1)](x, weight, bias, residual)
        return out

    return linear


KERNEL = hopper_kernel(
    op=LINEAR,
    build=build,
    fastest=lambda spec, platform: range(0),
    variants=lambda spec, platform: _LIMITS,
    handles=dict(  # the copy engine takes rows that are aligned to 16 bytes
        outputs=range(256, 1 << 24, 16), inputs=range(8, 1 << 24, 8), bias=ANY, activation=ACTIVATIONS, residual=ANY
    ),
)
