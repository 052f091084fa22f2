"""Device code for `norm`. A program takes one row."""

import triton
import triton.language as tl

from turnout.ops.chain_code import wait


@triton.jit
def norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    column = tl.arange(0, WIDTH)
    live = column < SIZE
    place = tl.program_id(0).to(tl.int64) * SIZE + column
    scale = tl.load(weight + column, live).to(tl.float32)
    wait(NEXT)
    row = tl.load(x + place, live, 0.0).to(tl.float32)
    if residual is not None:
        row += tl.load(residual + place, live, 0.0).to(tl.float32)
        tl.store(residual + place, row, live)
    if bias is not None:
        row = tl.where(live, row - tl.sum(row) / SIZE, 0.0)
    row = row * tl.rsqrt(tl.sum(row * row) / SIZE + EPS) * scale
    if bias is not None:
        row += tl.load(bias + column, live).to(tl.float32)
    tl.store(out + place, row, live)
