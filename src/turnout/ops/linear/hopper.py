"""`linear` on Hopper: for a batch of decodes, and for long prompts with an activation to fuse.

Between those, cuBLAS is faster, because it has tiles of many sizes and so fills its last wave.
"""

from typing import Any, NamedTuple

import torch

from turnout.dispatch.kernel import ANY, ANY_COUNT
from turnout.dispatch.op import Function
from turnout.ops.launch import (
    Next,
    ceil_div,
    check_aligned,
    hopper_kernel,
    next_power_of_two,
    options,
)
from turnout.ops.linear.op import ACTIVATIONS, LINEAR, LinearSpec, check_arguments
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform

_WIDTHS = (16, 32, 64)  # tokens, for decoding
_RING_BYTES = 192 << 10  # which leaves room for the results, and none for a second program


class Tiles(NamedTuple):
    """The tile sizes and warps of a launch."""

    rows: int  # outputs
    width: int  # tokens
    step: int  # inputs at a time
    warps: int


_PREFILL_TILES = Tiles(rows=256, width=128, step=64, warps=8)


def decode_tiles(spec: LinearSpec, platform: Platform, width: int) -> Tiles:
    """Returns the tiles for up to `width` tokens that were fastest in a model on an H100."""
    tiles = Tiles(rows=64, width=width, step=128, warps=4)
    few_programs = 2 * ceil_div(spec.outputs, tiles.rows) <= platform.processors
    if few_programs and width == 64:
        return tiles._replace(width=32)
    if few_programs and width == 16:  # a step takes 0.2 µs at least, so they need long ones
        return tiles._replace(step=256)
    return tiles


def _launcher(spec: LinearSpec, tiles: Tiles, platform: Platform) -> Function:
    """Returns a `linear` that launches the kernel with these tiles."""
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    from turnout.ops.linear.hopper_code import Shape, linear_kernel

    half = spec.outputs // 2
    steps = max(ceil_div(spec.inputs, tiles.step), 2)  # a ring needs two stages
    stage_bytes = (tiles.rows + tiles.width) * tiles.step * spec.dtype.itemsize
    stages = min(_RING_BYTES // stage_bytes, steps)
    shape = Shape(half, steps, stages, spec.activation or "", weights_left=tiles.width in _WIDTHS)
    x_block = [tiles.width, tiles.step]
    x_layout = NVMMASharedLayout(128, 16, rank=2)
    weight_block = [2, tiles.rows // 2, tiles.step]
    weight_layout = NVMMASharedLayout(128, 16, rank=3)
    launch_options = options(platform, Next.AT_ONCE, tiles.warps)
    describe = TensorDescriptor.from_tensor

    def linear(
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        check_arguments(spec, x, weight, bias, residual)
        check_aligned(x=x, weight=weight)
        out = x.new_empty(x.shape[0], spec.results)
        num_tiles = ceil_div(x.shape[0], tiles.width) * ceil_div(spec.outputs, tiles.rows)
        if num_tiles:
            x_descriptor = describe(x, x_block, x_layout)
            weight_descriptor = describe(weight.view(2, half, -1), weight_block, weight_layout)
            linear_kernel[(min(num_tiles, platform.processors),)](
                x_descriptor,
                weight_descriptor,
                bias,
                residual,
                out,
                num_tiles,
                shape,
                **launch_options,
            )
        return out

    return linear


def build_decode(spec: LinearSpec, device: Device) -> Function:
    """Returns a `linear` that takes the narrowest tiles that hold its tokens."""
    platform = device.platform
    by_width = {
        width: _launcher(spec, decode_tiles(spec, platform, width), platform) for width in _WIDTHS
    }

    def linear(x: torch.Tensor, *others: torch.Tensor | None) -> Any:
        width = max(next_power_of_two(x.shape[0]), _WIDTHS[0])
        return by_width[width](x, *others)

    return linear


# The copy engine takes rows that are aligned to 16 bytes. Fewer outputs would leave most of the
# processors idle.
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
