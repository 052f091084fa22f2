"""Device code that dequantizes some rows of a weight, for PyTorch's product."""

from typing import NamedTuple

import triton
import triton.language as tl

from turnout.ops.chain_code import wait
from turnout.ops.quantized_linear.triton_code import for_each_input, group_offset, widen_step
from turnout.ops.quantized_linear.triton_widen_code import widen_scales


class Shape(NamedTuple):
    """The compile-time constants of the kernel, which `triton_code.Shape` explains."""

    outputs: int
    inputs: int
    weight_type: str
    codes_per_byte: int
    groups: int
    group_size: int
    rows: int
    step: int
    span: int


@triton.jit(do_not_specialize=["first_row", "num_rows"])
def dequantize_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    row_scales: tl.tensor,
    out: tl.tensor,
    first_row: tl.tensor,
    num_rows: tl.tensor,
    S: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Writes a tile of the weight to `out`, which begins with `first_row`."""
    ROW_BYTES: tl.constexpr = S.inputs // S.codes_per_byte
    STEP_BYTES: tl.constexpr = S.step // S.codes_per_byte
    place = tl.program_id(1) * S.rows + tl.arange(0, S.rows)[:, None]
    row = tl.minimum(first_row + place, S.outputs - 1).to(tl.int64)
    first = tl.program_id(0) * S.step
    byte = tl.program_id(0) * STEP_BYTES + tl.arange(0, STEP_BYTES)[None, :]
    tile = tl.load(codes + row * ROW_BYTES + byte, byte < ROW_BYTES, 0)
    offset = group_offset(row, first + tl.arange(0, S.step // S.span)[None, :] * S.span, S)
    values = widen_step(tile, zero_points, offset, tl.float32, S)
    factors = widen_scales(tl.load(scales + offset))
    wait(NEXT)  # in float16, the kernel before computes the rows' scales
    if row_scales is not None:
        factors *= tl.load(row_scales + row)
    values *= for_each_input(factors, S)
    k = first + tl.arange(0, S.step)[None, :]
    tl.store(out + place * S.inputs + k, values, (place < num_rows) & (k < S.inputs))
