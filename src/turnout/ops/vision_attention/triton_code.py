"""Device code for `vision_attention`.

A program computes one tile of queries for one head. Triton's sizes are powers of two, so a head is
held as a body and a tail, such as 64 and 16 for 80. Softmax is computed online, in base 2.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from turnout.ops.chain_code import wait
from turnout.ops.dot_code import dot


class Shape(NamedTuple):
    """The compile-time constants of the kernel."""

    heads: int
    head_dim: int
    body: int
    tail: int  # 0 for none
    scale: float
    rows: int
    keys: int
    short: bool  # no run has more than one tile of keys


@triton.jit
def _columns(
    x: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """Returns a tile's pointers and mask. It has `count` rows, or all if that is None."""
    row = tl.arange(0, ROWS)[:, None]
    dim = tl.arange(0, WIDTH)[None, :]
    mask = dim < COLUMNS
    if count is not None:
        mask &= row < count
    return x + (row * stride + dim), mask


@triton.jit
def _load(
    x: tl.tensor, stride: tl.tensor, count: tl.tensor, ROWS: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """Loads a tile's body and tail. Without a tail, the body stands in for it."""
    pointers, mask = _columns(x, stride, count, ROWS, S.body, S.head_dim)
    body = tl.load(pointers, mask, 0.0)
    tail = body
    if S.tail:
        pointers, mask = _columns(x + S.body, stride, count, ROWS, S.tail, S.head_dim - S.body)
        tail = tl.load(pointers, mask, 0.0)
    return body, tail


@triton.jit
def _attend(
    state: tl.tuple, q: tl.tuple, k: tl.tuple, v: tl.tuple, count: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Takes a tile of keys into the online softmax: the first `count`, or all if that is None."""
    body, tail, row_max, row_sum = state
    scores = dot(q[0], tl.trans(k[0]), None)
    if S.tail:
        scores = dot(q[1], tl.trans(k[1]), scores)
    if count is not None:
        scores = tl.where(tl.arange(0, S.keys)[None, :] < count, scores, -float("inf"))
    new_max = tl.maximum(row_max, tl.max(scores, 1) * S.scale)
    weights = tl.exp2(scores * S.scale - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    row_sum = row_sum * rescale + tl.sum(weights, 1)
    weights = weights.to(q[0].dtype)
    body *= rescale[:, None]
    if S.tail:
        tail = dot(weights, v[1], tail * rescale[:, None])
    return dot(weights, v[0], body), tail, new_max, row_sum


@triton.jit
def attention_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    S: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Computes one tile of queries, for one head."""
    wait(NEXT)
    entry = table + 3 * tl.program_id(0)
    column = tl.program_id(1) * S.head_dim
    start = tl.load(entry).to(tl.int64)
    length = tl.load(entry + 1)
    offset = tl.load(entry + 2)
    tile_q = _load(q + (start + offset) * q_stride + column, q_stride, length - offset, S.rows, S)
    k += start * k_stride + column
    v += start * v_stride + column

    body = tl.full([S.rows, S.body], 0, tl.float32)
    tail = tl.full([S.rows, S.tail], 0, tl.float32) if S.tail else body
    state = (
        body,
        tail,
        tl.full([S.rows], -float("inf"), tl.float32),
        tl.full([S.rows], 0, tl.float32),
    )
    last = 0 if S.short else (length - 1) // S.keys * S.keys
    # Where a loop may run no times, ptxas makes its products wait for each other.
    if not S.short and length > S.keys:
        # Stepping the pointers would crash Triton 3.6's compiler for AMD.
        for first in range(0, last, S.keys):
            tile_k = _load(k + tl.cast(first, tl.int64) * k_stride, k_stride, None, S.keys, S)
            tile_v = _load(v + tl.cast(first, tl.int64) * v_stride, v_stride, None, S.keys, S)
            state = _attend(state, tile_q, tile_k, tile_v, None, S)
    remaining = length - last  # only the last tile of keys needs a mask
    tile_k = _load(k + tl.cast(last, tl.int64) * k_stride, k_stride, remaining, S.keys, S)
    tile_v = _load(v + tl.cast(last, tl.int64) * v_stride, v_stride, remaining, S.keys, S)
    body, tail, _, row_sum = _attend(state, tile_q, tile_k, tile_v, remaining, S)

    out_stride = S.heads * S.head_dim
    inverse_sum = 1 / row_sum[:, None]
    out += (start + offset) * out_stride + column
    pointers, mask = _columns(out, out_stride, length - offset, S.rows, S.body, S.head_dim)
    tl.store(pointers, body * inverse_sum, mask)
    if S.tail:
        pointers, mask = _columns(
            out + S.body, out_stride, length - offset, S.rows, S.tail, S.head_dim - S.body
        )
        tl.store(pointers, tail * inverse_sum, mask)
