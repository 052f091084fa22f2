"""Device code for prefill attention, and the online softmax that decode shares.

A tile's rows are (query, head) pairs that share one KV head, so keys are read once for a whole
group of heads, and the group may have any size. Softmax is computed online, in base 2.

The codes of an FP8 cache are multiplied as they are, in float16, to which they widen in the fewest
instructions. The keys' scales then apply to the scores, and the values' to the softmax's weights.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from turnout.ops.attention.cache import MIN_SCALE
from turnout.ops.chain_code import wait
from turnout.ops.dot_code import dot
from turnout.ops.fp8_code import widen_fp8
from turnout.ops.quantize.triton_code import absmax_bits, quantize_rows

_LOG2_E = tl.constexpr(math.log2(math.e))
_LOG2_MIN_SCALE = tl.constexpr(math.log2(MIN_SCALE))
_INVERSE_MIN_SCALE = tl.constexpr(1 / MIN_SCALE)


class Shape(NamedTuple):
    """The compile-time constants of the kernels."""

    kv_heads: int
    group: int  # heads for each KV head
    head_dim: int
    width: int  # head_dim, padded to a power of two
    q_width: int  # head_dim, or twice that where a gate follows each head of q
    block_size: int
    window: int  # 0 for none
    scale: float
    rows: int
    keys: int
    gated: bool  # the output is
    quantized: bool  # the cache is
    heads_per_scale: int  # of an output that is quantized, 1 or 2; otherwise 1


@triton.jit
def start_softmax(
    sinks: tl.tensor, head: tl.tensor, has_sink: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Returns the online softmax's first row maximum and row sum.

    Rows with `has_sink` start with their sink. A finite maximum keeps rows that see no key free of
    NaN.
    """
    row_sum = head.to(tl.float32) * 0
    row_max = row_sum - 1e30
    if sinks is not None:
        sink = tl.load(sinks + head, has_sink, 0.0).to(tl.float32) * _LOG2_E
        row_sum = has_sink.to(tl.float32)
        if S.quantized:  # to `weigh_codes`, a sink is a key whose value is zero
            sink += _LOG2_MIN_SCALE
            row_sum *= _INVERSE_MIN_SCALE
        row_max = tl.where(has_sink, tl.maximum(sink, row_max), row_max)
    return row_max, row_sum


@triton.jit
def initial_state(
    sinks: tl.tensor, head: tl.tensor, has_sink: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Returns the online softmax's first state: the accumulator, row maximum and row sum."""
    row_max, row_sum = start_softmax(sinks, head, has_sink, S)
    return tl.full([S.rows, S.width], 0, tl.float32), row_max, row_sum


@triton.jit
def _exponent(values: tl.tensor) -> tl.tensor:
    """Returns the base 2 logarithm of positive float32 values, rounded down, as integers."""
    return (values.to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def scale_queries(q: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Returns the queries in the dtype of the products, and the factor for each row's scores.

    Beside FP8 keys, bfloat16 queries become float16. Each row is first divided by a power of two,
    so that none overflows.
    """
    factor = S.scale
    if S.quantized and q.dtype == tl.bfloat16:
        wide = q.to(tl.float32)
        exponent = _exponent(tl.max(tl.abs(wide), 1, keep_dims=True))
        shift = tl.maximum(exponent - 14, -64).to(tl.float32)
        q = (wide * tl.exp2(-shift)).to(tl.float16)
        factor = tl.exp2(shift) * S.scale
    return q, factor


@triton.jit
def weigh_values(
    scores: tl.tensor, factor: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor
) -> tl.tuple:
    """Takes a tile of scores into the online softmax, and returns the weights of the values.

    After them come the factor for the sums so far, and the new row maximum and row sum.
    """
    new_max = tl.maximum(row_max, tl.max(scores, 1) * factor)
    weights = tl.exp2(scores * factor - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    return weights, rescale, new_max, row_sum * rescale + tl.sum(weights, 1)


@triton.jit
def weigh_codes(
    scores: tl.tensor, value_scales: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor
) -> tl.tuple:
    """Takes a tile of scores into the online softmax, and returns the weights of the values' codes.

    A weight includes its value's scale, which may be far below float16's range. So the maximum is
    taken of score plus log2(scale), which keeps the largest weight between 1 and 2.
    """
    log_scales = _exponent(value_scales).to(tl.float32)
    new_max = tl.maximum(row_max, tl.max(scores + log_scales, 1))
    probs = tl.exp2(scores - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    return probs * value_scales, rescale, new_max, row_sum * rescale + tl.sum(probs, 1)


@triton.jit
def _load_tile(
    pointers: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """Returns a tile of keys or values, or of their codes' values, with zeros where masked."""
    tile = tl.load(pointers, mask, 0)
    if S.quantized:
        tile = widen_fp8(tile, DTYPE)
    return tile


@triton.jit
def attend(
    state: tl.tuple,
    queries: tl.tensor,
    position: tl.tensor,
    cache: tl.tuple,
    table: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    S: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Takes keys [start, stop) into the online softmax, and returns its new state.

    Unless MASKED, they are whole tiles that every row sees.
    """
    acc, row_max, row_sum = state
    q, factor = scale_queries(queries, S)
    key_cache, key_scales, value_cache, value_scales, kv_head = cache
    first_slot = kv_head * S.block_size
    keys = key_cache + first_slot * S.head_dim
    values = value_cache + first_slot * S.head_dim
    dim = tl.arange(0, S.width)[None, :]
    for first in range(start, stop, S.keys):
        key = first + tl.arange(0, S.keys)
        if MASKED:
            is_key = key < stop
            block = tl.load(table + key // S.block_size, is_key, 0)
            mask = is_key[:, None] & (dim < S.head_dim)
        else:
            is_key = tl.full([S.keys], True, tl.int1)
            block = tl.load(table + key // S.block_size)
            mask = dim < S.head_dim
        slot = block.to(tl.int64) * (S.kv_heads * S.block_size) + key % S.block_size
        offset = slot[:, None] * S.head_dim + dim
        scores = dot(q, tl.trans(_load_tile(keys + offset, mask, q.dtype, S)), None)
        if S.quantized:
            scores *= tl.load(key_scales + first_slot + slot, is_key, 0.0)[None, :] * factor
        if MASKED:
            distance = position[:, None] - key[None, :]
            visible = (distance >= 0) & is_key[None, :]
            if S.window:
                visible &= distance < S.window
            scores = tl.where(visible, scores, -float("inf"))
        if S.quantized:
            scales = tl.load(value_scales + first_slot + slot, is_key, 0.0)[None, :]
            weights, rescale, new_max, row_sum = weigh_codes(scores, scales, row_max, row_sum)
        else:
            weights, rescale, new_max, row_sum = weigh_values(scores, factor, row_max, row_sum)
        tile = _load_tile(values + offset, mask, q.dtype, S)
        acc = dot(weights.to(q.dtype), tile, acc * rescale[:, None])
        row_max = new_max
    return acc, row_max, row_sum


@triton.jit
def load_gates(queries: tl.tensor, mask: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Returns the sigmoid of the gates behind these pointers to queries, in float32."""
    gates = tl.load(queries + S.head_dim, mask, 0.0).to(tl.float32)
    root = tl.rsqrt(1 + tl.exp2(gates * -_LOG2_E))  # a division takes many more instructions
    return root * root


@triton.jit
def quantize_heads(
    result: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    is_head: tl.tensor,
    out_scales: tl.tensor,
    scale_stride: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Quantizes a tile's results to FP8 and stores their scales, if there are `out_scales`.

    It returns the codes, or else the results as they are. `row` numbers the tile's rows, and `head`
    numbers them in the batch.
    """
    if out_scales is not None:
        HEADS: tl.constexpr = S.kv_heads * S.group
        values = result.to(tl.float32)
        bits = absmax_bits(values)
        if S.heads_per_scale == 2:
            other_head = row ^ 1  # of the pair
            bits = tl.maximum(bits, tl.gather(bits, other_head, 0))
        result, scales = quantize_rows(values, bits, "fp8")
        offset = head % HEADS // S.heads_per_scale * scale_stride + head // HEADS
        tl.store(out_scales + offset, scales, is_head & (row % S.heads_per_scale == 0))
    return result


@triton.jit
def first_key(position: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Returns the position of the oldest key that a query at `position` sees."""
    return tl.maximum(position + 1 - S.window, 0) if S.window else position * 0


@triton.jit
def _first_tile(cu_seqlens: tl.tensor, sequence: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Returns the number of a sequence's first tile.

    Tiles are numbered with one to spare for each sequence, so that the numbering needs no table.
    """
    return tl.load(cu_seqlens + sequence) * S.group // S.rows + sequence


@triton.jit
def locate_tile(
    cu_seqlens: tl.tensor, sequences: tl.tensor, tile: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Returns a tile's sequence, that one's first token and query count, and its first row."""
    sequence = sequences * 0
    upper = sequences
    while upper - sequence > 1:
        middle = (sequence + upper) // 2
        if _first_tile(cu_seqlens, middle, S) <= tile:
            sequence = middle
        else:
            upper = middle
    first_token = tl.load(cu_seqlens + sequence)
    queries = tl.load(cu_seqlens + sequence + 1) - first_token
    return sequence, first_token, queries, (tile - _first_tile(cu_seqlens, sequence, S)) * S.rows


@triton.jit(
    do_not_specialize=["scale_stride", "table_stride", "sequences"],
    do_not_specialize_on_alignment=["block_table"],
)
def prefill_kernel(
    q: tl.tensor,
    key_cache: tl.tensor,
    key_scales: tl.tensor,
    value_cache: tl.tensor,
    value_scales: tl.tensor,
    block_table: tl.tensor,
    seq_lens: tl.tensor,
    cu_seqlens: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    scale_stride: tl.tensor,
    q_stride: tl.tensor,
    table_stride: tl.tensor,
    sequences: tl.tensor,
    S: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Computes one tile of a prompt's rows, for one KV head."""
    wait(NEXT)
    # Later queries see more keys, so they start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile = program // S.kv_heads
    kv_head = program % S.kv_heads
    sequence, first_token, queries, first_row = locate_tile(cu_seqlens, sequences, tile, S)
    length = tl.load(seq_lens + sequence)
    if (first_row >= queries * S.group) | (length == 0):
        return

    row = first_row + tl.arange(0, S.rows)
    dim = tl.arange(0, S.width)[None, :]
    token = (first_token + row // S.group).to(tl.int64)
    head = kv_head * S.group + row % S.group
    column = head[:, None] * S.q_width + dim
    is_head = row < queries * S.group
    mask = is_head[:, None] & (dim < S.head_dim)
    q_pointers = q + token[:, None] * q_stride + column
    tile_q = tl.load(q_pointers, mask, 0.0)

    position = length - queries + row // S.group
    earliest = length - queries + first_row // S.group
    stop = tl.minimum(length - queries + (first_row + S.rows - 1) // S.group + 1, length)
    cache = (key_cache, key_scales, value_cache, value_scales, kv_head)
    table = block_table + sequence * table_stride
    state = initial_state(sinks, head, is_head, S)
    if S.window:
        start = first_key(earliest, S)
    else:
        start = (earliest + 1) // S.keys * S.keys
        state = attend(state, tile_q, position, cache, table, 0, start, S, False)
    acc, _, row_sum = attend(state, tile_q, position, cache, table, start, stop, S, True)
    acc /= tl.maximum(row_sum, 1e-30)[:, None]
    if S.gated:
        acc *= load_gates(q_pointers, mask, S)
    out_head = token * (S.kv_heads * S.group) + head
    result = quantize_heads(acc, row - first_row, out_head, is_head, out_scales, scale_stride, S)
    tl.store(out + out_head[:, None] * S.head_dim + dim, result, mask)
