"""The experts on Hopper, with tiles that were tuned on an H100 for each width of weight."""

import math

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

# The fastest on an H100 for the experts of Qwen3-30B-A3B and Qwen3.5-35B-A3B.
_DENSE_STRATEGIES = (
    Strategy(Tiles(64, 16, 128, 4, 4), Tiles(64, 16, 128, 4, 4), load=12),
    Strategy(Tiles(128, 64, 128, 4, 4), Tiles(128, 64, 64, 4, 4), load=64),
    Strategy(
        Tiles(256, 128, 64, 8, 4, halvings=1), Tiles(256, 128, 64, 8, 4, halvings=1), load=128
    ),
)
# Tiles that are 8 wide or have two warps use mma instructions, for which Triton widens codes in
# half the instructions that it takes for wgmma.
_QUANTIZED_STRATEGIES = (
    Strategy(Tiles(16, 8, 512, 1, 3), Tiles(64, 8, 256, 4, 3), load=5),
    Strategy(Tiles(32, 16, 256, 1, 3), Tiles(64, 16, 256, 2, 3), load=12),
    Strategy(Tiles(64, 32, 128, 2, 4), Tiles(64, 32, 128, 2, 4), load=40),
    Strategy(
        Tiles(128, 128, 64, 4, 3, halvings=1), Tiles(128, 128, 64, 4, 3, halvings=1), load=128
    ),
)
_FOUR_BIT_STRATEGIES = (
    Strategy(Tiles(64, 8, 256, 4, 3), Tiles(64, 8, 256, 4, 3), load=5),
    Strategy(Tiles(64, 16, 256, 2, 3), Tiles(64, 16, 256, 2, 3), load=12),
    *_QUANTIZED_STRATEGIES[2:],
)


def choose_strategies(spec: ExpertsSpec, platform: Platform) -> list[Strategy]:
    """Returns the strategies for the spec's weights, with steps that divide their inputs."""
    strategies: tuple[Strategy, ...] = _QUANTIZED_STRATEGIES
    if spec.weight_type is None:
        strategies = _DENSE_STRATEGIES
    elif spec.weight_type in ("int4", "fp4"):
        strategies = _FOUR_BIT_STRATEGIES
    fitting = [
        strategy._replace(
            gate_up=_with_even_steps(strategy.gate_up, spec.hidden),
            down=_with_even_steps(strategy.down, spec.inner),
        )
        for strategy in strategies
    ]
    return [*portable.vector_strategies(spec, platform), *fitting]


def _with_even_steps(tiles: Tiles, inputs: int) -> Tiles:
    """Returns the tiles with a step that divides the inputs, unless that is less than a block."""
    shortest = min(tiles.step, BLOCK_ROWS)
    return tiles._replace(step=max(math.gcd(tiles.step, inputs), shortest))


def choose_product(
    spec: ExpertsSpec, name: ProjectionName, tiles: Tiles, platform: Platform
) -> Product:
    """Returns the product for FP8 blocks where it applies, and otherwise the portable one."""
    from turnout.ops.moe.hopper_code import block_product

    outputs, inputs = spec.shapes[name]
    has_blocks = spec.weight_type == "fp8" and spec.block_scales and spec.group_size == BLOCK_ROWS
    has_whole_blocks = outputs % BLOCK_ROWS == 0 and inputs % BLOCK_ROWS == 0
    if has_blocks and has_whole_blocks and tiles.width > 1 and tiles.step >= BLOCK_ROWS:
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
