"""Converts a block's codes to their values as float32, before any scale is applied.

The values are divided by the code type's entry in VALUE_FACTORS, if it has one.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from turnout.ops.cpu.language_code import F32, I8, I16, I32, load, shuffle, splat
from turnout.ops.cpu.nibbles_code import BY_NIBBLE, load_nibbles, look_up_bytes
from turnout.ops.cpu.product import BLOCK
from turnout.ops.cpu.storage_code import FLOAT8_FACTOR, reduced_float8
from turnout.ops.cpu.vectors_code import LANES, VECTOR
from turnout.ops.quantized_linear.format import INT4_ZERO
from turnout.ops.quantized_linear.numba import CodeType

_TOP_BYTE = 1 << 24  # the unit of a 32-bit integer's highest byte
_FP4_MAGNITUDES = [0, 1, 2, 3, 4, 6, 8, 12]  # doubled, so that they are integers
_FP4_BYTES = _FP4_MAGNITUDES + [-magnitude for magnitude in _FP4_MAGNITUDES]
VALUE_FACTORS = {"fp8": FLOAT8_FACTOR, "fp4": 0.5 / _TOP_BYTE}
NIBBLE_VALUES = {
    "int4": [code - INT4_ZERO for code in range(16)],
    "uint4": list(range(16)),
    "fp4": [byte * _TOP_BYTE for byte in _FP4_BYTES],
}

_WORDS = ir.VectorType(I32, LANES)
_PARTS = BLOCK // LANES  # the vectors in a block
# Each lane has adjacent columns, one in each vector.
_BY_LANE = [_PARTS * lane + part for part in range(_PARTS) for lane in range(LANES)]


class Conversion(NamedTuple):
    """How a block of one code type becomes vectors of float32."""

    # Takes the builder and a pointer to the block. Yields the vectors of values.
    values: Callable[[Any, Any], Iterator[Any]]
    order: Sequence[int]  # the column that each lane of those vectors holds


def decode(builder: Any, code_type: CodeType, codes: Any) -> Any:
    """Returns the values of a block's codes, each given in a byte, as one vector."""
    if code_type == "fp8":
        return reduced_float8(builder, codes)
    if code_type == "int4":
        codes = builder.sub(codes, splat(codes, INT4_ZERO))
    if code_type != "fp4":
        return builder.sitofp(codes, ir.VectorType(F32, BLOCK))
    values = builder.sitofp(_look_up_fp4(builder, codes), ir.VectorType(F32, BLOCK))
    return builder.fmul(values, splat(values, float(_TOP_BYTE)))


def _look_up_fp4(builder: Any, codes: Any) -> Any:
    return look_up_bytes(builder, ir.VectorType(I8, 16)(_FP4_BYTES), codes)


def _fp8_values(builder: Any, block: Any) -> Iterator[Any]:
    for first in range(0, BLOCK, 16):  # so many float16 numbers fill a register of AVX2
        values = reduced_float8(builder, load(builder, block, ir.VectorType(I8, 16), first))
        for start in range(0, 16, LANES):
            yield shuffle(builder, values, values, range(start, start + LANES))


def _int8_values(builder: Any, block: Any) -> Iterator[Any]:
    for start in range(0, BLOCK, LANES):
        yield builder.sitofp(load(builder, block, ir.VectorType(I8, LANES), start), VECTOR)


def _fp4_values(builder: Any, block: Any) -> Iterator[Any]:
    """Moves each value to the top of a lane, where it keeps its sign, with one instruction."""
    numbers = _look_up_fp4(builder, load_nibbles(builder, block))
    zero = BLOCK  # the first lane of the shuffle's second vector
    for start in range(0, BLOCK, LANES):
        tops = _BY_LANE[start : start + LANES]
        picks = [pick for top in tops for pick in (zero, zero, zero, top)]
        words = builder.bitcast(shuffle(builder, numbers, numbers.type(None), picks), _WORDS)
        yield builder.sitofp(words, VECTOR)


def _nibble_lanes(builder: Any, block: Any) -> Any:
    """Returns a vector in which each lane has the codes of _PARTS adjacent columns."""
    fields = load(builder, block, ir.VectorType(ir.IntType(4 * _PARTS), LANES))
    return builder.zext(fields, _WORDS)


def _int4_values(builder: Any, block: Any) -> Iterator[Any]:
    """Flips each code's top bit, which makes it its value in two's complement, and extends that."""
    lanes = _nibble_lanes(builder, block)
    signed = builder.xor(lanes, splat(lanes, 0x8888))
    for part in range(_PARTS):
        at_top = builder.shl(signed, splat(lanes, 28 - 4 * part))
        yield builder.sitofp(builder.ashr(at_top, splat(lanes, 28)), VECTOR)


def _uint4_values(builder: Any, block: Any) -> Iterator[Any]:
    lanes = _nibble_lanes(builder, block)
    for part in range(_PARTS):
        shifted = builder.lshr(lanes, splat(lanes, 4 * part))
        yield builder.sitofp(builder.and_(shifted, splat(lanes, 15)), VECTOR)


def uint4_terms(builder: Any, block: Any) -> Iterator[Any]:
    """Yields vectors that are cheaper to make than uint4's values. It needs vectors of 8 lanes.

    For a lane's codes a, b, c and d, they hold 4096 a, 16 b, 256 c and a + 16 b + 256 c + 4096 d.
    The first comes from a shift, because a third mask would not fit the registers.
    """
    lanes = _nibble_lanes(builder, block)
    halves = builder.bitcast(lanes, ir.VectorType(I16, 2 * LANES))
    yield builder.sitofp(builder.bitcast(builder.shl(halves, splat(halves, 12)), _WORDS), VECTOR)
    for mask in (0xF0, 0xF00):
        yield builder.sitofp(builder.and_(lanes, splat(lanes, mask)), VECTOR)
    yield builder.sitofp(lanes, VECTOR)


def uint4_multipliers(builder: Any, x: list[Any]) -> list[Any]:
    """Returns the vectors whose products with `uint4_terms` sum to those of x with the values.

    The last term has every code in it, so the other multipliers take back its share of theirs.
    """

    def divided(vector: Any, divisor: int) -> Any:
        return builder.fmul(vector, splat(vector, 1 / divisor))

    last = divided(x[3], 4096)
    return [
        divided(builder.fsub(x[0], last), 4096),
        builder.fsub(divided(x[1], 16), last),
        builder.fsub(divided(x[2], 256), last),
        last,
    ]


CONVERSIONS = {
    "fp8": Conversion(_fp8_values, range(BLOCK)),
    "int8": Conversion(_int8_values, range(BLOCK)),
    "int4": Conversion(_int4_values, _BY_LANE),
    "uint4": Conversion(_uint4_values, _BY_LANE),
    "fp4": Conversion(_fp4_values, BY_NIBBLE[_BY_LANE].tolist()),
}
