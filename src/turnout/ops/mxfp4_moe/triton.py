"""The experts in plain Triton, for any GPU, on weights as the checkpoint stores them."""

import torch

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.launch import FLOATS, triton_kernel
from turnout.ops.mxfp4_moe.format import GROUP
from turnout.ops.mxfp4_moe.grouped import (
    WITHOUT_TENSOR_CORES,
    Strategy,
    Tiles,
    grouped_moe,
    most_tokens,
)
from turnout.ops.mxfp4_moe.op import MXFP4_MOE, MoeSpec
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform

# The fastest on an H100. Tiles are at least 16 wide, which AMD's matrix cores need.
_STRATEGIES = (
    Strategy(Tiles(64, 16, 8, 4, 3), Tiles(64, 16, 8, 4, 3, splits=2)),
    Strategy(Tiles(64, 16, 4, 4, 3), Tiles(64, 16, 4, 4, 3), load=12),
    Strategy(Tiles(128, 64, 2, 4, 3), Tiles(128, 64, 2, 4, 3), load=64),
    Strategy(Tiles(128, 128, 2, 8, 3), Tiles(128, 128, 2, 8, 3), load=128),
)


def choose_strategies(spec: MoeSpec, platform: Platform) -> list[Strategy]:
    return [
        Strategy(_fitted(gate_up, spec, platform), _fitted(down, spec, platform), load)
        for gate_up, down, load in (
            _STRATEGIES if spec.dtype == torch.bfloat16 else WITHOUT_TENSOR_CORES
        )
    ]


def _fitted(tiles: Tiles, spec: MoeSpec, platform: Platform) -> Tiles:
    """Shrunk until they fit this device's shared memory. Their width stays, because it sets a strategy's range."""
    while _shared_bytes(tiles, spec) > platform.shared_memory > 0:
        if tiles.stages > 2:
            tiles = tiles._replace(stages=tiles.stages - 1)
        elif tiles.step > 1:
            tiles = tiles._replace(step=tiles.step // 2)
        elif tiles.rows > 32:
            tiles = tiles._replace(rows=tiles.rows // 2, warps=min(tiles.warps, 4))
        else:
            return tiles._replace(stages=1)
    return tiles


def _shared_bytes(tiles: Tiles, spec: MoeSpec) -> int:
    """An upper bound: each stage's packed weights and inputs, the unpacked weights, and then the transposed result."""
    size = 2 if spec.dtype == torch.bfloat16 else 4
    stage = tiles.step * (tiles.rows * (GROUP // 2 + 1) + tiles.width * GROUP * size)
    return max(
        tiles.stages * stage + tiles.step * tiles.rows * GROUP * size,
        tiles.rows * tiles.width * size,
    )


def build(spec: MoeSpec, device: Device) -> Function:
    from turnout.ops.mxfp4_moe.triton_code import product

    return grouped_moe(spec, device.platform, product, choose_strategies(spec, device.platform))


KERNEL = triton_kernel(
    op=MXFP4_MOE,
    build=build,
    variants=lambda spec, platform: most_tokens(spec, choose_strategies(spec, platform)),
    handles=dict(dtype=FLOATS, experts=ANY, top_k=ANY, hidden=ANY, inner=ANY, limit=ANY, alpha=ANY),
)
