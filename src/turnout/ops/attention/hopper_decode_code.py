"""Device code for decode attention on Hopper.

It is in Gluon, because Triton reads transposed bytes from shared memory one at a time. A program
copies tiles of keys and values to a ring in shared memory. Each of its warps takes 16 keys of every
tile into an online softmax of its own, and the warps are merged at the end, so tensors have the
warp as their first dimension.

Keys and values are the left operands of the products, because the right one may have as few as
eight columns, which are the heads of a group. FP8 codes are widened in the registers that the
tensor cores read. Scales are as in `triton_code.py`, and parts as in `triton_decode_code.py`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from turnout.ops.attention.triton_code import (
    load_gates,
    scale_queries,
    start_softmax,
    weigh_codes,
    weigh_values,
)
from turnout.ops.attention.triton_decode_code import split_keys, store_part
from turnout.ops.chain_code import wait
from turnout.ops.fp8_code import widen_fp8
from turnout.ops.gluon_names_code import load_values

_KEYS = gl.constexpr(16)  # of a warp, which lie in one block
# Takes four codes of each of two keys, and gives four pairs of float16, with one value of each key.
_WIDEN_PAIRS = gl.constexpr("""{
.reg .b32 low, high;
.reg .b16 pair<4>;
prmt.b32 low, $4, $5, 0x5140;
prmt.b32 high, $4, $5, 0x7362;
mov.b32 {pair0, pair1}, low;
mov.b32 {pair2, pair3}, high;
cvt.rn.f16x2.e4m3x2 $0, pair0;
cvt.rn.f16x2.e4m3x2 $1, pair1;
cvt.rn.f16x2.e4m3x2 $2, pair2;
cvt.rn.f16x2.e4m3x2 $3, pair3;
}""")
# One thread of each warp asks for some bytes from an address.
_PREFETCH = gl.constexpr("""{
.reg .pred elected;
elect.sync _|elected, 0xffffffff;
@elected cp.async.bulk.prefetch.L2.global [$1], $2;
mov.b32 $0, 0;
}""")


@gluon.constexpr_function
def _sums_layout(warps: int) -> gl.NVMMADistributedLayout:
    """Returns the layout of a product's result."""
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.constexpr_function
def _copy_layout(warps: int, head_dim: int, quantized: bool) -> gl.BlockedLayout:
    """Returns a layout in which a warp has its own keys, and a thread 16 bytes at a time."""
    vector = 16 if quantized else 8
    across = head_dim // vector
    return gl.BlockedLayout([1, 1, vector], [1, 32 // across, across], [warps, 1, 1], [2, 1, 0])


@gluon.constexpr_function
def _tile_layout(head_dim: int, quantized: bool) -> gl.SwizzledSharedLayout:
    """Returns the layout of a tile in shared memory, which is read with no bank conflicts."""
    vector = 16 if quantized else 8
    vectors_in_line = min(head_dim // vector, 8)
    return gl.SwizzledSharedLayout(vector, 8 // vectors_in_line, vectors_in_line, [2, 1, 0])


@gluon.constexpr_function
def _run_length(head_dim: int) -> int:
    """Returns how many adjacent codes of a value one thread reads."""
    return min(head_dim // 8, 16)


@gluon.constexpr_function
def _code_layout(warps: int, head_dim: int) -> gl.DistributedLinearLayout:
    """Returns a layout in which a thread has every eighth run of its four keys' values."""
    run = _run_length(head_dim)
    columns = [1 << bit for bit in range(head_dim.bit_length() - 1)]
    in_thread = [[0, 0, column] for column in columns if not run <= column < 8 * run]
    return gl.DistributedLinearLayout(
        reg_bases=[*in_thread, [0, 1, 0], [0, 8, 0]],
        lane_bases=[[0, 2, 0], [0, 4, 0], [0, 0, run], [0, 0, 2 * run], [0, 0, 4 * run]],
        warp_bases=[[1 << bit, 0, 0] for bit in range(warps.bit_length() - 1)],
        block_bases=[],
        shape=[warps, 16, head_dim],
    )


@gluon.constexpr_function
def _merge_layout(warps: int, head_dim: int) -> gl.BlockedLayout:
    """Returns a layout of [warps, heads, head_dim] in which a thread has every warp's results."""
    across = min(head_dim // 4, 32)
    return gl.BlockedLayout([1, 1, 4], [1, 32 // across, across], [1, warps, 1], [2, 1, 0])


@gluon.jit
def _index(SIZE: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Returns 0 to SIZE - 1 along one of three axes."""
    if AXIS == 0:
        index = gl.arange(0, SIZE, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None, None]
    elif AXIS == 1:
        index = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :, None]
    else:
        index = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, None, :]
    return index


@gluon.jit
def _ring(dtype: gl.constexpr, STAGES: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """Allocates the tiles that are on their way, and their scales if they have any."""
    WARPS: gl.constexpr = gl.num_warps()
    TILE: gl.constexpr = _tile_layout(S.head_dim, S.quantized)
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    ring: gl.tuple = (gl.allocate_shared_memory(dtype, [STAGES, WARPS, _KEYS, S.head_dim], TILE),)
    if S.quantized:
        ring += (gl.allocate_shared_memory(gl.float32, [STAGES, WARPS, _KEYS], PLAIN),)
    return ring


@gluon.jit
def _blocks_of(part: gl.tuple, first: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """Returns each warp's block for the tile at key `first`, or 0 past the part's end."""
    TILE: gl.constexpr = _copy_layout(gl.num_warps(), S.head_dim, S.quantized)
    table, _, _, stop = part
    key = first + _KEYS * gl.arange(0, gl.num_warps(), gl.SliceLayout(1, gl.SliceLayout(2, TILE)))
    return gl.load(table + key // S.block_size, key < stop, 0)


@gluon.jit
def _slots_of(part: gl.tuple, blocks: gl.tensor, first: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """Returns the slot in the cache of each warp's first key, for the tile at key `first`."""
    _, kv_head, _, _ = part
    key = first + _KEYS * gl.arange(0, gl.num_warps(), blocks.type.layout)
    return (blocks.to(gl.int64) * S.kv_heads + kv_head) * S.block_size + key % S.block_size


@gluon.jit
def _in_part(part: gl.tuple, first: gl.tensor, LAYOUT: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    """Returns which keys of the tile at key `first` lie in the part."""
    _, _, start, stop = part
    key = _KEYS * _index(gl.num_warps(), 0, LAYOUT) + _index(_KEYS, 1, LAYOUT)
    inside = key < stop - first
    if S.window:  # only a window starts within a tile
        inside &= key >= start - first
    return inside


@gluon.jit
def _prefetch(
    caches: gl.tuple, part: gl.tuple, blocks: gl.tensor, first: gl.tensor, S: gl.constexpr
) -> None:
    """Starts to bring the tile at key `first` into L2.

    That is safe before `wait`, because L2 sees whatever the kernel before still writes.
    """
    _, _, _, stop = part
    if first < stop:
        slots = _slots_of(part, blocks, first, S)
        size = gl.full_like(blocks, _KEYS * S.head_dim * (1 if S.quantized else 2))
        for index in gl.static_range(2):
            address = caches[index][0] + slots * S.head_dim
            gl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [address, size], gl.int32, False, 1)


@gluon.jit
def _request(
    rings: gl.tuple,
    caches: gl.tuple,
    part: gl.tuple,
    blocks: gl.tensor,
    first: gl.tensor,
    stage: gl.tensor,
    S: gl.constexpr,
) -> None:
    """Starts to copy the tile at key `first`. Keys outside the part arrive as zeros."""
    WARPS: gl.constexpr = gl.num_warps()
    TILE: gl.constexpr = _copy_layout(WARPS, S.head_dim, S.quantized)
    SCALES: gl.constexpr = gl.BlockedLayout([1, 1, 1], [1, _KEYS, 2], [WARPS, 1, 1], [1, 2, 0])
    _, _, _, stop = part
    if first < stop:
        slots = _slots_of(part, blocks, first, S)[:, None, None]
        in_block = _index(_KEYS, 1, TILE) * S.head_dim + _index(S.head_dim, 2, TILE)
        is_key = _in_part(part, first, TILE, S)
        for index in gl.static_range(2):
            data, scales = caches[index]
            tile = rings[index][0].index(stage)
            load_values(tile, data + slots * S.head_dim + in_block, is_key, ".cg")
            if S.quantized:
                scale_slots = gl.convert_layout(slots, SCALES) + _index(_KEYS, 1, SCALES)
                is_scale = _in_part(part, first, SCALES, S).reshape([WARPS, _KEYS])
                pointers = scales + scale_slots.reshape([WARPS, _KEYS])
                load_values(rings[index][1].index(stage), pointers, is_scale)
    async_copy.commit_group()


@gluon.jit
def _read_value_codes(tile: gl.shared_memory_descriptor, S: gl.constexpr) -> gl.tensor:
    """Returns the values of a tile of codes as [warps, head_dim, keys], with a head permuted.

    The tensor cores take every eighth element of a head from a thread, which here reads runs of
    adjacent ones. `_restore_order` undoes that.
    """
    WARPS: gl.constexpr = gl.num_warps()
    RUN: gl.constexpr = _run_length(S.head_dim)
    codes = tile.load(_code_layout(WARPS, S.head_dim)).reshape([WARPS, _KEYS // 2, 2, S.head_dim])
    even, odd = gl.split(codes.permute([0, 1, 3, 2]))
    pairs = gl.inline_asm_elementwise(
        _WIDEN_PAIRS, "=r,=r,=r,=r,r,r", [even, odd], gl.uint32, True, 4
    )
    values = gl.join(pairs.to(gl.uint16), (pairs >> 16).to(gl.uint16)).to(gl.float16, bitcast=True)
    values = values.reshape([WARPS, _KEYS // 2, S.head_dim // (8 * RUN), 8, RUN, 2])
    return values.permute([0, 2, 4, 3, 1, 5]).reshape([WARPS, S.head_dim, _KEYS])


@gluon.jit
def _restore_order(acc: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """Returns sums [warps, head_dim, heads] of `_read_value_codes`, with each head in order."""
    WARPS: gl.constexpr = gl.num_warps()
    RUN: gl.constexpr = _run_length(S.head_dim)
    acc = acc.reshape([WARPS, S.head_dim // (8 * RUN), RUN, 8, S.rows])
    return acc.permute([0, 1, 3, 2, 4]).reshape([WARPS, S.head_dim, S.rows])


@gluon.jit
def _attend(
    state: gl.tuple,
    queries: gl.tuple,
    rings: gl.tuple,
    stage: gl.tensor,
    is_key: gl.tensor,
    S: gl.constexpr,
) -> gl.tuple:
    """Takes the tile in one stage into each warp's online softmax, and returns their new state."""
    WARPS: gl.constexpr = gl.num_warps()
    HEADS: gl.constexpr = S.rows
    SUMS: gl.constexpr = _sums_layout(WARPS)
    VALUES: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    acc, row_max, row_sum = state
    q, factor = queries
    key_ring, value_ring = rings
    keys = key_ring[0].index(stage).load(gl.DotOperandLayout(0, SUMS, q.type.layout.k_width))
    zeros = gl.zeros([WARPS, _KEYS, HEADS], gl.float32, SUMS)
    if S.quantized:
        key_scales = key_ring[1].index(stage).load(gl.SliceLayout(2, SUMS))[:, :, None]
        value_scales = value_ring[1].index(stage).load(gl.SliceLayout(2, SUMS))[:, :, None]
        scores = mma_v2(widen_fp8(keys, gl.float16), q, zeros) * key_scales * factor
        scores = gl.where(is_key, scores, -float("inf"))
        weights, rescale, row_max, row_sum = weigh_codes(scores, value_scales, row_max, row_sum)
        values = _read_value_codes(value_ring[0].index(stage), S)
        values = gl.convert_layout(values, VALUES, assert_trivial=True)
    else:
        scores = gl.where(is_key, mma_v2(keys, q, zeros), -float("inf"))
        weights, rescale, row_max, row_sum = weigh_values(scores, factor, row_max, row_sum)
        values = value_ring[0].index(stage).permute([0, 2, 1]).load(VALUES)
    weights = gl.convert_layout(weights.to(q.dtype), gl.DotOperandLayout(1, SUMS, 2))
    return mma_v2(values, weights, acc * rescale[:, None, :]), row_max, row_sum


@gluon.jit
def _merge_warps(state: gl.tuple, S: gl.constexpr) -> gl.tuple:
    """Returns the state of one softmax over all the warps' keys, with a row for each head."""
    MERGED: gl.constexpr = _merge_layout(gl.num_warps(), S.head_dim)
    ROWS: gl.constexpr = gl.SliceLayout(1, gl.SliceLayout(0, MERGED))
    acc, warp_max, warp_sum = state
    if S.quantized:
        acc = _restore_order(acc, S)
    acc = gl.convert_layout(acc.permute([0, 2, 1]), MERGED)
    warp_max = gl.convert_layout(warp_max, gl.SliceLayout(2, MERGED))
    warp_sum = gl.convert_layout(warp_sum, gl.SliceLayout(2, MERGED))
    row_max = gl.max(warp_max, 0)
    rescale = gl.exp2(warp_max - row_max[None, :])
    row_sum = gl.sum(warp_sum * rescale, 0)
    acc = gl.sum(acc * rescale[:, :, None], 0)
    return acc, gl.convert_layout(row_max, ROWS), gl.convert_layout(row_sum, ROWS)


@gluon.jit(
    do_not_specialize=["scale_stride", "table_stride", "splits", "min_keys"],
    do_not_specialize_on_alignment=["block_table"],
)
def decode_kernel(
    q: gl.tensor,
    key_cache: gl.tensor,
    key_scales: gl.tensor,
    value_cache: gl.tensor,
    value_scales: gl.tensor,
    block_table: gl.tensor,
    seq_lens: gl.tensor,
    sinks: gl.tensor,
    parts: gl.tensor,
    log_sums: gl.tensor,
    out: gl.tensor,
    out_scales: gl.tensor,
    scale_stride: gl.tensor,
    q_stride: gl.tensor,
    table_stride: gl.tensor,
    splits: gl.tensor,
    min_keys: gl.tensor,
    S: gl.constexpr,
    STAGES: gl.constexpr,
    NEXT: gl.constexpr,
) -> None:
    """Computes one part of one sequence, for one KV head."""
    WARPS: gl.constexpr = gl.num_warps()
    HEADS: gl.constexpr = S.rows
    WIDTH: gl.constexpr = S.head_dim
    SUMS: gl.constexpr = _sums_layout(WARPS)
    QUERIES: gl.constexpr = gl.DotOperandLayout(1, SUMS, 4 if S.quantized else 2)
    RESULT: gl.constexpr = gl.SliceLayout(0, _merge_layout(WARPS, WIDTH))
    sequence = (gl.program_id(0) // S.kv_heads).to(gl.int64)
    kv_head = gl.program_id(0) % S.kv_heads
    number = gl.program_id(1)
    length = gl.load(seq_lens + sequence)
    start, size, count = split_keys(length, splits, min_keys, S)
    if number >= count:
        return

    start += number * size
    stop = gl.minimum(start + size, length)
    first_tile = start // _KEYS * _KEYS
    part = (block_table + sequence * table_stride, kv_head, start, stop)
    caches = ((key_cache, key_scales), (value_cache, value_scales))
    dtype: gl.constexpr = key_cache.dtype.element_ty
    rings = (_ring(dtype, STAGES, S), _ring(dtype, STAGES, S))
    first_blocks: gl.tuple = ()
    for early in gl.static_range(STAGES):
        first_blocks += (_blocks_of(part, first_tile + early * S.keys, S),)
    for early in gl.static_range(STAGES):
        _prefetch(caches, part, first_blocks[early], first_tile + early * S.keys, S)

    # A sink counts once, in the first warp of the first part.
    STATE: gl.constexpr = gl.SliceLayout(1, SUMS)
    warp = gl.arange(0, WARPS, gl.SliceLayout(1, STATE))[:, None]
    warp, member = gl.broadcast(warp, gl.arange(0, HEADS, gl.SliceLayout(0, STATE))[None, :])
    has_sink = (member < S.group) & (warp + number == 0)
    row_max, row_sum = start_softmax(sinks, kv_head * S.group + member, has_sink, S)
    state = (gl.zeros([WARPS, WIDTH, HEADS], gl.float32, SUMS), row_max, row_sum)

    wait(NEXT)
    q += sequence * q_stride + kv_head * S.group * S.q_width
    q_head = _index(HEADS, 2, QUERIES) + 0 * _index(WARPS, 0, QUERIES)
    tile_q = gl.load(q + q_head * S.q_width + _index(WIDTH, 1, QUERIES), q_head < S.group, 0.0)
    for early in gl.static_range(STAGES - 1):
        _request(rings, caches, part, first_blocks[early], first_tile + early * S.keys, early, S)
    row = gl.arange(0, HEADS, gl.SliceLayout(1, RESULT))
    dim = gl.arange(0, WIDTH, gl.SliceLayout(0, RESULT))[None, :]
    if S.gated:
        gates = load_gates(q + row[:, None] * S.q_width + dim, row[:, None] < S.group, S)
    tile_q, factor = scale_queries(tile_q, S)
    if S.quantized and q.dtype.element_ty == gl.bfloat16:
        factor = gl.convert_layout(factor, SUMS)

    blocks = first_blocks[STAGES - 1]
    stage = 0
    free_stage = STAGES - 1
    for first in range(first_tile, stop, S.keys):
        next_blocks = _blocks_of(part, first + STAGES * S.keys, S)
        _request(rings, caches, part, blocks, first + (STAGES - 1) * S.keys, free_stage, S)
        async_copy.wait_group(STAGES - 1)
        state = _attend(state, (tile_q, factor), rings, stage, _in_part(part, first, SUMS, S), S)
        blocks = next_blocks
        free_stage = stage
        stage = (stage + 1) % STAGES
    async_copy.wait_group(0)

    acc, row_max, row_sum = _merge_warps(state, S)
    if S.gated:
        acc *= gates
    outputs = (out, out_scales, scale_stride, parts, log_sums)
    store_part(
        acc, row_max, row_sum, outputs, sequence, kv_head, row, dim, number, count, splits, S
    )
