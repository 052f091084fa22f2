"""A Numba type for as many float32 values as a register holds, in LLVM's portable vector code."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from turnout.ops.cpu.language_code import (
    F32,
    I32,
    INTEGER,
    call,
    has,
    load,
    pointer,
    primitive,
    shuffle,
    splat,
    store,
)

LANES = 16 if has("avx512f") else 8  # NEON holds 8 in a pair of registers
VECTOR = ir.VectorType(F32, LANES)
_WORDS = ir.VectorType(I32, LANES)
_DOUBLES = ir.VectorType(ir.DoubleType(), LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    """The Numba type of a vector."""


vector = _VectorType("vector")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, VECTOR))
for _name, _emit in dict(add="fadd", sub="fsub", mul="fmul", truediv="fdiv").items():
    for _operator in (_name, f"i{_name}"):
        primitive(vector(vector, vector), getattr(operator, _operator))(
            getattr(ir.IRBuilder, _emit)
        )


@primitive(vector(types.float32))
def broadcast(builder: Any, value: Any) -> Any:
    """Returns a vector with `value` in every lane."""
    one = builder.insert_element(VECTOR(None), value, I32(0))
    return shuffle(builder, one, one, [0] * LANES)


@primitive(vector())
def lanes(builder: Any) -> Any:
    """Returns the vector 0, 1, 2 and so on."""
    return VECTOR([float(lane) for lane in range(LANES)])


@primitive(vector(INTEGER))
def get(builder: Any, address: Any) -> Any:
    """Loads a vector."""
    return load(builder, pointer(builder, address), VECTOR)


@primitive(types.void(INTEGER, vector))
def put(builder: Any, address: Any, values: Any) -> None:
    """Stores a vector."""
    store(builder, pointer(builder, address), values)


@primitive(vector(vector, vector, vector))
def fma(builder: Any, first: Any, second: Any, addend: Any) -> Any:
    """Returns first * second + addend."""
    name = f"llvm.fmuladd.v{LANES}f{32 if addend.type == VECTOR else 64}"
    return call(builder, name, addend.type, first, second, addend)


@primitive(vector(vector, vector))
def maximum(builder: Any, first: Any, second: Any) -> Any:
    """Returns the larger of each pair of lanes, and the second where either is NaN."""
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


@primitive(vector(vector, vector))
def minimum(builder: Any, first: Any, second: Any) -> Any:
    """Returns the smaller of each pair of lanes, and the second where either is NaN."""
    return builder.select(builder.fcmp_ordered("<", first, second), first, second)


@primitive(vector(vector, vector, vector, vector))
def select_ge(builder: Any, values: Any, threshold: Any, then: Any, otherwise: Any) -> Any:
    """Returns `then` in the lanes where values >= threshold, and `otherwise` in the rest."""
    return builder.select(builder.fcmp_ordered(">=", values, threshold), then, otherwise)


@primitive(vector(vector))
def rsqrt(builder: Any, x: Any) -> Any:
    return builder.fdiv(splat(x, 1.0), call(builder, f"llvm.sqrt.v{LANES}f32", VECTOR, x))


def _across(builder: Any, values: Any, combine: Any) -> Any:
    """Reduces a vector to one value, by combining its halves again and again."""
    while values.type.count > 1:
        half = values.type.count // 2
        low = shuffle(builder, values, values, range(half))
        high = shuffle(builder, values, values, range(half, 2 * half))
        values = combine(builder, low, high)
    return builder.extract_element(values, I32(0))


reduce_sum = primitive(types.float32(vector))(
    lambda builder, values: _across(builder, values, ir.IRBuilder.fadd)
)
reduce_max = primitive(types.float32(vector))(
    lambda builder, values: _across(builder, values, maximum)
)


def reduce_sums(builder: Any, vectors: Sequence[Any]) -> list[Any]:
    """Returns vectors whose lanes are the sums of the given vectors.

    Each round folds two vectors into one, so that they share their shuffles.
    """
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        halves = [
            [shuffle(builder, *pair, range(odd, 2 * LANES, 2)) for odd in (0, 1)] for pair in pairs
        ]
        vectors = [builder.fadd(*even_and_odd) for even_and_odd in halves]
    return list(vectors)


def transposed(builder: Any, vectors: list[Any]) -> list[Any]:
    """Returns the transpose of a square of vectors.

    Each round exchanges one bit of the lane's number with that bit of the vector's.
    """
    for bit in (1 << power for power in range(LANES.bit_length() - 1)):
        picks = [lane & ~bit | LANES * bool(lane & bit) for lane in range(LANES)]
        exchanged = []
        for row in range(LANES):
            row_picks = [pick | row & bit for pick in picks]
            exchanged.append(shuffle(builder, vectors[row & ~bit], vectors[row | bit], row_picks))
        vectors = exchanged
    return vectors


def _series(builder: Any, x: Any, coefficients: Sequence[float]) -> Any:
    """Evaluates a polynomial by Horner's rule. Its constant term comes first."""
    result = splat(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(builder, result, x, splat(x, coefficient))
    return result


def _split(builder: Any, x: Any, bits: int) -> tuple[Any, Any]:
    """Returns a sum whose low bits are the integer nearest to x, and that integer as a float.

    `bits` is the width of x's fraction.
    """
    shifted = builder.fadd(x, splat(x, 1.5 * 2**bits))
    return shifted, builder.fsub(shifted, splat(x, 1.5 * 2**bits))


@primitive(vector(vector))
def exp(builder: Any, x: Any) -> Any:
    """Returns e ** x, to within two roundings.

    It is 0 below -87.7, where results are subnormal, and infinite above 88.4.
    """
    x = maximum(builder, splat(x, -88.0), x)
    x = minimum(builder, splat(x, 89.0), x)
    shifted, whole = _split(builder, builder.fmul(x, splat(x, math.log2(math.e))), 23)
    for part in (355 / 512, math.log(2) - 355 / 512):  # the first product is exact
        x = fma(builder, whole, splat(x, -part), x)
    exponent = builder.bitcast(shifted, _WORDS)
    power = builder.shl(builder.add(exponent, splat(exponent, 127)), splat(exponent, 23))
    return builder.fmul(
        _series(builder, x, [1 / math.factorial(n) for n in range(8)]),
        builder.bitcast(power, VECTOR),
    )


@primitive(vector(vector))
def sigmoid(builder: Any, x: Any) -> Any:
    one = splat(x, 1.0)
    return builder.fdiv(one, builder.fadd(one, exp(builder, builder.fneg(x))))


@primitive(vector(vector))
def silu(builder: Any, x: Any) -> Any:
    return builder.fdiv(x, builder.fadd(splat(x, 1.0), exp(builder, builder.fneg(x))))


def _shifted_cos(builder: Any, angles: Any, lead: float) -> Any:
    """Returns the cosine of the angles plus `lead` turns.

    Whole turns are taken off in float64, so large angles lose nothing.
    """
    wide = builder.fpext(angles, _DOUBLES)
    turns = fma(builder, wide, splat(wide, 1 / math.tau), splat(wide, lead))
    rest = builder.fsub(turns, _split(builder, turns, 52)[1])
    terms = [(-(math.tau**2)) ** n / math.factorial(2 * n) for n in range(12)]
    return builder.fptrunc(_series(builder, builder.fmul(rest, rest), terms), VECTOR)


cos = primitive(vector(vector))(lambda builder, angles: _shifted_cos(builder, angles, 0.0))
sin = primitive(vector(vector))(lambda builder, angles: _shifted_cos(builder, angles, -0.25))
