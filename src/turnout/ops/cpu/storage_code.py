"""Reads and writes tensors of each float dtype as vectors of float32."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from turnout.ops.cpu.language_code import (
    ARM,
    F32,
    I8,
    I16,
    I32,
    I64,
    INTEGER,
    has,
    load,
    pointer,
    primitive,
    splat,
)
from turnout.ops.cpu.language_code import store as store_at
from turnout.ops.cpu.vectors_code import LANES, vector

_HAS_FLOAT16 = has("f16c") or ARM  # elsewhere LLVM would call a library that may be absent
FLOAT8_FACTOR = 2.0**8


class Storage(NamedTuple):
    """How compiled code reads and writes one dtype."""

    size: int  # bytes
    element: Any
    widen: Callable[[Any, Any], Any]  # from the builder and a vector of elements
    # These take a row's address, a column and the row's length. Lanes past its end are read as 0,
    # and not written.
    read: Any
    write: Any  # and the vector


def _of(element: Any, like: Any) -> Any:
    """Returns the type of a vector of `element` that is as long as `like`."""
    return ir.VectorType(element, like.type.count)


def _from_bfloat16(builder: Any, bits: Any) -> Any:
    wide = builder.zext(bits, _of(I32, bits))
    return builder.bitcast(builder.shl(wide, splat(wide, 16)), _of(F32, bits))


def _rounded(builder: Any, bits: Any, dropped: int) -> Any:
    """Returns `bits` without the `dropped` low ones, rounded to the nearest and ties to even."""
    odd = builder.and_(builder.lshr(bits, splat(bits, dropped)), splat(bits, 1))
    biased = builder.add(builder.add(bits, odd), splat(bits, (1 << dropped - 1) - 1))
    return builder.lshr(biased, splat(bits, dropped))


def _to_bfloat16(builder: Any, values: Any) -> Any:
    bits = _rounded(builder, builder.bitcast(values, _of(I32, values)), 16)
    bits = builder.select(builder.fcmp_unordered("uno", values, values), splat(bits, 0x7FC0), bits)
    return builder.trunc(bits, _of(I16, bits))


def _from_float16(builder: Any, bits: Any) -> Any:
    if _HAS_FLOAT16:
        return builder.fpext(builder.bitcast(bits, _of(ir.HalfType(), bits)), _of(F32, bits))
    # Move the fields into place, and mend the exponent's bias.
    wide = builder.sext(bits, _of(I32, bits))
    moved = builder.and_(builder.shl(wide, splat(wide, 13)), splat(wide, 0x8FFFE000))
    finite = builder.icmp_unsigned(
        "!=", builder.and_(wide, splat(wide, 0x7C00)), splat(wide, 0x7C00)
    )
    values = builder.bitcast(
        builder.select(finite, moved, builder.or_(moved, splat(wide, 0x7F800000))), _of(F32, bits)
    )
    return builder.fmul(values, splat(values, 2.0**112))


def _to_float16(builder: Any, values: Any) -> Any:
    if _HAS_FLOAT16:
        return builder.bitcast(
            builder.fptrunc(values, _of(ir.HalfType(), values)), _of(I16, values)
        )
    bits = builder.bitcast(values, _of(I32, values))
    size = builder.and_(bits, splat(bits, 0x7FFFFFFF))
    # The last bit of this sum is 2 ** -24.
    beside_half = builder.fadd(builder.bitcast(size, values.type), splat(values, 0.5))
    result = builder.sub(builder.bitcast(beside_half, bits.type), splat(bits, 0x3F000000))
    normal = _rounded(builder, builder.sub(size, splat(bits, 112 << 23)), 13)
    for threshold, value in (
        (113 << 23, normal),
        (143 << 23, splat(bits, 0x7C00)),
        (0x7F800001, splat(bits, 0x7E00)),
    ):
        result = builder.select(
            builder.icmp_unsigned(">=", size, splat(bits, threshold)), value, result
        )
    sign = builder.and_(builder.lshr(bits, splat(bits, 16)), splat(bits, 0x8000))
    return builder.trunc(builder.or_(result, sign), _of(I16, bits))


def _from_float8(builder: Any, bits: Any) -> Any:
    values = reduced_float8(builder, bits)
    return builder.fmul(values, splat(values, FLOAT8_FACTOR))


def reduced_float8(builder: Any, bits: Any) -> Any:
    """Returns E4M3 numbers, of which none is NaN, as float32 and divided by FLOAT8_FACTOR.

    They pass through float16, because subnormal float32 numbers are slow to multiply.
    """
    wide = builder.sext(bits, _of(I16, bits))
    moved = builder.and_(builder.shl(wide, splat(wide, 7)), splat(wide, 0xBF80))
    return _from_float16(builder, moved)


def _to_float8(builder: Any, values: Any) -> Any:
    """Returns the nearest E4M3 codes, with ties to even. Beyond 448, values saturate."""
    bits = builder.bitcast(values, _of(I32, values))
    size = builder.and_(bits, splat(bits, 0x7FFFFFFF))
    # The last bit of this sum is 2 ** -9.
    beside_large = builder.fadd(builder.bitcast(size, values.type), splat(values, 2.0**14))
    result = builder.sub(builder.bitcast(beside_large, bits.type), splat(bits, 141 << 23))
    normal = _rounded(builder, builder.sub(size, splat(bits, 120 << 23)), 20)
    for threshold, value in (
        (121 << 23, normal),
        (0x43E00000, splat(bits, 0x7E)),
        (0x7F800001, splat(bits, 0x7F)),
    ):
        is_reached = builder.icmp_unsigned(">=", size, splat(bits, threshold))
        result = builder.select(is_reached, value, result)
    sign = builder.and_(builder.lshr(bits, splat(bits, 24)), splat(bits, 0x80))
    return builder.trunc(builder.or_(result, sign), _of(I8, bits))


# The bytes and type of an element, and the functions that widen and narrow a vector of them.
_DTYPES: dict[str, tuple[int, Any, Any, Any]] = {
    "bfloat16": (2, I16, _from_bfloat16, _to_bfloat16),
    "float16": (2, I16, _from_float16, _to_float16),
    "float32": (4, F32, lambda builder, values: values, lambda builder, values: values),
    "float8_e4m3fn": (1, I8, _from_float8, _to_float8),
    # This is only read.
    "uint8": (1, I8, lambda builder, bits: builder.uitofp(bits, _of(F32, bits)), None),
}


@functools.cache
def storage(dtype: str, lanes: int = LANES) -> Storage:
    """Returns the primitives for the dtype of this name.

    With another number of `lanes` than a vector's, only other primitives can call them.
    """
    size, element, widen, narrow = _DTYPES[dtype]
    stored = ir.VectorType(element, lanes)

    def locate(builder: Any, row: Any, column: Any, length: Any) -> tuple[Any, ...]:
        """Returns the address, whether the row ends in this vector, its rest, and a buffer."""
        address = pointer(builder, builder.add(row, builder.mul(column, I64(size))))
        left = builder.sub(length, column)
        buffer = builder.bitcast(cgutils.alloca_once(builder, stored), I8.as_pointer())
        return address, builder.icmp_signed("<", left, I64(lanes)), left, buffer

    @primitive(vector(INTEGER, INTEGER, INTEGER))
    def read(builder: Any, *where: Any) -> Any:
        address, short, left, buffer = locate(builder, *where)
        with builder.if_then(short, likely=False):
            store_at(builder, buffer, stored(None))
            cgutils.raw_memcpy(builder, buffer, address, left, size)
        return widen(builder, load(builder, builder.select(short, buffer, address), stored))

    @primitive(types.void(INTEGER, INTEGER, INTEGER, vector))
    def write(builder: Any, row: Any, column: Any, length: Any, values: Any) -> None:
        address, short, left, buffer = locate(builder, row, column, length)
        store_at(builder, builder.select(short, buffer, address), narrow(builder, values))
        with builder.if_then(short, likely=False):
            cgutils.raw_memcpy(builder, address, buffer, left, size)

    return Storage(size, element, widen, read, write)
