"""Unpacks 4-bit codes, and looks them up in tables that are held in registers."""

from typing import Any

import numpy as np
from llvmlite import ir

from turnout.ops.cpu.language_code import ARM, I8, I32, call, has, load, shuffle, splat
from turnout.ops.cpu.product import BLOCK
from turnout.ops.cpu.vectors_code import VECTOR

BY_NIBBLE = np.r_[0:BLOCK:2, 1:BLOCK:2]  # the weights in the low nibbles, then those in the high


def load_nibbles(builder: Any, block: Any) -> Any:
    """Returns a block's codes as bytes, in the order BY_NIBBLE."""
    packed = load(builder, block, ir.VectorType(I32, 4))
    twice = shuffle(builder, packed, packed, [*range(4)] * 2)
    shifted = builder.lshr(twice, twice.type([0] * 4 + [4] * 4))
    codes = builder.bitcast(shifted, ir.VectorType(I8, BLOCK))
    return builder.and_(codes, splat(codes, 15))


def look_up_floats(builder: Any, table: Any, codes: Any) -> Any:
    """Returns the floats that the low four bits of `codes` choose from 16. It needs AVX-512."""
    return call(builder, "llvm.x86.avx512.permvar.sf.512", VECTOR, table, codes)


def look_up_bytes(builder: Any, table: Any, codes: Any) -> Any:
    """Returns the 32 bytes that `codes` choose from a table of 16.

    LLVM has no portable instruction for it.
    """
    if has("avx2"):
        twice = shuffle(builder, table, table, [*range(16)] * 2)
        return call(builder, "llvm.x86.avx2.pshuf.b", codes.type, twice, codes)
    if ARM:
        halves = (shuffle(builder, codes, codes, range(start, start + 16)) for start in (0, 16))
        first, second = (
            call(builder, "llvm.aarch64.neon.tbl1.v16i8", table.type, table, half)
            for half in halves
        )
        return shuffle(builder, first, second, range(BLOCK))
    result = codes.type(None)
    for lane in map(I32, range(BLOCK)):
        byte = builder.extract_element(table, builder.extract_element(codes, lane))
        result = builder.insert_element(result, byte, lane)
    return result
