"""`linear` on Hopper: for a batch of decodes, and for long prompts where there is an activation to fuse.

Between those, cuBLAS is faster, because it has tiles of many sizes and so fills its last wave.
"""

from typing import Any, NamedTuple

import torch

from turnout.dispatch.kernel import ANY, ANY_COUNT
from turnout.dispatch.op import Function
from turnout.ops.launch import Next, ceil_div, expect_aligned, hopper_kernel, options, power_of_two
from turnout.ops.linear.op import ACTIVATIONS, LINEAR, LinearSpec, check_arguments
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform

_WIDTHS = (16, 32, 64)  # tokens, for decoding
_RING_BYTES = 192 << 10  # which leaves room for the results, and none for a second program


class Tiles(NamedTuple):
    rows: int  # outputs
    width: int  # tokens
    step: int  # inputs at a time
    warps: int


_PREFILL_TILES = Tiles(256, 128, 64, 8)


def decode_tiles(spec: LinearSpec, platform: Platform, width: int) -> Tiles:
    """The fastest in a model's layers on an H100. A step takes 0.2 µs at least, so few programs need long ones."""
    few = 2 * ceil_div(spec.outputs, 64) <= platform.processors
    return Tiles(64, 32 if few and width == 64 else width, 256 if few and width == 16 else 128, 4)


def _launcher(spec: LinearSpec, tiles: Tiles, platform: Platform) -> Function:
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    from turnout.ops.linear.hopper_code import Shape, linear_kernel

    half, steps = (
        spec.outputs // 2,
        max(ceil_div(spec.inputs, tiles.step), 2),
    )  # a ring needs two stages
    stages = min(
        _RING_BYTES // ((tiles.rows + tiles.width) * tiles.step * spec.dtype.itemsize), steps
    )
    shape = Shape(half, steps, stages, spec.activation or "", weights_left=tiles.width in _WIDTHS)
    inputs = [tiles.width, tiles.step], NVMMASharedLayout(128, 16, rank=2)
    halves = [2, tiles.rows // 2, tiles.step], NVMMASharedLayout(128, 16, rank=3)
    launch, describe = options(platform, Next.AT_ONCE, tiles.warps), TensorDescriptor.from_tensor

    def linear(
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        check_arguments(spec, x, weight, bias, residual)
        expect_aligned(x=x, weight=weight)
        out = x.new_empty(x.shape[0], spec.results)
        if count := ceil_div(x.shape[0], tiles.width) * ceil_div(spec.outputs, tiles.rows):
            operands = describe(x, *inputs), describe(weight.view(2, half, -1), *halves)
            linear_kernel[(min(count, platform.processors),)](
                *operands, bias, residual, out, count, shape, **launch
            )
        return out

    return linear


def build_decode(spec: LinearSpec, device: Device) -> Function:
    runs = {
        each: _launcher(spec, decode_tiles(spec, device.platform, each), device.platform)
        for each in _WIDTHS
    }
    return lambda x, *others: runs[max(power_of_two(x.shape[0]), _WIDTHS[0])](x, *others)


# The copy engine takes rows that are aligned to 16 bytes. Fewer outputs would leave most of the processors idle.
_HANDLES: dict[str, Any] = dict(
    outputs=range(2048, 1 << 24, 16), inputs=range(8, 1 << 24, 8), bias=ANY, residual=ANY
)
DECODE = hopper_kernel(
    op=LINEAR,
    build=build_decode,
    tokens=range(2, _WIDTHS[-1] + 1),
    # Its gain is in what it fetches while the kernel before still runs.
    fastest=lambda spec, platform: ANY_COUNT if platform.dependent_launch else range(0),
    variants=lambda spec, platform: _WIDTHS,
    handles=dict(_HANDLES, activation=ACTIVATIONS),
)
PREFILL = hopper_kernel(
    op=LINEAR,
    provider="gluon_hopper_prefill",
    build=lambda spec, device: _launcher(spec, _PREFILL_TILES, device.platform),
    tokens=ANY_COUNT[1536:],
    variants=lambda spec, platform: (1537,),
    handles=dict(_HANDLES, activation=ACTIVATIONS[1:]),
)
