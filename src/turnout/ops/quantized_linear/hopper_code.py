"""Device code for `quantized_linear` on Hopper.

One warp keeps a ring of stages filled with inputs, codes and scales. The others dequantize a stage
in their registers while the tensor cores multiply the stage before. As in `linear`, a tile takes
its rows from both halves of the weight, and a program takes tiles in turn.

A product has at least 64 rows, so a small layer would have too few tiles for the processors. Its
inputs are then divided, in one of two ways:

- Into `parts`, within a tile. Each part of an output becomes a row, each part of a token becomes a
  column, and only the sums of matching parts are kept. With few tokens, the others cost nothing.
- Into `splits`, among programs. The last of a tile's programs to finish adds up their sums.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from turnout.ops.chain_code import wait
from turnout.ops.gluon_names_code import load_tile, sync_threads
from turnout.ops.linear.hopper_code import count_waves, finish_tile, locate_tile
from turnout.ops.quantized_linear.hopper_widen_code import dequantize, missing_factor
from turnout.ops.ring_code import (
    allocate_barriers,
    release,
    slot_of,
    wait_filled,
    wait_free,
)


class Shape(NamedTuple):
    """The compile-time constants of the kernel."""

    half: int  # of the weight's rows
    activation: str
    weight_type: str
    group_size: int
    rows: int  # of a tile: its outputs times `parts`
    width: int  # of a tile: its tokens times `parts`
    step: int  # inputs at a time
    steps: int  # of one part or split; an even number
    stages: int
    stage_bytes: int
    parts: int
    splits: int


class Arguments(NamedTuple):
    """The kernel's arguments, which every warp gets. Those that a layer lacks are None."""

    x: tma.tensor_descriptor
    codes: tma.tensor_descriptor
    scales: tma.tensor_descriptor  # which multiply the weights
    zero_points: tma.tensor_descriptor
    row_scales: gl.tensor  # which multiply the sums
    bias: gl.tensor
    residual: gl.tensor
    out: gl.tensor
    split_sums: gl.tensor
    counters: gl.tensor  # of each tile's finished splits; zero between launches
    tiles: gl.tensor  # with each split counted as one


class Ring(NamedTuple):
    """The stages in shared memory, and their barriers."""

    inputs: gl.shared_memory_descriptor
    codes: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor
    # These take every second entry, because a copy's target must be aligned to 128 bytes.
    zero_points: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


@gluon.jit
def _locate(wave: gl.tensor, args: Arguments, S: gl.constexpr) -> gl.tuple:
    """Returns the first column of this program's tile, and its first row in each half."""
    return locate_tile(wave, args.x.shape[0], S.width, S.rows // 2 // S.parts, S, S.splits)


# The warp that copies


@gluon.jit
def _copy_weights(
    ring: Ring,
    args: Arguments,
    slot: gl.tensor,
    row: gl.tensor,
    step: gl.tensor,
    needed: gl.tensor,
    S: gl.constexpr,
) -> None:
    """Starts copying a step's weights. The stage is filled once its inputs have come too."""
    filled = ring.filled.index(slot)
    mbarrier.expect(filled, S.stage_bytes, needed)
    column = step * args.codes.block_shape[3]
    load_tile(args.codes, [0, 0, row, column], filled, ring.codes.index(slot), needed)
    corner = [step * S.step // S.group_size, 0, 0, row]
    if args.scales is not None:
        load_tile(args.scales, corner, filled, ring.scales.index(slot), needed)
    if args.zero_points is not None:
        load_tile(args.zero_points, corner, filled, ring.zero_points.index(2 * slot), needed)


@gluon.jit
def _copy(ring: Ring, args: Arguments, S: gl.constexpr, NEXT: gl.constexpr) -> None:
    """Copies each step of this program's tiles into the ring, as its stages become free."""
    first_step = gl.program_id(0) % S.splits * S.steps
    # The first weights are on their way while the kernel before still runs.
    _, first_row = _locate(0, args, S)
    for early in range(S.stages):
        _copy_weights(ring, args, early, first_row, first_step + early, True, S)
    wait(NEXT)
    for wave in range(count_waves(args.tiles)):
        first, row = _locate(wave, args, S)
        for index in range(S.steps):
            turn = wave * S.steps + index
            step = first_step + index
            slot = slot_of(turn, S.stages)
            wait_free(ring.free, turn)
            _copy_weights(ring, args, slot, row, step, turn >= S.stages, S)
            corner = [first, step * S.step]
            load_tile(args.x, corner, ring.filled.index(slot), ring.inputs.index(slot))


# The warps that compute


@gluon.jit
def _multiply(ring: Ring, first_turn: gl.tensor, SUMS: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    """Returns a tile's sums over this program's steps, as float32 [rows, width]."""
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    pending = warpgroup_mma_init(gl.full([S.rows, S.width], 0, gl.float32, SUMS))
    # A running product still reads its weights' registers, so steps take two sets in turn.
    for even_step in range(0, S.steps, 2):
        for odd in gl.static_range(2):
            turn = first_turn + even_step + odd
            slot = slot_of(turn, S.stages)
            wait_filled(ring.filled, turn)
            weights = dequantize(ring, slot, OPERAND, S)
            inputs = ring.inputs.index(slot).permute([1, 0])
            pending = warpgroup_mma(weights, inputs, pending, is_async=True)
            pending = warpgroup_mma_init(warpgroup_mma_wait(1, [pending]))
            release(ring.free, turn - 1, turn > 0)
    return warpgroup_mma_wait(0, [pending])


@gluon.jit
def _locate_rows(SUMS: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """Returns for each row of the sums its half of the weight, its part, and its row in that."""
    ROWS: gl.constexpr = S.rows // 2 // S.parts
    index = gl.arange(0, S.rows, gl.SliceLayout(1, SUMS))
    in_half = index // 16 * 8 + index % 8
    return index // 8 % 2, in_half // ROWS, in_half % ROWS


@gluon.jit
def _load_by_row(args: Arguments, row: gl.tensor, SUMS: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """Returns the scale and the bias for each row of a tile's sums."""
    BY_ROW: gl.constexpr = gl.SliceLayout(1, SUMS)
    half_index, part, in_tile = _locate_rows(SUMS, S)
    output = half_index * S.half + row + in_tile
    exists = row + in_tile < S.half
    scale = gl.full([S.rows], missing_factor(S.weight_type), gl.float32, BY_ROW)
    if args.row_scales is not None:
        scale *= gl.load(args.row_scales + output, exists, 0.0).to(gl.float32)
    bias = gl.full([S.rows], 0, gl.float32, BY_ROW)
    if args.bias is not None:
        bias = gl.load(args.bias + output, exists & (part == 0), 0.0).to(gl.float32)
    return scale, bias


@gluon.jit
def _finish(
    sums: gl.tensor, by_row: gl.tuple, args: Arguments, wave: gl.tensor, S: gl.constexpr
) -> None:
    """Scales a tile's sums, adds up their parts, and stores the results."""
    SUMS: gl.constexpr = sums.type.layout
    scale, bias = by_row
    sums = sums * scale[:, None] + bias[:, None]
    if S.parts > 1:
        _, row_part, _ = _locate_rows(SUMS, S)
        column_part = gl.arange(0, S.width, gl.SliceLayout(0, SUMS)) % S.parts
        sums = gl.where(row_part[:, None] == column_part[None, :], sums, 0.0)
    sums = gl.permute(gl.reshape(sums, [S.rows // 16, 2, 8, S.width]), [3, 0, 2, 1])
    sums = gl.reshape(sums, [S.width // S.parts, S.parts * S.parts, S.rows // 2 // S.parts, 2])
    low, high = gl.split(gl.sum(sums, 1))
    first, row = _locate(wave, args, S)
    targets = (args.residual, args.out, args.x.shape[0] // S.parts)
    finish_tile(low, high, targets, first // S.parts, row, S)


@gluon.jit
def _finish_if_last(
    sums: gl.tensor, by_row: gl.tuple, args: Arguments, wave: gl.tensor, S: gl.constexpr
) -> None:
    """Saves a split's sums, and finishes the tile if its other splits have saved theirs.

    The sums are added in the order of the splits, so results repeat exactly.
    """
    SIZE: gl.constexpr = S.rows * S.width
    SPLITS: gl.constexpr = S.splits
    tile = gl.program_id(0) // SPLITS
    index = gl.arange(0, S.rows, gl.SliceLayout(1, sums.type.layout))[:, None]
    column = gl.arange(0, S.width, gl.SliceLayout(0, sums.type.layout))[None, :]
    offset = (column // 8 * S.rows + index) * 8 + column % 8  # which keeps a warp's values together
    offset = gl.max_contiguous(gl.multiple_of(offset, [1, 2]), [1, 2])
    saved = args.split_sums + tile * SPLITS * SIZE + offset
    gl.store(saved + gl.program_id(0) % SPLITS * SIZE, sums)
    sync_threads()
    finished_before = gl.atomic_add(args.counters + tile, 1, sem="acq_rel")
    if finished_before == SPLITS - 1:
        gl.store(args.counters + tile, 0)
        total = gl.zeros_like(sums)
        for split in gl.static_range(SPLITS):
            total += gl.load(saved + split * SIZE, cache_modifier=".cg")
        _finish(total, by_row, args, wave, S)


@gluon.jit
def _compute(ring: Ring, args: Arguments, S: gl.constexpr, NEXT: gl.constexpr) -> None:
    """Computes and stores each of this program's tiles."""
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, S.width, 16])
    wait(NEXT)
    for wave in range(count_waves(args.tiles)):
        _, row = _locate(wave, args, S)
        by_row = _load_by_row(args, row, SUMS, S)  # which arrive while the products run
        sums = _multiply(ring, wave * S.steps, SUMS, S)
        if S.splits == 1:
            _finish(sums, by_row, args, wave, S)
        else:
            _finish_if_last(sums, by_row, args, wave, S)


@gluon.jit
def _allocate_stages(
    source: tma.tensor_descriptor, COUNT: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Returns shared memory for this many tiles of `source`."""
    return gl.allocate_shared_memory(source.dtype, [COUNT] + source.block_shape, source.layout)  # noqa: RUF005


@gluon.jit(do_not_specialize=["tiles"])
def quantized_linear_kernel(
    x: tma.tensor_descriptor,
    codes: tma.tensor_descriptor,
    scales: tma.tensor_descriptor,
    zero_points: tma.tensor_descriptor,
    row_scales: gl.tensor,
    bias: gl.tensor,
    residual: gl.tensor,
    out: gl.tensor,
    split_sums: gl.tensor,
    counters: gl.tensor,
    tiles: gl.tensor,
    S: gl.constexpr,
    NEXT: gl.constexpr,
) -> None:
    """Computes the product, with warps that are specialized to copy or to compute.

    With splits, there must be a program for each of the `tiles`.
    """
    args = Arguments(
        x, codes, scales, zero_points, row_scales, bias, residual, out, split_sums, counters, tiles
    )
    ring = Ring(
        _allocate_stages(x, S.stages),
        _allocate_stages(codes, S.stages),
        None if scales is None else _allocate_stages(scales, S.stages),
        None if zero_points is None else _allocate_stages(zero_points, 2 * S.stages),
        allocate_barriers(S.stages, 1),
        allocate_barriers(S.stages, 1),
    )
    fence_async_shared()
    gl.warp_specialize(
        [(_compute, (ring, args, S, NEXT)), (_copy, (ring, args, S, NEXT))],
        [1],  # warps and registers, of all but the first
        [24],
    )
