"""Device code that widens the bytes of a quantized weight to floats, exactly.

It avoids the instructions that convert integers, which are several times slower than the others.
"""

import triton
import triton.language as tl

from turnout.ops.dot_code import INTERPRETED
from turnout.ops.fp8_code import widen_fp8
from turnout.ops.quantized_linear.format import INT4_ZERO

_INT4_ZERO = tl.constexpr(INT4_ZERO)


@triton.jit
def widen(
    codes: tl.tensor, zero_points: tl.tensor, DTYPE: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """Returns the values of uint8 codes before they are scaled, as DTYPE.

    With 4 bits, the last axis doubles. `zero_points` is None, or broadcasts to the result.
    """
    HALF: tl.constexpr = tl.bfloat16 if DTYPE.is_bf16() else tl.float16
    if S.weight_type == "fp8":
        values = widen_fp8(codes, DTYPE)
    elif S.weight_type == "int8":
        values = _widen_int8(codes, DTYPE)
    elif S.weight_type == "int4":
        values = _widen_int4(codes, zero_points, HALF)
    else:
        values = _widen_fp4(codes, HALF)
    return values.to(DTYPE)


@triton.jit
def widen_scales(scales: tl.tensor) -> tl.tensor:
    """Returns scales as float32. Those in uint8 are FP8."""
    return widen_fp8(scales, tl.float32) if scales.dtype == tl.uint8 else scales.to(tl.float32)


@triton.jit
def for_arithmetic(values: tl.tensor) -> tl.tensor:
    """Returns the values, as float32 if the interpreter would take them for integers."""
    if INTERPRETED and values.dtype.is_bf16():
        values = values.to(tl.float32)
    return values


@triton.jit
def _widen_int8(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Puts code + 128 in the mantissa of a power of two whose last bit is worth 1."""
    if DTYPE.is_fp16():
        values = (codes.to(tl.uint16) ^ 0x6480).to(tl.float16, bitcast=True) - (2**10 + 128)
    else:
        values = (codes.to(tl.uint32) ^ 0x4B000080).to(tl.float32, bitcast=True) - (2**23 + 128)
    return values


@triton.jit
def _widen_int4(codes: tl.tensor, zero_points: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Puts code and zero point in the mantissas of a power of two whose last bit is worth 1."""
    POWER: tl.constexpr = 0x4300 if HALF.is_bf16() else 0x6400
    values = _split(_spread(codes) | POWER * 0x10001, HALF)
    if zero_points is None:
        values -= (128 if HALF.is_bf16() else 1024) + _INT4_ZERO
    else:
        values -= for_arithmetic((zero_points.to(tl.uint16) | POWER).to(HALF, bitcast=True))
    return values


@triton.jit
def _widen_fp4(codes: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Moves a code's bits to a float's sign, low exponent and high mantissa, and mends the bias."""
    pairs = _spread(codes)
    if HALF.is_bf16():
        values = _split((pairs << 12 | pairs << 6) & 0x81C081C0, HALF) * 2.0**126
    else:
        values = _split((pairs << 12 | pairs << 9) & 0x8E008E00, HALF) * 2.0**14
    return values


@triton.jit
def _spread(codes: tl.tensor) -> tl.tensor:
    """Returns each byte's two codes in the two halves of a uint32."""
    return codes.to(tl.uint32) * 0x1001 & 0x000F000F


@triton.jit
def _split(pairs: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Returns the two floats in each uint32, side by side along the last axis."""
    low = pairs.to(tl.uint16).to(HALF, bitcast=True)
    high = (pairs >> 16).to(tl.uint16).to(HALF, bitcast=True)
    return for_arithmetic(tl.interleave(low, high))
