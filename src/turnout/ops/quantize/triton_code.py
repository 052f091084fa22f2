"""Device code that rounds activations to 8 bits. Codes of either type are stored as uint8."""

from typing import NamedTuple

import triton
import triton.language as tl

from turnout.ops.chain_code import wait
from turnout.ops.fp8_code import round_to_fp8
from turnout.ops.linear.triton_code import swiglu
from turnout.ops.quantize.format import MAX_CODES, MIN_MAGNITUDE

_MAX_FP8 = tl.constexpr(MAX_CODES["fp8"])
_MAX_INT8 = tl.constexpr(MAX_CODES["int8"])
_MIN_MAGNITUDE = tl.constexpr(MIN_MAGNITUDE)
# A small number plus this has the nearest integer in the low bits of its mantissa.
_INTEGER_OFFSET = tl.constexpr(1.5 * 2**23)


class Rounding(NamedTuple):
    """The compile-time constants of `store_rounded`."""

    code_type: str
    size: int  # of a token's row
    group_size: int  # a power of two; at least `size` if the row is one group


@triton.jit
def largest_bits(values: tl.tensor) -> tl.tensor:
    """Returns the bits of the largest magnitude in each row of float32 values.

    Magnitudes are compared by their bits, so that NaN is the largest and reaches the scale.
    """
    return tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)


@triton.jit
def round_groups(values: tl.tensor, CODE_TYPE: tl.constexpr) -> tl.tuple:
    """Returns the codes of float32 values [groups, group size], and each group's scale."""
    return round_rows(values, largest_bits(values), CODE_TYPE)


@triton.jit
def round_rows(values: tl.tensor, bits: tl.tensor, CODE_TYPE: tl.constexpr) -> tl.tuple:
    """Returns the codes and each row's scale, given the `largest_bits` of each row's group."""
    largest = bits.to(tl.float32, bitcast=True)
    largest = tl.where(largest < _MIN_MAGNITUDE, _MIN_MAGNITUDE, largest)
    scales = largest / (_MAX_FP8 if CODE_TYPE == "fp8" else _MAX_INT8)
    scaled = values * (1 / scales)[:, None]
    if CODE_TYPE == "fp8":
        codes = round_to_fp8(scaled)
    else:
        codes = (scaled + _INTEGER_OFFSET).to(tl.int32, bitcast=True).to(tl.uint8)
    return codes, scales


@triton.jit
def store_rounded(values: tl.tensor, codes: tl.tensor, scales: tl.tensor, R: tl.constexpr) -> None:
    """Rounds and stores this program's values. The grid is [tokens, tiles of a token's row]."""
    WIDTH: tl.constexpr = values.shape[0]
    GROUPS: tl.constexpr = WIDTH // R.group_size
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    grouped = tl.reshape(tl.where(column < R.size, values, 0.0), [GROUPS, R.group_size])
    tile_codes, tile_scales = round_groups(grouped, tl.constexpr(R.code_type))
    tl.store(codes + token * R.size + column, tl.reshape(tile_codes, [WIDTH]), column < R.size)
    tl.store(
        scales + group * tl.num_programs(0) + token, tile_scales, group * R.group_size < R.size
    )


@triton.jit
def quantize_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    R: tl.constexpr,
    WIDTH: tl.constexpr,
    SWIGLU: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Rounds one tile of one token. With SWIGLU, x has the gates and then their up projections."""
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    x += tl.program_id(0).to(tl.int64) * (2 * R.size if SWIGLU else R.size)
    wait(NEXT)
    values = tl.load(x + column, column < R.size, 0.0).to(tl.float32)
    if SWIGLU:
        values = swiglu(values, tl.load(x + R.size + column, column < R.size, 0.0).to(tl.float32))
    store_rounded(values, codes, scales, R)
