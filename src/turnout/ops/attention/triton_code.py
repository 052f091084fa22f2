"""Device code for `attention`.

A tile's rows are (query, head) pairs that share one KV head, so keys are read once for a whole group of heads, and
the group may have any size. Softmax is computed online, in base 2.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from turnout.ops.chain_code import wait
from turnout.ops.dot_code import dot

_LOG2_E = tl.constexpr(math.log2(math.e))


class Shape(NamedTuple):
    kv_heads: int
    group: int  # heads for each KV head
    head_dim: int
    width: int  # head_dim, padded to a power of two
    block_size: int
    window: int  # 0 for none
    scale: float
    rows: int
    keys: int


@triton.jit
def _begin(sinks: tl.tensor, head: tl.tensor, sinking: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The weighted sum, the highest score and the sum of weights. Rows that are `sinking` start with their sink.

    A finite score keeps unseeing rows free of NaN.
    """
    top, total = tl.full([S.rows], -1e30, tl.float32), tl.full([S.rows], 0, tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head, sinking, 0.0).to(tl.float32) * _LOG2_E
        top, total = tl.where(sinking, tl.maximum(sink, top), top), sinking.to(tl.float32)
    return tl.full([S.rows, S.width], 0, tl.float32), top, total


@triton.jit
def _attend(
    state: tl.tuple,
    q: tl.tensor,
    position: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    table: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    S: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Take in keys [start, stop). Unless MASKED, they are whole tiles that every row sees."""
    acc, top, total = state
    dim = tl.arange(0, S.width)[None, :]
    for first in range(start, stop, S.keys):
        key = first + tl.arange(0, S.keys)
        if MASKED:
            block = tl.load(table + key // S.block_size, key < stop, 0)
            live = (key < stop)[:, None] & (dim < S.head_dim)
        else:
            block = tl.load(table + key // S.block_size)
            live = dim < S.head_dim
        place = (block.to(tl.int64) * (S.kv_heads * S.block_size) + key % S.block_size)[
            :, None
        ] * S.head_dim + dim
        scores = dot(q, tl.trans(tl.load(key_cache + place, live, 0.0)), None)
        if MASKED:
            age = position[:, None] - key[None, :]
            seen = (age >= 0) & (key < stop)[None, :]
            if S.window:
                seen &= age < S.window
            scores = tl.where(seen, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * S.scale)
        weights, fade = tl.exp2(scores * S.scale - new_top[:, None]), tl.exp2(top - new_top)
        total = total * fade + tl.sum(weights, 1)
        acc = dot(weights.to(q.dtype), tl.load(value_cache + place, live, 0.0), acc * fade[:, None])
        top = new_top
    return acc, top, total


@triton.jit
def first_key(position: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.maximum(position + 1 - S.window, 0) if S.window else position * 0


@triton.jit
def _first_tile(cu_seqlens: tl.tensor, sequence: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Tiles are numbered with one to spare for each sequence, so that the numbering needs no table."""
    return tl.load(cu_seqlens + sequence) * S.group // S.rows + sequence


@triton.jit
def locate_tile(
    cu_seqlens: tl.tensor, sequences: tl.tensor, tile: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Its sequence, that sequence's first token and number of queries, and the tile's first row among theirs."""
    sequence, beyond = sequences * 0, sequences
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        if _first_tile(cu_seqlens, middle, S) <= tile:
            sequence = middle
        else:
            beyond = middle
    first_token = tl.load(cu_seqlens + sequence)
    queries = tl.load(cu_seqlens + sequence + 1) - first_token
    return sequence, first_token, queries, (tile - _first_tile(cu_seqlens, sequence, S)) * S.rows


@triton.jit(
    do_not_specialize=["table_stride", "sequences"], do_not_specialize_on_alignment=["block_table"]
)
def prefill_kernel(
    q: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    block_table: tl.tensor,
    seq_lens: tl.tensor,
    cu_seqlens: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    q_stride: tl.tensor,
    table_stride: tl.tensor,
    sequences: tl.tensor,
    S: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    wait(NEXT)
    program = (
        tl.num_programs(0) - 1 - tl.program_id(0)
    )  # later queries see more keys, so they start first
    tile, kv_head = program // S.kv_heads, program % S.kv_heads
    sequence, first_token, queries, first_row = locate_tile(cu_seqlens, sequences, tile, S)
    length = tl.load(seq_lens + sequence)
    if (first_row >= queries * S.group) | (length == 0):
        return

    row, dim = first_row + tl.arange(0, S.rows), tl.arange(0, S.width)[None, :]
    token = (first_token + row // S.group).to(tl.int64)[:, None]
    head = kv_head * S.group + row % S.group
    column = head[:, None] * S.head_dim + dim
    live = (row < queries * S.group)[:, None] & (dim < S.head_dim)
    tile_q = tl.load(q + token * q_stride + column, live, 0.0)

    position = length - queries + row // S.group
    earliest = length - queries + first_row // S.group
    stop = tl.minimum(length - queries + (first_row + S.rows - 1) // S.group + 1, length)
    keys, values = (
        key_cache + kv_head * S.block_size * S.head_dim,
        value_cache + kv_head * S.block_size * S.head_dim,
    )
    table = block_table + sequence * table_stride
    state = _begin(sinks, head, row < queries * S.group, S)
    if S.window:
        start = first_key(earliest, S)
    else:
        start = (earliest + 1) // S.keys * S.keys
        state = _attend(state, tile_q, position, keys, values, table, 0, start, S, False)
    acc, _, total = _attend(state, tile_q, position, keys, values, table, start, stop, S, True)
    tl.store(
        out + token * (S.kv_heads * S.group * S.head_dim) + column,
        acc / tl.maximum(total, 1e-30)[:, None],
        live,
    )


@triton.jit
def _split(length: tl.tensor, splits: tl.tensor, least: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The first key that a decode query sees, the keys in each part, and the number of parts."""
    start = first_key(length - 1, S)
    size = tl.cdiv(tl.maximum(tl.cdiv(length - start, splits), least), S.keys) * S.keys
    return start, size, tl.maximum(tl.cdiv(length - start, size), 1)


@triton.jit(
    do_not_specialize=["table_stride", "splits", "least"],
    do_not_specialize_on_alignment=["block_table"],
)
def decode_kernel(
    q: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    block_table: tl.tensor,
    seq_lens: tl.tensor,
    sinks: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    q_stride: tl.tensor,
    table_stride: tl.tensor,
    splits: tl.tensor,
    least: tl.tensor,
    S: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """One part of one sequence. A sequence of one part is finished here, and any other by `merge_kernel`."""
    sequence, kv_head = (tl.program_id(0) // S.kv_heads).to(tl.int64), tl.program_id(0) % S.kv_heads
    part = (
        splits - 1 - tl.program_id(1)
    )  # parts that turn out not to exist leave while the kernel before still runs
    row, dim = tl.arange(0, S.rows), tl.arange(0, S.width)[None, :]
    head = kv_head * S.group + row
    live = (row < S.group)[:, None] & (dim < S.head_dim)
    length = tl.load(seq_lens + sequence)
    start, size, count = _split(length, splits, least, S)
    if part >= count:
        return

    start += part * size
    keys, values = (
        key_cache + kv_head * S.block_size * S.head_dim,
        value_cache + kv_head * S.block_size * S.head_dim,
    )
    table, position = block_table + sequence * table_stride, tl.zeros_like(row) + length - 1
    stop = tl.minimum(start + size, length)
    state = _begin(sinks, head, row < tl.where(part == 0, S.group, 0), S)  # a sink counts once
    wait(NEXT)
    tile_q = tl.load(q + sequence * q_stride + head[:, None] * S.head_dim + dim, live, 0.0)
    acc, top, total = _attend(state, tile_q, position, keys, values, table, start, stop, S, True)
    acc /= tl.maximum(total, 1e-30)[:, None]
    place = sequence * (S.kv_heads * S.group) + head
    if count == 1:
        tl.store(out + place[:, None] * S.head_dim + dim, acc, live)
    else:
        tl.store(parts + (place * splits + part)[:, None] * S.head_dim + dim, acc, live)
        tl.store(log_sums + place * splits + part, top + tl.log2(total), row < S.group)


@triton.jit(do_not_specialize=["splits", "least"])
def merge_kernel(
    parts: tl.tensor,
    log_sums: tl.tensor,
    seq_lens: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    least: tl.tensor,
    S: tl.constexpr,
    PARTS: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """The parts of one head, weighted by their shares of the softmax."""
    place = tl.program_id(0).to(tl.int64)
    _, _, count = _split(tl.load(seq_lens + place // (S.kv_heads * S.group)), splits, least, S)
    if (count > 1) | (place == 0):
        wait(NEXT)
    if count > 1:
        part, dim = tl.arange(0, PARTS), tl.arange(0, S.width)
        log_sum = tl.load(log_sums + place * splits + part, part < count, -float("inf"))
        live = (part < count)[:, None] & (dim < S.head_dim)[None, :]
        acc = tl.load(
            parts + (place * splits + part)[:, None] * S.head_dim + dim[None, :], live, 0.0
        )
        weights = tl.exp2(log_sum - tl.max(log_sum))
        tl.store(
            out + place * S.head_dim + dim,
            tl.sum(acc * weights[:, None], 0) / tl.sum(weights),
            dim < S.head_dim,
        )
