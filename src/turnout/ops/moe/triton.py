"""The experts in plain Triton, for any GPU, on weights in their canonical form."""

from functools import partial

import torch

from turnout.dispatch.op import Function
from turnout.ops.launch import (
    FLOATS,
    pipeline_stages,
    shrink_to_fit,
    triton_kernel,
)
from turnout.ops.moe.grouped import Product, Strategy, Tiles, grouped_moe, max_token_counts
from turnout.ops.moe.op import MOE
from turnout.ops.moe.spec import EVERY_LAYER, MAX_EXPERTS, PROJECTIONS, ExpertsSpec, ProjectionName
from turnout.ops.mxfp4_moe.format import GROUP as MXFP4_GROUP
from turnout.ops.quantized_linear import triton as quantized_linear
from turnout.ops.quantized_linear.format import CODES_PER_BYTE
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform

# Below this load, few pairs share an expert, so each may as well read its weights for itself.
_MAX_UNGROUPED_LOAD = 0.25
_VECTOR_SPAN = 16  # bytes of codes that a thread takes from a row in one step

# The fastest on an H100. Tiles are at least 16 wide, which AMD's matrix cores need.
_MXFP4_STRATEGIES = (
    Strategy(Tiles(64, 16, 256, 4, 3), Tiles(64, 16, 256, 4, 3, splits=2), grouped=False),
    Strategy(Tiles(64, 16, 128, 4, 3), Tiles(64, 16, 128, 4, 3), load=12),
    Strategy(Tiles(128, 64, 64, 4, 3), Tiles(128, 64, 64, 4, 3), load=64),
    Strategy(Tiles(128, 128, 64, 8, 3), Tiles(128, 128, 64, 8, 3), load=128),
)
# With no tensor cores to feed, the best on an H100 gives each thread one row and a few tokens.
MXFP4_WITHOUT_TENSOR_CORES = (
    Strategy(Tiles(32, 1, 64, 1, 2), Tiles(32, 1, 64, 1, 2, splits=2), grouped=False),
    Strategy(Tiles(128, 4, 32, 4, 2), Tiles(128, 4, 32, 4, 2), load=4),
)
_GROUPED_STRATEGIES = (
    Strategy(Tiles(64, 16, 128, 4, 3), Tiles(64, 16, 128, 4, 3), load=12),
    Strategy(Tiles(128, 64, 64, 4, 3), Tiles(128, 64, 64, 4, 3), load=64),
    Strategy(Tiles(128, 128, 64, 8, 3), Tiles(128, 128, 64, 8, 3), load=128),
)
_WITHOUT_TENSOR_CORES = Strategy(Tiles(64, 16, 32, 4, 2), Tiles(64, 16, 32, 4, 2), load=16)


def choose_strategies(spec: ExpertsSpec, platform: Platform) -> list[Strategy]:
    """Returns the strategies for the spec, shrunk to fit this device's shared memory."""

    def fitted(name: ProjectionName, tiles: Tiles) -> Tiles:
        tiles = tiles._replace(stages=pipeline_stages(tiles.stages, platform))
        return shrink_to_fit(tiles, platform, partial(shared_bytes, spec=spec, name=name), _halve)

    strategies: tuple[Strategy, ...]
    if spec.weight_type == "mxfp4":
        is_bfloat16 = spec.dtype == torch.bfloat16
        strategies = _MXFP4_STRATEGIES if is_bfloat16 else MXFP4_WITHOUT_TENSOR_CORES
    elif spec.dtype == torch.float32 or platform.arch == "sm_75":
        strategies = (_WITHOUT_TENSOR_CORES,)
    else:
        strategies = _GROUPED_STRATEGIES
    fitting = [
        strategy._replace(
            gate_up=fitted("gate_up", strategy.gate_up), down=fitted("down", strategy.down)
        )
        for strategy in strategies
    ]
    return [*vector_strategies(spec, platform), *fitting]


def vector_strategies(spec: ExpertsSpec, platform: Platform) -> list[Strategy]:
    """Returns the strategy for a few tokens, which needs no tensor cores, if the format has one."""
    if spec.weight_type == "mxfp4":
        return []
    if spec.weight_type is not None:
        layers = map(spec.linear_spec, PROJECTIONS)
        if not all(map(quantized_linear.has_whole_spans, layers)):
            return []
    # A program is one warp, which finds its expert with no barriers.
    codes_per_byte = CODES_PER_BYTE[spec.weight_type] if spec.weight_type else 1
    step = _VECTOR_SPAN * codes_per_byte * (64 if platform.kind == "rocm" else 32)
    down = Tiles(rows=4 * codes_per_byte, width=1, step=step, warps=1, stages=1)
    gate_up = down._replace(starts_next=True)
    if spec.weight_type is None:
        down = down._replace(step=step // 2)
    return [Strategy(gate_up, down, load=_MAX_UNGROUPED_LOAD, grouped=False)]


def _halve(tiles: Tiles) -> Tiles | None:
    """Returns the tiles with half the step or half the rows, or None if they cannot shrink.

    Their width stays, because it sets a strategy's range.
    """
    if tiles.step > 32:
        return tiles._replace(step=tiles.step // 2)
    if tiles.rows > 32:
        return tiles._replace(rows=tiles.rows // 2, warps=min(tiles.warps, 4))
    return None


def _linear_tiles(tiles: Tiles, inputs: int) -> quantized_linear.Tiles:
    """Returns the same tiles for the loops of `quantized_linear`."""
    early = quantized_linear.early_inputs(inputs, tiles.step) if tiles.width == 1 else 0
    return quantized_linear.Tiles(
        tiles.rows, tiles.width, tiles.step, tiles.warps, tiles.stages, tiles.splits, early
    )


def shared_bytes(tiles: Tiles, spec: ExpertsSpec, name: ProjectionName) -> int:
    """Returns an upper bound of the shared memory that the tiles take."""
    itemsize = spec.dtype.itemsize
    if spec.weight_type is None:
        stage = (tiles.rows + tiles.width) * tiles.step * itemsize
        return max(tiles.stages * stage, tiles.rows * tiles.width * 4)
    if spec.weight_type != "mxfp4":
        layer = spec.linear_spec(name)
        return quantized_linear.shared_bytes(_linear_tiles(tiles, layer.inputs), layer)

    itemsize = 2 if spec.dtype == torch.bfloat16 else 4
    packed_weights = tiles.rows * (tiles.step // 2 + tiles.step // MXFP4_GROUP)
    inputs = tiles.step * tiles.width * itemsize
    unpacked_weights = tiles.step * tiles.rows * itemsize
    transposed_result = tiles.rows * tiles.width * itemsize  # needed only after the others
    return max(tiles.stages * (packed_weights + inputs) + unpacked_weights, transposed_result)


def choose_product(
    spec: ExpertsSpec, name: ProjectionName, tiles: Tiles, platform: Platform
) -> Product:
    """Returns the product that reads the spec's weights in these tiles."""
    from turnout.ops.moe import mxfp4_code
    from turnout.ops.moe import triton_code as code

    is_vector = tiles.width == 1
    if spec.weight_type == "mxfp4":
        return Product(mxfp4_code.product)
    if spec.weight_type is None:
        return Product(code.dense_vector_product if is_vector else code.dense_product)
    layer = spec.linear_spec(name)
    shape = quantized_linear.make_shape(layer, _linear_tiles(tiles, layer.inputs), platform)
    return Product(code.quantized_vector_product if is_vector else code.quantized_product, shape)


def build(spec: ExpertsSpec, device: Device) -> Function:
    platform = device.platform
    return grouped_moe(spec, platform, choose_product, choose_strategies(spec, platform))


def variants(spec: ExpertsSpec, platform: Platform) -> list[int]:
    """Returns a token count for each strategy."""
    return max_token_counts(spec, choose_strategies(spec, platform))


HANDLES = dict(EVERY_LAYER, experts=range(1, MAX_EXPERTS + 1), weight_dtype=(None, *FLOATS))
KERNEL = triton_kernel(op=MOE, build=build, variants=variants, handles=HANDLES)
