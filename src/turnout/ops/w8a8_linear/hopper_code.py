"""Device code for `w8a8_linear` on Hopper.

One warp keeps a ring of stages filled, and two groups of four warps each multiply half of a tile's
tokens. While one group scales its partial sums, the other has the tensor cores. As in `linear`, a
tile takes its rows from both halves of the weight, and a program takes tiles in turn.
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
from turnout.ops.linear.hopper_code import locate_tile
from turnout.ops.linear.triton_code import activate
from turnout.ops.quantize.triton_code import round_groups

# The second of each is its name in Triton 3.6.
_load_tile = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_store_tile = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
_load_values = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
_TOKENS = gl.constexpr(64)  # of a group of warps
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
    grouped: bool  # each step has its own scales, and a tile's rows in one half share theirs
    promoted: bool  # each step's sums are added in float32, and not by the tensor cores
    buffers: int


@gluon.jit
def _waves(tiles: gl.tensor) -> gl.tensor:
    """Returns the number of tiles that this program takes."""
    return gl.cdiv(tiles - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def _copy_scales(
    ring: gl.tuple,
    slot: gl.tensor,
    token_scales: gl.tensor,
    tokens_left: gl.tensor,
    row_scales: gl.tensor,
    S: gl.constexpr,
) -> None:
    """Starts copying a step's scales. A weight's come in pairs, since a copy takes four bytes."""
    _, _, token_ring, row_ring, filled, _ = ring
    token = gl.arange(0, _TOKENS, gl.BlockedLayout([1], [_WARP], [1], [0]))
    pair = gl.arange(0, 2, gl.BlockedLayout([2], [_WARP], [1], [0]))
    for half in gl.static_range(2):
        in_tile = half * _TOKENS + token
        _load_values(
            token_ring.index(2 * slot + half), token_scales + in_tile, in_tile < tokens_left
        )
        aligned = gl.multiple_of(row_scales + half * S.half + pair, 16)
        _load_values(row_ring.index(2 * slot + half), aligned)
    async_copy.mbarrier_arrive(filled.index(slot), increment_count=False)


@gluon.jit
def _copy_weights(
    ring: gl.tuple,
    operands: gl.tuple,
    slot: gl.tensor,
    row: gl.tensor,
    step: gl.tensor,
    needed: gl.tensor,
) -> None:
    """Starts copying a step's weights. The stage is filled once its inputs have come too."""
    x, _, weight, _ = operands
    _, weights, _, _, filled, _ = ring
    BYTES: gl.constexpr = x.block_type.nbytes + weight.block_type.nbytes
    mbarrier.expect(filled.index(slot), BYTES, needed)
    corner = [0, row, step * x.block_shape[1]]
    _load_tile(weight, corner, filled.index(slot), weights.index(slot), needed)


@gluon.jit
def _copy(ring: gl.tuple, operands: gl.tuple, tiles: gl.tensor, S: gl.constexpr) -> None:
    """Copies each step of this program's tiles into the ring, as its stages become free."""
    x, x_scales, weight, weight_scales = operands
    inputs, _, _, _, filled, free = ring
    STEP: gl.constexpr = x.block_shape[1]
    tokens = x.shape[0]
    for wave in range(_waves(tiles)):
        first, row = locate_tile(wave, x, weight, S)
        for step in range(S.steps):
            turn = wave * S.steps + step
            slot = turn % S.stages
            mbarrier.wait(free.index(slot), (turn // S.stages & 1) ^ 1)
            _copy_weights(ring, operands, slot, row, step, turn >= S.stages)
            _load_tile(x, [first, step * STEP], filled.index(slot), inputs.index(slot))
            if S.grouped:
                token_scales = x_scales + step * tokens + first
                row_scales = weight_scales + step * 2 * S.half + row
                _copy_scales(ring, slot, token_scales, tokens - first, row_scales, S)
    if S.grouped:
        async_copy.commit_group()
        async_copy.wait_group(0)


@gluon.jit
def _await(ring: gl.tuple, turn: gl.tensor, needed: gl.tensor, S: gl.constexpr) -> None:
    """Waits until this turn's stage is filled."""
    turn = turn.to(gl.uint32)
    mbarrier.wait(ring[4].index(_slot(turn, S)), (turn // S.stages & 1).to(gl.int32), needed)


@gluon.jit
def _slot(turn: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """Returns the stage of a turn. Unsigned division takes fewer instructions."""
    return (turn.to(gl.uint32) % S.stages).to(gl.int32)


@gluon.jit
def _operands(ring: gl.tuple, turn: gl.tensor, GROUP: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """Returns this group's inputs and the weights, in this turn's stage."""
    x = ring[0].index(_slot(turn, S)).slice(GROUP * _TOKENS, _TOKENS)
    return x, ring[1].index(_slot(turn, S)).reshape([2 * S.rows, x.shape[1]])


@gluon.jit
def _release(ring: gl.tuple, turn: gl.tensor, needed: gl.tensor, S: gl.constexpr) -> None:
    """Tells the copying warp that this group has read this turn's stage."""
    mbarrier.arrive(ring[5].index(_slot(turn, S)), pred=needed)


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
def _running_sums(
    ring: gl.tuple, first_turn: gl.tensor, GROUP: gl.constexpr, S: gl.constexpr
) -> gl.tuple:
    """Returns a tile's sums for each half, which the tensor cores carry from step to step."""
    SUM_DTYPE: gl.constexpr = gl.int32 if ring[0].dtype.is_int8() else gl.float32
    pending = warpgroup_mma_init(_zeros(2 * S.rows, SUM_DTYPE))
    for turn in range(first_turn, first_turn + S.steps):
        _await(ring, turn, True, S)
        x, weights = _operands(ring, turn, GROUP, S)
        pending = _start_product(x, weights, pending, True)
        pending = warpgroup_mma_init(warpgroup_mma_wait(1, [pending]))
        _release(ring, turn - 1, turn > first_turn, S)
    sums = warpgroup_mma_wait(0, [pending])
    _release(ring, first_turn + S.steps - 1, True, S)
    return _halves(sums.to(gl.float32))


@gluon.jit
def _step_scales(ring: gl.tuple, turn: gl.tensor, GROUP: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """Returns the product of both operands' scales for each token, for each half."""
    _, _, token_ring, row_ring, _, _ = ring
    BY_TOKEN: gl.constexpr = gl.SliceLayout(1, _zeros(S.rows).type.layout)
    slot = _slot(turn, S)
    by_token = token_ring.index(2 * slot + GROUP).load(BY_TOKEN)
    low = row_ring.index(2 * slot).slice(0, 1).load(BY_TOKEN).to(gl.float32)
    high = row_ring.index(2 * slot + 1).slice(0, 1).load(BY_TOKEN).to(gl.float32)
    return (by_token * low)[:, None], (by_token * high)[:, None]


@gluon.jit
def _promoted_sums(
    ring: gl.tuple, first_turn: gl.tensor, GROUP: gl.constexpr, S: gl.constexpr
) -> gl.tuple:
    """Returns a tile's sums for each half, to which every step is added in float32.

    All else is done while a product runs, so that only the additions come between two products.
    """
    SPLIT: gl.constexpr = S.rows == 128  # the registers then hold a step of only one half
    low = _zeros(S.rows)
    high = _zeros(S.rows)
    last_turn = first_turn + S.steps - 1
    _await(ring, first_turn, True, S)
    for turn in range(first_turn, last_turn + 1):
        x, weights = _operands(ring, turn, GROUP, S)
        first_rows = weights.slice(0, S.rows) if SPLIT else weights
        pending = _start_product(x, first_rows, _zeros(first_rows.shape[0]), False)
        _release(ring, turn - 1, turn > first_turn, S)
        low_scales, high_scales = _step_scales(ring, turn, GROUP, S) if S.grouped else (1.0, 1.0)
        if SPLIT:
            sums = warpgroup_mma_wait(0, [pending])
            low += sums * low_scales
            # The next product must reuse the registers of `sums`, or some would spill. So this wait
            # keeps the additions before it, and ptxas is not told that no turn is negative.
            low = warpgroup_mma_wait(0, [low])
            pending = _start_product(x, weights.slice(S.rows, S.rows), sums, turn < 0)
        _await(ring, turn + 1, turn < last_turn, S)
        sums = warpgroup_mma_wait(0, [pending])
        if SPLIT:
            high += sums * high_scales
        else:
            low_sums, high_sums = _halves(sums)
            low += low_sums * low_scales
            high += high_sums * high_scales
    _release(ring, last_turn, True, S)
    return low, high


@gluon.jit
def _load_by_row(values: gl.tensor, row: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """Loads a value for each of a tile's rows in each half, spread thinly over the threads."""
    row += gl.arange(0, S.rows, gl.BlockedLayout([1], [_WARP], [4], [0]))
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
    targets: gl.tuple,
    first: gl.tensor,
    column: gl.tensor,
    PART: gl.constexpr,
    GROUP: gl.constexpr,
    S: gl.constexpr,
) -> None:
    """Starts storing a group's results from one half. With `out_scales`, they become FP8."""
    residual, out, out_scales, buffers = targets
    buffer = buffers.index(GROUP * S.buffers + PART % S.buffers)
    tokens = out.shape[0]
    token = first + gl.arange(0, _TOKENS, gl.SliceLayout(1, result.type.layout))
    if residual is not None:
        RESULTS: gl.constexpr = S.half if S.activation == "swiglu" else 2 * S.half
        in_tile = gl.arange(0, S.rows, gl.SliceLayout(0, result.type.layout))
        offset = token[:, None].to(gl.int64) * RESULTS + column + in_tile[None, :]
        result += gl.load(residual + offset, token[:, None] < tokens, 0.0).to(gl.float32)
    if out_scales is None:
        values = result.to(out.dtype)
    else:
        values, scales = round_groups(result, "fp8")
    tma.store_wait(S.buffers - 1)
    buffer.store(values)
    fence_async_shared()
    _store_tile(out, [first, column], buffer)
    if out_scales is not None:  # after the fence, which would wait for this store
        gl.store(out_scales + column // S.rows * tokens + token, scales, token < tokens)


@gluon.jit
def _compute(
    ring: gl.tuple,
    operands: gl.tuple,
    bias: gl.tensor,
    targets: gl.tuple,
    tiles: gl.tensor,
    GROUP: gl.constexpr,
    S: gl.constexpr,
) -> None:
    """Computes and stores one group's tokens of each of this program's tiles."""
    x, x_scales, weight, weight_scales = operands
    for wave in range(_waves(tiles)):
        first, row = locate_tile(wave, x, weight, S)
        first += GROUP * _TOKENS
        # What is needed after the products is fetched before them.
        if not S.grouped:
            token = first + gl.arange(0, _TOKENS, gl.SliceLayout(1, _zeros(S.rows).type.layout))
            token_scales = gl.load(x_scales + token, token < x.shape[0], 0.0)[:, None]
            low_scales, high_scales = _load_by_row(weight_scales, row, S)
        if bias is not None:
            low_bias, high_bias = _load_by_row(bias, row, S)

        if S.promoted:
            low, high = _promoted_sums(ring, wave * S.steps, GROUP, S)
        else:
            low, high = _running_sums(ring, wave * S.steps, GROUP, S)

        if not S.grouped:
            low = low * token_scales * _for_each_token(low_scales)
            high = high * token_scales * _for_each_token(high_scales)
        if bias is not None:
            low += _for_each_token(low_bias)
            high += _for_each_token(high_bias)
        if S.activation == "swiglu":
            _store(low * _sigmoid(low) * high, targets, first, row, 0, GROUP, S)
        else:
            _store(activate(low, S), targets, first, row, 0, GROUP, S)
            _store(activate(high, S), targets, first, S.half + row, 1, GROUP, S)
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
    tiles: gl.tensor,
    S: gl.constexpr,
    NEXT: gl.constexpr,
) -> None:
    """Computes the product, with warps that are specialized to copy or to compute."""
    STAGES: gl.constexpr = S.stages
    STEP: gl.constexpr = x.block_shape[1]
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    inputs = gl.allocate_shared_memory(x.dtype, [STAGES, 2 * _TOKENS, STEP], x.layout)
    weights = gl.allocate_shared_memory(x.dtype, [STAGES, 2, S.rows, STEP], weight.layout)
    buffers = gl.allocate_shared_memory(out.dtype, [2 * S.buffers, _TOKENS, S.rows], out.layout)
    token_ring = gl.allocate_shared_memory(gl.float32, [2 * STAGES, _TOKENS], PLAIN)
    row_ring = gl.allocate_shared_memory(weight_scales.dtype.element_ty, [2 * STAGES, 2], PLAIN)
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(STAGES):
        # The copy engine arrives once, and each thread that copies scales does too.
        mbarrier.init(filled.index(slot), 1 + _WARP if S.grouped else 1)
        mbarrier.init(free.index(slot), 2)
    fence_async_shared()
    ring = (inputs, weights, token_ring, row_ring, filled, free)
    operands = (x, x_scales, weight, weight_scales)
    targets = (residual, out, out_scales, buffers)
    # The first weights are on their way while the kernel before still runs.
    _, row = locate_tile(0, x, weight, S)
    for slot in gl.static_range(STAGES):
        _copy_weights(ring, operands, slot, row, slot, True)
    wait(NEXT)
    gl.warp_specialize(
        [
            (_compute, (ring, operands, bias, targets, tiles, gl.constexpr(0), S)),
            (_compute, (ring, operands, bias, targets, tiles, gl.constexpr(1), S)),
            (_copy, (ring, operands, tiles, S)),
        ],
        [4, 1],  # warps and registers, of all but the first
        [232, 40],
    )
