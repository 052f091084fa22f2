"""The experts on Hopper, with tiles that were tuned on an H100 for each width of weight."""

from turnout.dispatch.op import Function
from turnout.ops.launch import FLOATS, triton_kernel
from turnout.ops.moe import triton as portable
from turnout.ops.moe.grouped import Product, Strategy, Tiles, grouped_moe, max_token_counts
from turnout.ops.moe.op import MOE
from turnout.ops.moe.spec import ExpertsSpec, ProjectionName
from turnout.ops.quantized_linear.format import WEIGHT_TYPES
from turnout.ops.w8a8_linear.op import BLOCK_ROWS
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform

_STRATEGIES = (
    Strategy(Tiles(64, 8, 128, 4, 4), Tiles(128, 8, 128, 4, 3), load=4),
    Strategy(Tiles(128, 32, 128, 4, 3), Tiles(128, 32, 128, 4, 3), load=24),
    Strategy(Tiles(128, 128, 64, 8, 3), Tiles(128, 128, 64, 8, 3), load=128),
)
_MAX_BLOCK_WIDTH = 64


def choose_strategies(spec: ExpertsSpec, platform: Platform) -> list[Strategy]:
    return [*portable.vector_strategies(spec, platform), *_STRATEGIES]


def choose_product(
    spec: ExpertsSpec, name: ProjectionName, tiles: Tiles, platform: Platform
) -> Product:
    """Returns the product for FP8 blocks where it applies, and otherwise the portable one."""
    from turnout.ops.moe.hopper_code import block_product

    outputs, inputs = spec.shapes[name]
    has_blocks = spec.weight_type == "fp8" and spec.block_scales and spec.group_size == BLOCK_ROWS
    has_whole_blocks = tiles.step % BLOCK_ROWS == 0 and inputs % (tiles.step * tiles.splits) == 0
    if has_blocks and has_whole_blocks and outputs % 2 == 0 and 1 < tiles.width <= _MAX_BLOCK_WIDTH:
        return Product(block_product, tiles.stages)
    return portable.choose_product(spec, name, tiles, platform)


def build(spec: ExpertsSpec, device: Device) -> Function:
    platform = device.platform
    return grouped_moe(spec, platform, choose_product, choose_strategies(spec, platform))


KERNEL = triton_kernel(
    op=MOE,
    provider="triton_hopper",
    build=build,
    platforms=("cuda",),
    archs=("sm_90",),
    priority=20,
    variants=lambda spec, platform: max_token_counts(spec, choose_strategies(spec, platform)),
    handles=dict(
        portable.HANDLES, dtype=FLOATS[:2], weight_dtype=(None,), weight_type=(None, *WEIGHT_TYPES)
    ),
)
