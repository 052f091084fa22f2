"""gpt-oss's experts on Hopper, which has no 4-bit tensor cores.

The kernels are those of `moe`. Weights are unpacked in registers, from a layout of their own.
"""

import torch

from turnout.dispatch.op import Function
from turnout.ops.launch import triton_kernel
from turnout.ops.moe.grouped import Product, Strategy, Tiles, grouped_moe, max_token_counts
from turnout.ops.moe.spec import ExpertsSpec
from turnout.ops.moe.triton import MXFP4_WITHOUT_TENSOR_CORES
from turnout.ops.mxfp4_moe.hopper_layout import LAYOUT
from turnout.ops.mxfp4_moe.op import MXFP4_MOE, from_general
from turnout.ops.mxfp4_moe.triton import HANDLES
from turnout.platforms.device import Device

# The fastest on an H100 for gpt-oss. Up to 8 tokens wide they use mma instructions, and from 16
# wgmma.
STRATEGIES = (
    Strategy(Tiles(16, 1, 256, 1, 3), Tiles(16, 1, 256, 1, 3, splits=2), grouped=False),
    Strategy(Tiles(128, 8, 128, 4, 3), Tiles(64, 8, 256, 4, 3), load=0.625),
    Strategy(Tiles(256, 8, 64, 4, 3), Tiles(256, 8, 64, 4, 4), load=1.5),
    Strategy(Tiles(256, 32, 64, 4, 4, halvings=1), Tiles(256, 32, 64, 4, 4, halvings=1), load=26),
    Strategy(Tiles(128, 64, 128, 4, 3, halvings=2), Tiles(128, 64, 128, 4, 3, halvings=2), load=74),
    Strategy(
        Tiles(256, 128, 128, 8, 4, halvings=2), Tiles(256, 128, 128, 8, 4, halvings=2), load=128
    ),
)


def choose_strategies(spec: ExpertsSpec) -> tuple[Strategy, ...]:
    """Returns the strategies for the spec's dtype."""
    return STRATEGIES if spec.dtype == torch.bfloat16 else MXFP4_WITHOUT_TENSOR_CORES


def build(spec: ExpertsSpec, device: Device) -> Function:
    from turnout.ops.mxfp4_moe.hopper_code import product

    return grouped_moe(spec, device.platform, lambda *_: Product(product), choose_strategies(spec))


KERNEL = triton_kernel(
    op=MXFP4_MOE,
    provider="triton_hopper",
    build=from_general(build),
    platforms=("cuda",),
    archs=("sm_90",),
    priority=20,
    layout=LAYOUT,
    variants=lambda spec, platform: max_token_counts(spec.general, choose_strategies(spec.general)),
    handles=dict(HANDLES, dtype=(torch.bfloat16, torch.float32)),
)
