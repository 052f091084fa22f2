"""CPU code for experts in MXFP4: how a block widens.

A block's scale chooses one of 256 tables of the 16 values, and its codes index that table in a
register. So weights are exact at every scale, subnormal ones included, and cost no multiplication.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from turnout.ops.cpu.fusions_code import result_writer
from turnout.ops.cpu.language_code import I8, I32, I64, load, shuffle, splat
from turnout.ops.cpu.nibbles_code import BY_NIBBLE, load_nibbles, look_up_bytes, look_up_floats
from turnout.ops.cpu.product_code import make_worker
from turnout.ops.cpu.tiles_code import PAIRS, Format
from turnout.ops.cpu.vectors_code import LANES, VECTOR
from turnout.ops.mxfp4_moe.format import GROUP, POWERS, VALUES

_BYTES = ir.VectorType(I8, GROUP // 2)
_TABLES = (POWERS[:, None] * POWERS.new_tensor(VALUES)).numpy()
# A float's two low bytes are zero for every value. These are the other two, each in a table of its
# own.
_BYTE_TABLES = _TABLES.view(np.uint8).reshape(256, 16, 4).transpose(0, 2, 1)[:, 2:]
# Interleaves two vectors of 32 bytes within their halves, which takes one instruction for each of
# the two results.
_ZIPS = [np.r_[start : start + 8, start + 16 : start + 24] for start in (0, 8)]


def _table(builder: Any, tables: Any, scale: Any) -> Any:
    """Returns a pointer to the table for the scale that `scale` points to."""
    constant = builder.module.globals.get("mxfp4_tables")
    if constant is None:
        constant = cgutils.global_constant(
            builder.module, "mxfp4_tables", cgutils.make_bytearray(tables.tobytes())
        )
        constant.align = 64
    return builder.gep(
        constant,
        [I64(0), builder.mul(builder.zext(builder.load(scale), I64), I64(tables[0].nbytes))],
    )


def _widen_by_floats(builder: Any, block: Any, scale: Any) -> list[Any]:
    """Widens a block by looking up floats, with AVX-512."""
    table = load(builder, _table(builder, _TABLES, scale), VECTOR)
    codes = builder.zext(load(builder, block, _BYTES), ir.VectorType(I32, LANES))
    nibbles = codes, builder.lshr(codes, splat(codes, 4))
    return [look_up_floats(builder, table, nibble) for nibble in nibbles]


def _widen_by_bytes(builder: Any, block: Any, scale: Any) -> list[Any]:
    """Looks up the two bytes of every weight, joins them into bfloat16, and widens that."""
    table = _table(builder, _BYTE_TABLES, scale)
    codes = load_nibbles(builder, block)
    low, high = (
        look_up_bytes(builder, load(builder, table, _BYTES, offset), codes) for offset in (0, 16)
    )
    parts = []
    for lanes in _ZIPS:
        pairs = builder.bitcast(
            shuffle(builder, low, high, np.c_[lanes, lanes + GROUP].ravel().tolist()), PAIRS
        )
        parts += [
            builder.shl(pairs, splat(pairs, 16)),
            builder.and_(pairs, splat(pairs, 0xFFFF0000)),
        ]
    return [builder.bitcast(part, VECTOR) for part in parts]


def _format() -> Format:
    """Returns how the product reads the weights on this processor."""
    if LANES == 16:
        return Format(GROUP // 2, _widen_by_floats, BY_NIBBLE.tolist())
    order = np.concatenate([BY_NIBBLE[lanes[odd::2]] for lanes in _ZIPS for odd in (0, 1)])
    return Format(GROUP // 2, _widen_by_bytes, order.tolist())


def mxfp4_product(bias_dtype: str, dtype: str) -> Any:
    """Compiles the product, whose activations and results have `dtype`."""
    return make_worker(_format(), dtype, result_writer(dtype), bias_dtype)
