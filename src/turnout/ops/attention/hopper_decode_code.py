"""Device code for decode attention over an FP8 cache on Hopper.

It is in Gluon, because Triton reads transposed bytes from shared memory one at a time. A program is
one warp, which waits for no other. It copies tiles of codes to a ring in shared memory, and widens
them in the registers that the tensor cores read. Scales are as in `triton_code.py`, and parts as in
`triton_decode_code.py`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from turnout.ops.attention.triton_code import scale_queries, start_softmax, weigh_codes
from turnout.ops.attention.triton_decode_code import split_keys, store_part
from turnout.ops.chain_code import wait
from turnout.ops.fp8_code import widen_fp8
from turnout.ops.gluon_names_code import load_values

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
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [1, 1], [16, 8]))


@gluon.constexpr_function
def _value_layout(head_dim: int) -> gl.DistributedLinearLayout:
    """Returns a layout in which a thread has an eighth of each of its four keys' values."""
    run = head_dim // 8
    in_run = [[0, 1 << bit] for bit in range(run.bit_length() - 1)]
    return gl.DistributedLinearLayout(
        reg_bases=[*in_run, [1, 0], [8, 0]],
        lane_bases=[[2, 0], [4, 0], [0, run], [0, 2 * run], [0, 4 * run]],
        warp_bases=[],
        block_bases=[],
        shape=[16, head_dim],
    )


@gluon.jit
def _ring(STAGES: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """Allocates the tiles of codes, and their scales, that are on their way."""
    SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(
        16, 128 // S.head_dim, S.head_dim // 16, [1, 0]
    )
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    codes = gl.allocate_shared_memory(gl.uint8, [STAGES, S.keys, S.head_dim], SWIZZLED)
    scales = gl.allocate_shared_memory(gl.float32, [STAGES, S.keys], PLAIN)
    return codes, scales


@gluon.jit
def _block_of(part: gl.tuple, key: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """Returns the block that holds a key, or 0 past the part's end."""
    table, _, _, stop = part
    return gl.load(table + key // S.block_size, key < stop, 0)


@gluon.jit
def _request(
    rings: gl.tuple,
    caches: gl.tuple,
    part: gl.tuple,
    block: gl.tensor,
    first: gl.tensor,
    stage: gl.tensor,
    S: gl.constexpr,
) -> None:
    """Starts to copy the tile at key `first`. Keys outside the part arrive as zeros."""
    ACROSS: gl.constexpr = S.head_dim // 16
    CODES: gl.constexpr = gl.BlockedLayout([1, 16], [32 // ACROSS, ACROSS], [1, 1], [1, 0])
    SCALES: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    _, kv_head, start, stop = part
    slot = (block.to(gl.int64) * S.kv_heads + kv_head) * S.block_size + first % S.block_size
    row = gl.arange(0, S.keys, gl.SliceLayout(1, CODES))[:, None]
    offset = row * S.head_dim + gl.arange(0, S.head_dim, gl.SliceLayout(0, CODES))[None, :]
    key = gl.arange(0, S.keys, SCALES)
    for index in gl.static_range(2):
        codes, scales = caches[index]
        code_ring, scale_ring = rings[index]
        is_row = _in_part(row, first, start, stop, S)
        load_values(code_ring.index(stage), codes + slot * S.head_dim + offset, is_row, ".cg")
        load_values(
            scale_ring.index(stage), scales + slot + key, _in_part(key, first, start, stop, S)
        )
    async_copy.commit_group()


@gluon.jit
def _in_part(
    key: gl.tensor, first: gl.tensor, start: gl.tensor, stop: gl.tensor, S: gl.constexpr
) -> gl.tensor:
    """Returns which keys of the tile at `first` lie in [start, stop)."""
    inside = key < stop - first
    if S.window:  # only a window starts within a tile
        inside &= key >= start - first
    return inside


@gluon.jit
def _read_values(tile: gl.shared_memory_descriptor, S: gl.constexpr) -> gl.tensor:
    """Returns a tile of values as the right operand of a product, with its columns permuted.

    The tensor cores take every eighth column from a thread, which here reads adjacent ones. So
    column 8 * i + j is a head's element j * head_dim / 8 + i.
    """
    codes = tile.load(_value_layout(S.head_dim)).reshape([S.keys // 2, 2, S.head_dim])
    even, odd = gl.split(codes.permute([0, 2, 1]))
    pairs = gl.inline_asm_elementwise(
        _WIDEN_PAIRS, "=r,=r,=r,=r,r,r", [even, odd], gl.uint32, True, 4
    )
    values = gl.join(pairs.to(gl.uint16), (pairs >> 16).to(gl.uint16)).to(gl.float16, bitcast=True)
    values = values.reshape([S.keys // 2, 8, S.head_dim // 8, 2]).permute([0, 3, 2, 1])
    values = values.reshape([S.keys, S.head_dim])
    return gl.convert_layout(values, gl.DotOperandLayout(1, _SUMS, 2), assert_trivial=True)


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
    QUERIES: gl.constexpr = gl.DotOperandLayout(0, _SUMS, 4)
    KEYS: gl.constexpr = gl.DotOperandLayout(1, _SUMS, 4)
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, _SUMS, 2)
    HEADS: gl.constexpr = S.rows
    TILE: gl.constexpr = S.keys
    WIDTH: gl.constexpr = S.head_dim
    ROWS: gl.constexpr = gl.SliceLayout(1, _SUMS)
    COLUMNS: gl.constexpr = gl.SliceLayout(0, _SUMS)
    sequence = (gl.program_id(0) // S.kv_heads).to(gl.int64)
    kv_head = gl.program_id(0) % S.kv_heads
    number = gl.program_id(1)
    length = gl.load(seq_lens + sequence)
    start, size, count = split_keys(length, splits, min_keys, S)
    if number >= count:
        return

    start += number * size
    stop = gl.minimum(start + size, length)
    first_tile = start // S.keys * S.keys
    part = (block_table + sequence * table_stride, kv_head, start, stop)
    caches = ((key_cache, key_scales), (value_cache, value_scales))
    rings = (_ring(STAGES, S), _ring(STAGES, S))
    row = gl.arange(0, S.rows, ROWS)
    has_sink = row < gl.where(number == 0, S.group, 0)  # a sink counts once
    row_max, row_sum = start_softmax(sinks, kv_head * S.group + row, has_sink, S)
    block = _block_of(part, first_tile, S)
    wait(NEXT)
    q_row = gl.arange(0, S.rows, gl.SliceLayout(1, QUERIES))[:, None]
    q_dim = gl.arange(0, S.head_dim, gl.SliceLayout(0, QUERIES))[None, :]
    q_offset = (kv_head * S.group + q_row) * S.head_dim + q_dim
    tile_q = gl.load(q + sequence * q_stride + q_offset, q_row < S.group, 0.0)
    for early in gl.static_range(STAGES - 1):
        next_block = _block_of(part, first_tile + (early + 1) * S.keys, S)
        _request(rings, caches, part, block, first_tile + early * S.keys, early, S)
        block = next_block
    tile_q, factor = scale_queries(tile_q, S)
    if q.dtype.element_ty == gl.bfloat16:
        factor = gl.convert_layout(factor.reshape([S.rows]), ROWS)[:, None]

    acc = gl.zeros([HEADS, WIDTH], gl.float32, _SUMS)
    zeros = gl.zeros([HEADS, TILE], gl.float32, _SUMS)
    key = gl.arange(0, S.keys, COLUMNS)[None, :]
    stage = 0
    free_stage = STAGES - 1
    for first in range(first_tile, stop, S.keys):
        next_block = _block_of(part, first + STAGES * S.keys, S)
        _request(rings, caches, part, block, first + (STAGES - 1) * S.keys, free_stage, S)
        block = next_block
        async_copy.wait_group(STAGES - 1)
        keys = widen_fp8(rings[0][0].index(stage).permute([1, 0]).load(KEYS), gl.float16)
        values = _read_values(rings[1][0].index(stage), S)
        tile_key_scales = rings[0][1].index(stage).load(COLUMNS)[None, :]
        tile_value_scales = rings[1][1].index(stage).load(COLUMNS)[None, :]
        scores = mma_v2(tile_q, keys, zeros) * tile_key_scales * factor
        scores = gl.where(_in_part(key, first, start, stop, S), scores, -float("inf"))
        weights, rescale, row_max, row_sum = weigh_codes(
            scores, tile_value_scales, row_max, row_sum
        )
        weights = gl.convert_layout(weights.to(gl.float16), WEIGHTS, assert_trivial=True)
        acc = mma_v2(weights, values, acc * rescale[:, None])
        free_stage = stage
        stage = (stage + 1) % STAGES
    async_copy.wait_group(0)

    column = gl.arange(0, S.head_dim, COLUMNS)[None, :]
    dim = column % 8 * (S.head_dim // 8) + column // 8
    outputs = (out, out_scales, scale_stride, parts, log_sums)
    store_part(
        acc, row_max, row_sum, outputs, sequence, kv_head, row, dim, number, count, splits, S
    )
