"""Device code for `w8a8_linear` on Hopper.

Two warps keep a ring of stages filled, and two groups of four warps each multiply half of a tile's
tokens. As in `linear`, a tile takes its rows from both halves of the weight, and a program takes
tiles in turn.

FP8 tensor cores keep about 14 bits of a sum, so each step's sums are added in float32. While one
group adds, the other has the tensor cores.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from turnout.ops.chain_code import wait
from turnout.ops.gluon_names_code import load_tile, load_values, store_tile
from turnout.ops.linear.hopper_code import count_waves, locate_tile
from turnout.ops.linear.triton_code import activate
from turnout.ops.quantize.triton_code import quantize_groups
from turnout.ops.ring_code import (
    allocate_barriers,
    release,
    slot_of,
    wait_filled,
    wait_free,
)

_TOKENS = gl.constexpr(64)  # of a group of warps
_STEP = gl.constexpr(128)  # inputs at a time
_TALL = gl.constexpr(128)  # the rows from each half, in the tallest tile
_WARP = gl.constexpr(32)  # threads
_SIGMOID = gl.constexpr("""{
.reg .f32 power;
mul.f32 power, $1, 0fBFB8AA3B; // -log2(e)
ex2.approx.ftz.f32 power, power;
add.f32 power, power, 1.0;
rcp.approx.ftz.f32 $0, power;
}""")


class Shape(NamedTuple):
    """The compile-time constants of the kernel."""

    half: int  # of the weight's rows
    rows: int  # that a tile takes from each half
    steps: int
    stages: int
    activation: str
    grouped_inputs: bool  # a token has a scale for each step
    grouped_weights: bool  # so has the weight, and a tile's rows in one half share theirs


class Ring(NamedTuple):
    """The stages in shared memory. The first three have two entries for each stage."""

    inputs: gl.shared_memory_descriptor  # for each group
    token_scales: gl.shared_memory_descriptor  # for each group
    row_scales: gl.shared_memory_descriptor  # for each half of the weight
    weights: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


class Arguments(NamedTuple):
    """The kernel's arguments, which every warp gets."""

    x: tma.tensor_descriptor
    x_scales: gl.tensor
    weight: tma.tensor_descriptor
    weight_scales: gl.tensor
    bias: gl.tensor
    residual: gl.tensor
    out: tma.tensor_descriptor
    out_scales: gl.tensor
    tile_experts: gl.tensor  # None unless `weight` is a stack of experts' weights
    tiles: gl.tensor


@gluon.jit
def _locate(wave: gl.tensor, args: Arguments, S: gl.constexpr) -> gl.tuple:
    """Returns each group's first token in this program's tile, its row in a half, and its expert.

    The last groups move back to end at the last token, and so compute some tokens again. That is
    faster than to have the copy engine fill in rows.
    """
    if args.tile_experts is None:
        tokens = args.x.shape[0]
        first, row = locate_tile(wave, tokens, 2 * _TOKENS, S.rows, S)
        latest = tokens - _TOKENS
        firsts = gl.minimum(first, latest), gl.minimum(first + _TOKENS, latest)
        expert = 0
    else:
        ROW_TILES: gl.constexpr = S.half // S.rows
        number = wave * gl.num_programs(0) + gl.program_id(0)
        first = number // ROW_TILES * (2 * _TOKENS)
        firsts = first, first + _TOKENS
        row = number % ROW_TILES * S.rows
        expert = gl.load(args.tile_experts + number // ROW_TILES)
    return firsts, row, expert


# The warps that copy


@gluon.jit
def _copy_weights(
    ring: Ring, args: Arguments, slot: gl.tensor, corner: gl.tuple, needed: gl.tensor
) -> None:
    """Starts copying a step's weights. The stage is filled once its inputs have come too."""
    BYTES: gl.constexpr = 2 * args.x.block_type.nbytes + args.weight.block_type.nbytes
    filled = ring.filled.index(slot)
    mbarrier.expect(filled, BYTES, needed)
    expert, row, step = corner
    stage = ring.weights.index(slot)
    load_tile(args.weight, [2 * expert, row, step * _STEP], filled, stage, needed)


@gluon.jit
def _copy_codes(ring: Ring, args: Arguments, S: gl.constexpr) -> None:
    """Copies each step of this program's tiles into the ring, as its stages become free."""
    PREFETCHED: gl.constexpr = S.stages if args.tile_experts is None else 0
    for wave in range(count_waves(args.tiles)):
        firsts, row, expert = _locate(wave, args, S)
        for step in range(S.steps):
            turn = wave * S.steps + step
            slot = slot_of(turn, S.stages)
            wait_free(ring.free, turn)
            _copy_weights(ring, args, slot, (expert, row, step), turn >= PREFETCHED)
            for group in gl.static_range(2):
                inputs = ring.inputs.index(2 * slot + group)
                load_tile(args.x, [firsts[group], step * _STEP], ring.filled.index(slot), inputs)


@gluon.jit
def _copy_scales(ring: Ring, args: Arguments, S: gl.constexpr) -> None:
    """Copies each step's scales. A weight's come in pairs, since a copy takes four bytes."""
    if S.grouped_inputs:
        token = gl.arange(0, _TOKENS, gl.BlockedLayout([1], [_WARP], [1], [0]))
        pair = gl.arange(0, 2, gl.BlockedLayout([2], [_WARP], [1], [0]))
        for wave in range(count_waves(args.tiles)):
            firsts, row, expert = _locate(wave, args, S)
            for step in range(S.steps):
                turn = wave * S.steps + step
                slot = slot_of(turn, S.stages)
                wait_free(ring.free, turn)
                for half in gl.static_range(2):  # of the tokens, and of the weight
                    by_token = args.x_scales + step * args.x.shape[0] + firsts[half] + token
                    load_values(ring.token_scales.index(2 * slot + half), by_token)
                    if S.grouped_weights:
                        group = expert * S.steps + step
                        by_row = args.weight_scales + (2 * group + half) * S.half + row + pair
                        by_row = gl.multiple_of(by_row, 16)
                        load_values(ring.row_scales.index(2 * slot + half), by_row)
                async_copy.mbarrier_arrive(ring.filled.index(slot), increment_count=False)
        async_copy.commit_group()
        async_copy.wait_group(0)


# The warps that multiply


@gluon.jit
def _operands(ring: Ring, turn: gl.tensor, GROUP: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """Returns this group's inputs and the weights, in this turn's stage."""
    slot = slot_of(turn, S.stages)
    weights = ring.weights.index(slot).reshape([2 * S.rows, _STEP])
    return ring.inputs.index(2 * slot + GROUP), weights


@gluon.jit
def _zeros(ROWS: gl.constexpr, DTYPE: gl.constexpr = gl.float32) -> gl.tensor:
    """Returns a group's sums for some rows, laid out as the tensor cores give them."""
    AT_ONCE: gl.constexpr = min(ROWS, 128) if DTYPE.is_int() else ROWS  # Triton's limit for int8
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, AT_ONCE, 32])
    return gl.zeros([_TOKENS, ROWS], DTYPE, LAYOUT)


@gluon.jit
def _halves(sums: gl.tensor) -> gl.tuple:
    """Splits a tile's sums into those of each half of the weight. No value changes threads."""
    ROWS: gl.constexpr = sums.shape[1] // 2
    LAYOUT: gl.constexpr = _zeros(ROWS).type.layout
    low, high = gl.split(gl.permute(gl.reshape(sums, [_TOKENS, 2, ROWS]), [0, 2, 1]))
    return gl.convert_layout(low, LAYOUT, True), gl.convert_layout(high, LAYOUT, True)


@gluon.jit
def _start_product(
    x: gl.shared_memory_descriptor,
    weights: gl.shared_memory_descriptor,
    sums: gl.tensor,
    adds: gl.tensor,
) -> gl.tensor:
    """Starts the product of one step, which either adds to `sums` or overwrites them."""
    return warpgroup_mma(x, weights.permute([1, 0]), sums, use_acc=adds, is_async=True)


@gluon.jit
def _integer_sums(
    ring: Ring, first_turn: gl.tensor, GROUP: gl.constexpr, S: gl.constexpr
) -> gl.tuple:
    """Returns a tile's sums for each half. The tensor cores carry int32 sums exactly."""
    pending = warpgroup_mma_init(_zeros(2 * S.rows, gl.int32))
    for turn in range(first_turn, first_turn + S.steps):
        wait_filled(ring.filled, turn)
        x, weights = _operands(ring, turn, GROUP, S)
        pending = _start_product(x, weights, pending, True)
        pending = warpgroup_mma_init(warpgroup_mma_wait(1, [pending]))
        release(ring.free, turn - 1, turn > first_turn)
    sums = warpgroup_mma_wait(0, [pending])
    release(ring.free, first_turn + S.steps - 1)
    return _halves(sums.to(gl.float32))


@gluon.jit
def _step_scales(ring: Ring, turn: gl.tensor, GROUP: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """Returns what each token's sums of one step are multiplied by, for each half."""
    BY_TOKEN: gl.constexpr = gl.SliceLayout(1, _zeros(S.rows).type.layout)
    slot = slot_of(turn, S.stages)
    if S.grouped_inputs:
        by_token = ring.token_scales.index(2 * slot + GROUP).load(BY_TOKEN)
    if S.grouped_weights:
        low = ring.row_scales.index(2 * slot).slice(0, 1).load(BY_TOKEN).to(gl.float32)
        high = ring.row_scales.index(2 * slot + 1).slice(0, 1).load(BY_TOKEN).to(gl.float32)
        scales = (by_token * low)[:, None], (by_token * high)[:, None]
    elif S.grouped_inputs:
        scales = by_token[:, None], by_token[:, None]
    else:
        scales = gl.to_tensor(1.0), gl.to_tensor(1.0)
    return scales


@gluon.jit
def _start_step(ring: Ring, turn: gl.tensor, GROUP: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    """Starts the product of a turn's stage, once that is filled."""
    wait_filled(ring.filled, turn)
    x, weights = _operands(ring, turn, GROUP, S)
    return _start_product(x, weights, _zeros(2 * S.rows), False)


@gluon.jit
def _add_step(totals: gl.tuple, sums: gl.tensor, scales: gl.tuple) -> gl.tuple:
    """Returns each half's totals, plus its scaled sums of one step."""
    low, high = _halves(sums)
    return totals[0] + low * scales[0], totals[1] + high * scales[1]


@gluon.jit
def _short_sums(
    ring: Ring, first_turn: gl.tensor, GROUP: gl.constexpr, S: gl.constexpr
) -> gl.tuple:
    """Returns a short FP8 tile's sums for each half. A step is added while the next one runs."""
    totals = _zeros(S.rows), _zeros(S.rows)
    last_turn = first_turn + S.steps - 1
    for turn in range(first_turn, last_turn, 2):
        even = _start_step(ring, turn, GROUP, S)
        even_scales = _step_scales(ring, turn, GROUP, S)
        odd = _start_step(ring, turn + 1, GROUP, S)
        odd_scales = _step_scales(ring, turn + 1, GROUP, S)
        totals = _add_step(totals, warpgroup_mma_wait(1, [even]), even_scales)
        release(ring.free, turn)
        totals = _add_step(totals, warpgroup_mma_wait(0, [odd]), odd_scales)
        release(ring.free, turn + 1)
    if S.steps % 2:
        last = _start_step(ring, last_turn, GROUP, S)
        last_scales = _step_scales(ring, last_turn, GROUP, S)
        totals = _add_step(totals, warpgroup_mma_wait(0, [last]), last_scales)
        release(ring.free, last_turn)
    return totals


@gluon.jit
def _tall_sums(ring: Ring, first_turn: gl.tensor, GROUP: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """Returns a tall FP8 tile's sums for each half. The registers hold a step of only one half.

    All else is done while a product runs, so that only the additions come between two products.
    """
    low = _zeros(S.rows)
    high = _zeros(S.rows)
    last_turn = first_turn + S.steps - 1
    wait_filled(ring.filled, first_turn)
    for turn in range(first_turn, last_turn + 1):
        x, weights = _operands(ring, turn, GROUP, S)
        pending = _start_product(x, weights.slice(0, S.rows), _zeros(S.rows), False)
        release(ring.free, turn - 1, turn > first_turn)
        low_scales, high_scales = _step_scales(ring, turn, GROUP, S)
        sums = warpgroup_mma_wait(0, [pending])
        low += sums * low_scales
        # The next product must reuse the registers of `sums`, or some would spill. So this wait
        # keeps the additions before it, and ptxas is not told that no turn is negative.
        low = warpgroup_mma_wait(0, [low])
        pending = _start_product(x, weights.slice(S.rows, S.rows), sums, turn < 0)
        wait_filled(ring.filled, turn + 1, turn < last_turn)
        high += warpgroup_mma_wait(0, [pending]) * high_scales
    release(ring.free, last_turn)
    return low, high


@gluon.jit
def _load_by_row(
    values: gl.tensor, row: gl.tensor, LAYOUT: gl.constexpr, S: gl.constexpr
) -> gl.tuple:
    """Loads a value for each of a tile's rows in each half."""
    row += gl.arange(0, S.rows, LAYOUT)
    return gl.load(values + row), gl.load(values + S.half + row)


@gluon.jit
def _for_each_token(by_row: gl.tensor) -> gl.tensor:
    """Returns a value for each row, ready to be combined with the sums."""
    BY_ROW: gl.constexpr = gl.SliceLayout(0, _zeros(by_row.shape[0]).type.layout)
    return gl.convert_layout(by_row, BY_ROW).to(gl.float32)[None, :]


@gluon.jit
def _sigmoid(values: gl.tensor) -> gl.tensor:
    """Returns the sigmoid. Triton's takes twice the instructions, to handle subnormal numbers."""
    return gl.inline_asm_elementwise(_SIGMOID, "=r,r", [values], gl.float32, True, 1)


@gluon.jit
def _store(
    result: gl.tensor,
    args: Arguments,
    buffer: gl.shared_memory_descriptor,
    first: gl.tensor,
    column: gl.tensor,
    S: gl.constexpr,
) -> None:
    """Starts storing a group's results from one half. With `out_scales`, they become FP8."""
    token = first + gl.arange(0, _TOKENS, gl.SliceLayout(1, result.type.layout))
    if args.residual is not None:
        RESULTS: gl.constexpr = S.half if S.activation == "swiglu" else 2 * S.half
        in_tile = gl.arange(0, S.rows, gl.SliceLayout(0, result.type.layout))
        offset = token[:, None].to(gl.int64) * RESULTS + column + in_tile[None, :]
        result += gl.load(args.residual + offset).to(gl.float32)
    if args.out_scales is None:
        values = result.to(args.out.dtype)
    else:
        values, scales = quantize_groups(result, "fp8")
    tma.store_wait(0)
    buffer.store(values)
    fence_async_shared()
    store_tile(args.out, [first, column], buffer)
    if args.out_scales is not None:  # after the fence, which would wait for this store
        gl.store(args.out_scales + column // S.rows * args.x.shape[0] + token, scales)


@gluon.jit
def _compute(
    ring: Ring,
    args: Arguments,
    buffer: gl.shared_memory_descriptor,
    GROUP: gl.constexpr,
    S: gl.constexpr,
) -> None:
    """Computes and stores one group's tokens of each of this program's tiles."""
    SUMS: gl.constexpr = _zeros(S.rows).type.layout
    SPREAD: gl.constexpr = gl.BlockedLayout([1], [_WARP], [4], [0])  # in the fewest registers
    # Spread values pass through shared memory. Beside the groups' scales, a tall tile has room for
    # a 16-bit bias, but not for float32 scales.
    EARLY_SCALES: gl.constexpr = not S.grouped_inputs or S.rows < _TALL
    for wave in range(count_waves(args.tiles)):
        firsts, row, expert = _locate(wave, args, S)
        first = firsts[GROUP]
        scale_row = expert * (2 * S.half) + row
        # What is needed after the products is fetched before them.
        if not S.grouped_inputs:
            token = first + gl.arange(0, _TOKENS, gl.SliceLayout(1, SUMS))
            token_scales = gl.load(args.x_scales + token)[:, None]
        if not S.grouped_weights and EARLY_SCALES:
            row_scales = _load_by_row(args.weight_scales, scale_row, SPREAD, S)
        if args.bias is not None:
            low_bias, high_bias = _load_by_row(args.bias, row, SPREAD, S)

        if args.x.dtype.is_int8():
            low, high = _integer_sums(ring, wave * S.steps, GROUP, S)
        elif S.rows < _TALL:
            low, high = _short_sums(ring, wave * S.steps, GROUP, S)
        else:
            low, high = _tall_sums(ring, wave * S.steps, GROUP, S)

        if not S.grouped_inputs:
            low *= token_scales
            high *= token_scales
        if not S.grouped_weights:
            if not EARLY_SCALES:
                row_scales = _load_by_row(args.weight_scales, scale_row, gl.SliceLayout(0, SUMS), S)
            low *= _for_each_token(row_scales[0])
            high *= _for_each_token(row_scales[1])
        if args.bias is not None:
            low += _for_each_token(low_bias)
            high += _for_each_token(high_bias)
        if S.activation == "swiglu":
            _store(low * _sigmoid(low) * high, args, buffer, first, row, S)
        else:
            _store(activate(low, S), args, buffer, first, row, S)
            _store(activate(high, S), args, buffer, first, S.half + row, S)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["tiles"])
def w8a8_kernel(
    x: tma.tensor_descriptor,
    x_scales: gl.tensor,
    weight: tma.tensor_descriptor,
    weight_scales: gl.tensor,
    bias: gl.tensor,
    residual: gl.tensor,
    out: tma.tensor_descriptor,
    out_scales: gl.tensor,
    tile_experts: gl.tensor,
    num_expert_tiles: gl.tensor,
    tiles: gl.tensor,
    S: gl.constexpr,
    NEXT: gl.constexpr,
) -> None:
    """Computes the product, with warps that are specialized to copy or to compute."""
    STAGES: gl.constexpr = S.stages
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    ring = Ring(
        gl.allocate_shared_memory(x.dtype, [2 * STAGES, _TOKENS, _STEP], x.layout),
        gl.allocate_shared_memory(gl.float32, [2 * STAGES, _TOKENS], PLAIN),
        gl.allocate_shared_memory(weight_scales.dtype.element_ty, [2 * STAGES, 2], PLAIN),
        gl.allocate_shared_memory(x.dtype, [STAGES, 2, S.rows, _STEP], weight.layout),
        # The copy engine arrives once, and each thread that copies scales does too.
        allocate_barriers(STAGES, 1 + _WARP if S.grouped_inputs else 1),
        allocate_barriers(STAGES, 2),
    )
    buffers = gl.allocate_shared_memory(out.dtype, [2, _TOKENS, S.rows], out.layout)
    fence_async_shared()

    if tile_experts is not None:  # The kernel before finds the experts, and so the weights.
        wait(NEXT)
        tiles = gl.load(num_expert_tiles) * (S.half // S.rows)
    args = Arguments(
        x, x_scales, weight, weight_scales, bias, residual, out, out_scales, tile_experts, tiles
    )
    if tile_experts is None:  # The first weights are on their way while the kernel before runs.
        _, row, expert = _locate(0, args, S)
        for slot in gl.static_range(STAGES):
            _copy_weights(ring, args, slot, (expert, row, slot), True)
        wait(NEXT)
    gl.warp_specialize(
        [
            (_compute, (ring, args, buffers.index(0), gl.constexpr(0), S)),
            (_compute, (ring, args, buffers.index(1), gl.constexpr(1), S)),
            (_copy_codes, (ring, args, S)),
            (_copy_scales, (ring, args, S)),
        ],
        [4, 1, 1],  # warps and registers, of all but the first
        [232, 40, 40],
    )
