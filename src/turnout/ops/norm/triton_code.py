"""Device code for `norm`. A program takes one row."""

import triton
import triton.language as tl

from turnout.ops.chain_code import wait
from turnout.ops.quantize.triton_code import store_quantized


@triton.jit
def norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    SIZE: tl.constexpr,
    EPS: tl.constexpr,
    UNIT_OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    QUANT: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Normalises one row, after adding it to the residual if there is one.

    With `out_scales`, the row is quantized to 8 bits, and `out` takes its codes.
    """
    column = tl.arange(0, WIDTH)
    mask = column < SIZE
    offset = tl.program_id(0).to(tl.int64) * SIZE + column
    scale = tl.load(weight + column, mask).to(tl.float32)
    if UNIT_OFFSET:
        scale += 1.0
    wait(NEXT)
    row = tl.load(x + offset, mask, 0.0).to(tl.float32)
    if residual is not None:
        row += tl.load(residual + offset, mask, 0.0).to(tl.float32)
        tl.store(residual + offset, row, mask)
    if bias is not None:
        row = tl.where(mask, row - tl.sum(row) / SIZE, 0.0)
    row = row * tl.rsqrt(tl.sum(row * row) / SIZE + EPS) * scale
    if bias is not None:
        row += tl.load(bias + column, mask).to(tl.float32)
    if out_scales is None:
        tl.store(out + offset, row, mask)
    else:
        store_quantized(row, out, out_scales, QUANT)
