"""Device code for split-KV decode attention.

A sequence's keys are split into parts, which programs attend to side by side with the online
softmax of `triton_code.py`. A second kernel merges the parts. An output gate multiplies each part,
so the merge knows nothing of it.
"""

import triton
import triton.language as tl

from turnout.ops.attention.triton_code import (
    attend,
    first_key,
    initial_state,
    load_gates,
    quantize_heads,
)
from turnout.ops.chain_code import wait


@triton.jit
def split_keys(
    length: tl.tensor, splits: tl.tensor, min_keys: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Returns a decode query's first visible key, the keys in a part, and the number of parts."""
    start = first_key(length - 1, S)
    size = tl.cdiv(tl.maximum(tl.cdiv(length - start, splits), min_keys), S.keys) * S.keys
    return start, size, tl.maximum(tl.cdiv(length - start, size), 1)


@triton.jit
def store_part(
    acc: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    outputs: tl.tuple,
    sequence: tl.tensor,
    kv_head: tl.tensor,
    row: tl.tensor,
    dim: tl.tensor,
    part: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Stores one of a decode's `count` parts for `merge_kernel`, or the only one as the result."""
    out, out_scales, scale_stride, parts, log_sums = outputs
    acc /= tl.maximum(row_sum, 1e-30)[:, None]
    offset = (sequence * S.kv_heads + kv_head) * S.group + row
    mask = (row < S.group)[:, None] & (dim < S.head_dim)
    if count == 1:
        result = quantize_heads(acc, row, offset, row < S.group, out_scales, scale_stride, S)
        tl.store(out + offset[:, None] * S.head_dim + dim, result, mask)
    else:
        tl.store(parts + (offset * splits + part)[:, None] * S.head_dim + dim, acc, mask)
        tl.store(log_sums + offset * splits + part, row_max + tl.log2(row_sum), row < S.group)


@triton.jit(
    do_not_specialize=["scale_stride", "table_stride", "splits", "min_keys"],
    do_not_specialize_on_alignment=["block_table"],
)
def decode_kernel(
    q: tl.tensor,
    key_cache: tl.tensor,
    key_scales: tl.tensor,
    value_cache: tl.tensor,
    value_scales: tl.tensor,
    block_table: tl.tensor,
    seq_lens: tl.tensor,
    sinks: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    scale_stride: tl.tensor,
    q_stride: tl.tensor,
    table_stride: tl.tensor,
    splits: tl.tensor,
    min_keys: tl.tensor,
    S: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Computes one part of one sequence, for one KV head.

    A sequence of one part is finished here, and any other by `merge_kernel`.
    """
    sequence = (tl.program_id(0) // S.kv_heads).to(tl.int64)
    kv_head = tl.program_id(0) % S.kv_heads
    # Parts that turn out not to exist leave while the kernel before still runs.
    part = splits - 1 - tl.program_id(1)
    row = tl.arange(0, S.rows)
    dim = tl.arange(0, S.width)[None, :]
    head = kv_head * S.group + row
    mask = (row < S.group)[:, None] & (dim < S.head_dim)
    length = tl.load(seq_lens + sequence)
    start, size, count = split_keys(length, splits, min_keys, S)
    if part >= count:
        return

    start += part * size
    cache = (key_cache, key_scales, value_cache, value_scales, kv_head)
    table = block_table + sequence * table_stride
    position = tl.zeros_like(row) + length - 1
    stop = tl.minimum(start + size, length)
    # A sink counts once.
    state = initial_state(sinks, head, row < tl.where(part == 0, S.group, 0), S)
    wait(NEXT)
    q_pointers = q + sequence * q_stride + head[:, None] * S.q_width + dim
    tile_q = tl.load(q_pointers, mask, 0.0)
    acc, row_max, row_sum = attend(state, tile_q, position, cache, table, start, stop, S, True)
    if S.gated:
        acc *= load_gates(q_pointers, mask, S)
    outputs = (out, out_scales, scale_stride, parts, log_sums)
    store_part(acc, row_max, row_sum, outputs, sequence, kv_head, row, dim, part, count, splits, S)


@triton.jit
def _merge(
    tensors: tl.tuple,
    sizes: tl.tuple,
    S: tl.constexpr,
    HEADS: tl.constexpr,
    PARTS: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Merges HEADS heads of up to PARTS parts each. A head of one part is finished already."""
    parts, log_sums, seq_lens, out, out_scales = tensors
    scale_stride, sequences, splits, min_keys = sizes
    row = tl.arange(0, HEADS)
    head = tl.program_id(0).to(tl.int64) * HEADS + row  # among the batch's
    sequence = head // (S.kv_heads * S.group)
    length = tl.load(seq_lens + sequence, sequence < sequences, 0)
    _, _, count = split_keys(length, splits, min_keys, S)
    has_work = tl.max(count) > 1
    if has_work | (tl.program_id(0) == 0):
        wait(NEXT)
    if has_work:
        part = tl.arange(0, PARTS)[None, :]
        dim = tl.arange(0, S.width)
        is_split = (count > 1)[:, None]
        is_part = is_split & (part < count[:, None])
        index = head[:, None] * splits + part
        log_sum = tl.load(log_sums + index, is_part, -1e30)
        offset = index[:, :, None] * S.head_dim + dim[None, None, :]
        acc = tl.load(parts + offset, is_part[:, :, None] & (dim < S.head_dim)[None, None, :], 0.0)
        weights = tl.exp2(log_sum - tl.max(log_sum, 1, keep_dims=True))
        result = tl.sum(acc * weights[:, :, None], 1) / tl.sum(weights, 1, keep_dims=True)
        result = quantize_heads(result, row, head, count > 1, out_scales, scale_stride, S)
        mask = is_split & (dim < S.head_dim)[None, :]
        tl.store(out + head[:, None] * S.head_dim + dim[None, :], result, mask)


@triton.jit(do_not_specialize=["scale_stride", "sequences", "splits", "min_keys"])
def merge_kernel(
    parts: tl.tensor,
    log_sums: tl.tensor,
    seq_lens: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    scale_stride: tl.tensor,
    sequences: tl.tensor,
    splits: tl.tensor,
    min_keys: tl.tensor,
    S: tl.constexpr,
    PARTS: tl.constexpr,
    FEW_PARTS: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Sums the parts of each head, weighted by their fractions of the softmax.

    A program takes the heads that share a scale, with up to PARTS parts each. If each has few
    parts, it takes more heads.
    """
    tensors = (parts, log_sums, seq_lens, out, out_scales)
    sizes = (scale_stride, sequences, splits, min_keys)
    if splits > FEW_PARTS:
        _merge(tensors, sizes, S, S.heads_per_scale, PARTS, NEXT)
    else:
        _merge(tensors, sizes, S, PARTS // FEW_PARTS, FEW_PARTS, NEXT)
