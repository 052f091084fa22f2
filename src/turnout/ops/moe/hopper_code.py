"""Device code that multiplies by FP8 blocks of 128 by 128: a `product` of `grouped_code.py`."""

import triton
import triton.language as tl

from turnout.ops.chain_code import wait
from turnout.ops.dot_code import dot
from turnout.ops.fp8_code import widen_fp8
from turnout.ops.moe.grouped_code import Weights, consecutive_rows, first_input, in_tile_order
from turnout.ops.w8a8_linear.op import BLOCK_ROWS

_BLOCK = tl.constexpr(BLOCK_ROWS)


@triton.jit
def _load_block_scales(scales: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """Returns float32 scales from the first rows of some blocks.

    Triton fetches ahead only loads of four bytes, so a 16-bit scale is loaded with its twin.
    """
    DTYPE: tl.constexpr = scales.dtype.element_ty
    if DTYPE.is_fp32():
        values = tl.load(scales + offset)
    else:
        twins = tl.load(scales.to(tl.pointer_type(tl.int32)) + offset // 2)
        values = twins.to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)
    return values


@triton.jit
def block_product(
    weights: Weights,
    first_row: tl.tensor,
    x: tl.tensor,
    is_pair: tl.tensor,
    S: tl.constexpr,
    P: tl.constexpr,
    NEXT: tl.constexpr,
) -> tl.tensor:
    """Multiplies FP8 blocks by a tile of pairs. Each block's sums are scaled, so none is rounded.

    The steps must divide the inputs, and `P` is the number of pipeline stages.
    """
    STEP: tl.constexpr = S.step
    row = consecutive_rows(first_row, S)[:, None]
    codes = weights.weight + row * S.inputs + tl.arange(0, _BLOCK)[None, :]
    x += tl.arange(0, _BLOCK)[:, None]
    block_row = row // _BLOCK * _BLOCK
    acc = tl.full([S.rows, x.shape[1]], 0, tl.float32)
    wait(NEXT)
    for step in tl.range(S.steps, num_stages=P):
        for in_step in tl.static_range(0, STEP, _BLOCK):
            first = first_input(S) + step * S.step + in_step
            inputs = tl.load(x + first, is_pair, 0.0)
            values = widen_fp8(tl.load(codes + first), inputs.dtype)
            scales = _load_block_scales(weights.scales, first // _BLOCK * S.outputs + block_row)
            acc += dot(values, inputs, tl.zeros_like(acc)) * scales
    return in_tile_order(acc, S)
