"""The experts in plain Triton, for any GPU, on weights as the checkpoint stores them."""

from functools import partial

import torch

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.launch import FLOATS, shrink_to_fit, triton_kernel
from turnout.ops.mxfp4_moe.format import GROUP
from turnout.ops.mxfp4_moe.grouped import (
    WITHOUT_TENSOR_CORES,
    Strategy,
    Tiles,
    grouped_moe,
    max_token_counts,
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
    """Returns the strategies for the spec's dtype, shrunk to fit this device's shared memory."""

    def fitted(tiles: Tiles) -> Tiles:
        return shrink_to_fit(tiles, platform, partial(_shared_bytes, spec=spec), _halve)

    strategies = _STRATEGIES if spec.dtype == torch.bfloat16 else WITHOUT_TENSOR_CORES
    return [Strategy(fitted(gate_up), fitted(down), load) for gate_up, down, load in strategies]


def _halve(tiles: Tiles) -> Tiles | None:
    """Returns the tiles with half the step or half the rows, or None if they cannot shrink.

    Their width stays, because it sets a strategy's range.
    """
    if tiles.step > 1:
        return tiles._replace(step=tiles.step // 2)
    if tiles.rows > 32:
        return tiles._replace(rows=tiles.rows // 2, warps=min(tiles.warps, 4))
    return None


def _shared_bytes(tiles: Tiles, spec: MoeSpec) -> int:
    """Returns an upper bound of the shared memory that the tiles take."""
    itemsize = 2 if spec.dtype == torch.bfloat16 else 4
    packed_weights = tiles.step * tiles.rows * (GROUP // 2 + 1)
    inputs = tiles.step * tiles.width * GROUP * itemsize
    unpacked_weights = tiles.step * tiles.rows * GROUP * itemsize
    transposed_result = tiles.rows * tiles.width * itemsize  # needed only after the others
    return max(tiles.stages * (packed_weights + inputs) + unpacked_weights, transposed_result)


def build(spec: MoeSpec, device: Device) -> Function:
    from turnout.ops.mxfp4_moe.triton_code import product

    return grouped_moe(spec, device.platform, product, choose_strategies(spec, device.platform))


KERNEL = triton_kernel(
    op=MXFP4_MOE,
    build=build,
    variants=lambda spec, platform: max_token_counts(spec, choose_strategies(spec, platform)),
    handles=dict(dtype=FLOATS, experts=ANY, top_k=ANY, hidden=ANY, inner=ANY, limit=ANY, alpha=ANY),
)
