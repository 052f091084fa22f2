"""Device code that multiplies by one expert's weights, in their canonical form.

Each function is a `product` of `grouped_code.py`. Quantized weights take the loops of
`quantized_linear`, whose constants are `P`.
"""

import triton
import triton.language as tl

from turnout.ops.chain_code import wait
from turnout.ops.dot_code import dot, wait_for_last_dot
from turnout.ops.moe.grouped_code import (
    Weights,
    consecutive_rows,
    first_input,
    in_tile_order,
    tile_rows,
    within,
)
from turnout.ops.quantized_linear.triton_code import load_row_scales, sum_products
from turnout.ops.quantized_linear.triton_vector_code import prefetch_spans, sum_spans


@triton.jit
def dense_product(
    weights: Weights,
    first_row: tl.tensor,
    x: tl.tensor,
    is_pair: tl.tensor,
    S: tl.constexpr,
    P: tl.constexpr,
    NEXT: tl.constexpr,
) -> tl.tensor:
    """Multiplies weights that are not quantized by a tile of pairs."""
    across = tl.arange(0, S.step)[None, :]
    down = tl.arange(0, S.step)[:, None]
    weight = weights.weight + consecutive_rows(first_row, S)[:, None] * S.inputs + across
    acc = tl.full([S.rows, x.shape[1]], 0, tl.float32)
    wait(NEXT)
    for step in range(S.steps):
        first = first_input(S) + step * S.step
        inputs = tl.load(x + down + first, is_pair & within(first, down, S), 0.0)
        if weight.dtype.element_ty != inputs.dtype:  # the weights then pass through registers
            wait_for_last_dot(inputs)
        tile = tl.load(weight + first, within(first, across, S), 0.0)
        acc = dot(tile.to(inputs.dtype), inputs, acc)
    return in_tile_order(acc, S)


@triton.jit
def dense_vector_product(
    weights: Weights,
    first_row: tl.tensor,
    x: tl.tensor,
    is_pair: tl.tensor,
    S: tl.constexpr,
    P: tl.constexpr,
    NEXT: tl.constexpr,
) -> tl.tensor:
    """Multiplies weights that are not quantized by one pair, with no tensor cores."""
    INPUTS: tl.constexpr = S.inputs
    STEP: tl.constexpr = S.step
    k = tl.arange(0, STEP)[None, :]
    weight = weights.weight + tile_rows(first_row, S)[:, None] * S.inputs + k
    tile = tl.load(weight, within(0, k, S), 0.0, eviction_policy="evict_first")
    wait(NEXT)
    acc = tl.full([S.rows, S.step], 0, tl.float32)
    for first in tl.static_range(0, INPUTS, STEP):
        if first > 0:
            tile = tl.load(weight + first, within(first, k, S), 0.0, eviction_policy="evict_first")
        inputs = tl.load(x + first + k, within(first, k, S), 0.0)
        acc += tile.to(tl.float32) * inputs.to(tl.float32)
    return tl.sum(acc, 1, keep_dims=True)


@triton.jit
def quantized_product(
    weights: Weights,
    first_row: tl.tensor,
    x: tl.tensor,
    is_pair: tl.tensor,
    S: tl.constexpr,
    P: tl.constexpr,
    NEXT: tl.constexpr,
) -> tl.tensor:
    """Multiplies quantized weights by a tile of pairs."""
    codes, scales, zero_points, global_scales, _ = weights
    row = consecutive_rows(first_row, S)[:, None]
    split = tl.program_id(1) if S.splits > 1 else 0
    row_scales = load_row_scales(scales, global_scales, row, P)
    acc = sum_products(codes, scales, zero_points, row, x, is_pair, split, P, NEXT)
    return in_tile_order(acc * row_scales, S)


@triton.jit
def quantized_vector_product(
    weights: Weights,
    first_row: tl.tensor,
    x: tl.tensor,
    is_pair: tl.tensor,
    S: tl.constexpr,
    P: tl.constexpr,
    NEXT: tl.constexpr,
) -> tl.tensor:
    """Multiplies quantized weights by one pair, with no tensor cores."""
    codes, scales, zero_points, global_scales, _ = weights
    row = tile_rows(first_row, S)[:, None]
    prefetched = prefetch_spans(codes, scales, zero_points, row, P)
    row_scales = load_row_scales(scales, global_scales, row, P)
    wait(NEXT)
    acc = sum_spans(codes, scales, zero_points, row, prefetched, x, P)
    return tl.sum(acc, 1) * row_scales
