"""Device code that quantizes activations to 8 bits. Codes of either type are stored as uint8."""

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


class QuantConfig(NamedTuple):
    """The compile-time constants of `store_quantized`."""

    code_type: str
    size: int  # of a token's row
    group_size: int  # a power of two; at least `size` if the row is one group


@triton.jit
def absmax_bits(values: tl.tensor) -> tl.tensor:
    """Returns the bits of the largest magnitude in each row of float32 values.

    Magnitudes are compared by their bits, so that NaN is the largest and reaches the scale.
    """
    return tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)


@triton.jit
def quantize_groups(values: tl.tensor, CODE_TYPE: tl.constexpr) -> tl.tuple:
    """Returns the codes of float32 values [groups, group size], and each group's scale."""
    return quantize_rows(values, absmax_bits(values), CODE_TYPE)


@triton.jit
def quantize_rows(values: tl.tensor, bits: tl.tensor, CODE_TYPE: tl.constexpr) -> tl.tuple:
    """Returns the codes and each row's scale, given the `absmax_bits` of each row's group."""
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
def store_quantized(
    values: tl.tensor, codes: tl.tensor, scales: tl.tensor, Q: tl.constexpr
) -> None:
    """Quantizes and stores this program's values. The grid is [tokens, tiles of a token's row]."""
    WIDTH: tl.constexpr = values.shape[0]
    GROUPS: tl.constexpr = WIDTH // Q.group_size
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    grouped = tl.reshape(tl.where(column < Q.size, values, 0.0), [GROUPS, Q.group_size])
    tile_codes, tile_scales = quantize_groups(grouped, tl.constexpr(Q.code_type))
    tl.store(codes + token * Q.size + column, tl.reshape(tile_codes, [WIDTH]), column < Q.size)
    tl.store(
        scales + group * tl.num_programs(0) + token, tile_scales, group * Q.group_size < Q.size
    )


@triton.jit
def quantize_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    Q: tl.constexpr,
    WIDTH: tl.constexpr,
    SWIGLU: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Quantizes one tile of one token. With SWIGLU, x has the gates, then the up projections."""
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    x += tl.program_id(0).to(tl.int64) * (2 * Q.size if SWIGLU else Q.size)
    wait(NEXT)
    values = tl.load(x + column, column < Q.size, 0.0).to(tl.float32)
    if SWIGLU:
        values = swiglu(values, tl.load(x + Q.size + column, column < Q.size, 0.0).to(tl.float32))
    store_quantized(values, codes, scales, Q)
