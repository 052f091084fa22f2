"""Device code for `linear` on Hopper.

It is in Gluon, so that weights are on their way while the kernel before still runs. A tile takes
its rows from both halves of the weight, which for SwiGLU are the gates and their up projections. A
program takes tiles in turn, and the copy engine keeps a ring of stages filled from one tile into
the next.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from turnout.ops.chain_code import wait
from turnout.ops.gluon_names_code import load_tile
from turnout.ops.linear.triton_code import activate, swiglu

_BAND = gl.constexpr(2048)  # tokens whose tiles run together, and share weights through the cache


class Shape(NamedTuple):
    """The compile-time constants of the kernel."""

    half: int  # of the weight's rows
    steps: int
    stages: int
    activation: str
    # A product's left operand has at least 64 rows, which few tokens would not fill.
    weights_left: bool


@gluon.jit
def count_waves(tiles: gl.tensor) -> gl.tensor:
    """Returns the number of tiles that this program takes."""
    return gl.cdiv(tiles - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def locate_tile(
    wave: gl.tensor,
    tokens: gl.tensor,
    WIDTH: gl.constexpr,
    ROWS: gl.constexpr,
    S: gl.constexpr,
    SPLITS: gl.constexpr = 1,
) -> gl.tuple:
    """Returns the first token of this program's tile, and its first row in each half.

    SPLITS programs in a row have the same tile.
    """
    IN_BAND: gl.constexpr = (S.half + ROWS - 1) // ROWS * (_BAND // WIDTH)
    number = (wave * gl.num_programs(0) + gl.program_id(0)) // SPLITS
    first = number // IN_BAND * _BAND
    offset = number % IN_BAND
    across = gl.cdiv(gl.maximum(gl.minimum(tokens - first, _BAND), 1), WIDTH)
    return first + offset % across * WIDTH, offset // across * ROWS


@gluon.jit
def _store_half(
    acc: gl.tensor,
    targets: gl.tuple,
    first: gl.tensor,
    column: gl.tensor,
    stop: gl.tensor,
    S: gl.constexpr,
) -> None:
    """Stores half of a tile, from the `first` token and `column` on, short of the column `stop`."""
    residual, out, tokens = targets
    ACROSS: gl.constexpr = min(acc.shape[1] // 8, 8)
    STORED: gl.constexpr = gl.BlockedLayout(
        [1, 8], [32 // ACROSS, ACROSS], [gl.num_warps(), 1], [1, 0]
    )
    result = gl.convert_layout(acc.to(out.dtype.element_ty), STORED)
    token = first + gl.arange(0, acc.shape[0], gl.SliceLayout(1, STORED))[:, None]
    column += gl.arange(0, acc.shape[1], gl.SliceLayout(0, STORED))[None, :]
    offset = token.to(gl.int64) * (S.half if S.activation == "swiglu" else 2 * S.half) + column
    mask = (token < tokens) & (column < stop)
    if residual is not None:
        result += gl.load(residual + offset, mask)
    gl.store(out + offset, result, mask)


@gluon.jit
def finish_tile(
    low: gl.tensor,
    high: gl.tensor,
    targets: gl.tuple,
    first: gl.tensor,
    row: gl.tensor,
    S: gl.constexpr,
) -> None:
    """Applies the activation to the sums from each half of the weight, and stores the results."""
    if S.activation == "swiglu":
        _store_half(swiglu(low, high), targets, first, row, S.half, S)
    else:
        _store_half(activate(low, S), targets, first, row, S.half, S)
        _store_half(activate(high, S), targets, first, S.half + row, 2 * S.half, S)


@gluon.jit(do_not_specialize=["tiles"])
def linear_kernel(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    bias: gl.tensor,
    residual: gl.tensor,
    out: gl.tensor,
    tiles: gl.tensor,
    S: gl.constexpr,
    NEXT: gl.constexpr,
) -> None:
    """Computes this program's tiles of the product, one in each wave."""
    WIDTH: gl.constexpr = x.block_shape[0]
    STEP: gl.constexpr = x.block_shape[1]
    ROWS: gl.constexpr = weight.block_shape[1]
    STAGES: gl.constexpr = S.stages
    BYTES: gl.constexpr = x.block_type.nbytes + weight.block_type.nbytes
    SUMS: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [gl.num_warps(), 1], [16, WIDTH if S.weights_left else 2 * ROWS, 16]
    )
    BY_TOKEN: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [gl.num_warps(), 1], [1, 0])
    inputs = gl.allocate_shared_memory(x.dtype, [STAGES, WIDTH, STEP], x.layout)
    weights = gl.allocate_shared_memory(x.dtype, [STAGES, 2, ROWS, STEP], weight.layout)
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    waves = count_waves(tiles)
    first, row = locate_tile(waves * 0, x.shape[0], WIDTH, ROWS, S)
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), 1)
    for stage in gl.static_range(STAGES):
        mbarrier.expect(filled.index(stage), BYTES)
        load_tile(weight, [0, row, stage * STEP], filled.index(stage), weights.index(stage))
    wait(NEXT)
    for stage in gl.static_range(STAGES):
        load_tile(x, [first, stage * STEP], filled.index(stage), inputs.index(stage))

    turn = 0
    for wave in range(waves):
        next_first, next_row = locate_tile(wave + 1, x.shape[0], WIDTH, ROWS, S)
        acc = gl.zeros([2 * ROWS, WIDTH] if S.weights_left else [WIDTH, 2 * ROWS], gl.float32, SUMS)
        pending = warpgroup_mma_init(acc)
        for step in range(S.steps):
            slot = turn % STAGES
            mbarrier.wait(filled.index(slot), turn // STAGES & 1)
            weight_tile = weights.index(slot).reshape([2 * ROWS, STEP])
            if S.weights_left:
                pending = warpgroup_mma(
                    weight_tile, inputs.index(slot).permute([1, 0]), pending, is_async=True
                )
            else:
                pending = warpgroup_mma(
                    inputs.index(slot), weight_tile.permute([1, 0]), pending, is_async=True
                )
            pending = warpgroup_mma_init(warpgroup_mma_wait(1, [pending]))
            # The product before this one has ended, so its stage is free.
            free = (turn + STAGES - 1) % STAGES
            ahead = step + STAGES - 1
            same_tile = ahead < S.steps
            needed = (turn > 0) & (same_tile | (wave + 1 < waves))
            k = (ahead if same_tile else ahead - S.steps) * STEP
            mbarrier.expect(filled.index(free), BYTES, needed)
            load_tile(
                weight,
                [0, row if same_tile else next_row, k],
                filled.index(free),
                weights.index(free),
                needed,
            )
            load_tile(
                x,
                [first if same_tile else next_first, k],
                filled.index(free),
                inputs.index(free),
                needed,
            )
            turn += 1
        acc = warpgroup_mma_wait(0, [pending])
        if S.weights_left:
            acc = gl.convert_layout(gl.permute(acc, [1, 0]), BY_TOKEN)
        if bias is not None:
            offset = gl.arange(0, 2 * ROWS, gl.SliceLayout(0, acc.type.layout))
            acc += gl.load(
                bias + offset // ROWS * S.half + row + offset % ROWS, row + offset % ROWS < S.half
            )[None, :]
        low, high = gl.split(gl.permute(gl.reshape(acc, [WIDTH, 2, ROWS]), [0, 2, 1]))
        finish_tile(low, high, (residual, out, x.shape[0]), first, row, S)
        first = next_first
        row = next_row
