"""The experts on Hopper, which has no 4-bit tensor cores.

Weights are unpacked in registers, from a layout of their own.
"""

import torch

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.launch import triton_kernel
from turnout.ops.mxfp4_moe.grouped import (
    WITHOUT_TENSOR_CORES,
    Strategy,
    Tiles,
    grouped_moe,
    max_token_counts,
)
from turnout.ops.mxfp4_moe.hopper_layout import LAYOUT
from turnout.ops.mxfp4_moe.op import MXFP4_MOE, MoeSpec
from turnout.platforms.device import Device

# The fastest on an H100 for gpt-oss. Up to 8 tokens wide they use mma instructions, and from 16
# wgmma.
STRATEGIES = (
    Strategy(Tiles(16, 1, 8, 1, 3), Tiles(16, 1, 8, 1, 3, splits=2)),
    Strategy(Tiles(128, 8, 4, 4, 3), Tiles(64, 8, 8, 4, 3), load=0.625),
    Strategy(Tiles(256, 8, 2, 4, 3), Tiles(256, 8, 2, 4, 4), load=1.5),
    Strategy(Tiles(256, 32, 2, 4, 4, halvings=1), Tiles(256, 32, 2, 4, 4, halvings=1), load=26),
    Strategy(Tiles(128, 64, 4, 4, 3, halvings=2), Tiles(128, 64, 4, 4, 3, halvings=2), load=74),
    Strategy(Tiles(256, 128, 4, 8, 4, halvings=2), Tiles(256, 128, 4, 8, 4, halvings=2), load=128),
)


def choose_strategies(spec: MoeSpec) -> tuple[Strategy, ...]:
    """Returns the strategies for the spec's dtype."""
    return STRATEGIES if spec.dtype == torch.bfloat16 else WITHOUT_TENSOR_CORES


def build(spec: MoeSpec, device: Device) -> Function:
    from turnout.ops.mxfp4_moe.hopper_code import product

    return grouped_moe(spec, device.platform, product, choose_strategies(spec))


KERNEL = triton_kernel(
    op=MXFP4_MOE,
    provider="triton_hopper",
    build=build,
    platforms=("cuda",),
    archs=("sm_90",),
    priority=20,
    layout=LAYOUT,
    variants=lambda spec, platform: max_token_counts(spec, choose_strategies(spec)),
    handles=dict(
        dtype=(torch.bfloat16, torch.float32),
        experts=ANY,
        top_k=ANY,
        hidden=ANY,
        inner=ANY,
        limit=ANY,
        alpha=ANY,
    ),
)
