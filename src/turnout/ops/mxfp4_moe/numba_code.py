"""CPU code for `mxfp4_moe`: how a block widens, and the activation.

A block's scale chooses one of 256 tables of the 16 values, and its codes index that table in a
register. So weights are exact at every scale, subnormal ones included, and cost no multiplication.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32
from numba.core import cgutils

from turnout.ops.cpu.language_code import (
    I8,
    I32,
    I64,
    floats,
    inlined,
    load,
    shuffle,
    splat,
)
from turnout.ops.cpu.nibbles_code import BY_NIBBLE, load_nibbles, look_up_bytes, look_up_floats
from turnout.ops.cpu.product import Job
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


@inlined
def _finish(job: Job, slot: int, first: int, rows: int, sums_address: int, step: int) -> None:
    """Writes a slot's sums, through SwiGLU if the job has it.

    With SwiGLU, two rows give one output. A task's rows are even in number, so it holds whole
    pairs.
    """
    sums = floats(sums_address)
    if not job.swiglu:
        for row in range(rows):
            floats(job.out)[slot * job.outputs + first + row] = sums[row]
        return
    limit = floats(job.swiglu)[0]
    alpha = floats(job.swiglu)[1]
    out = floats(job.out + 4 * ((slot * job.outputs + first) // 2))
    for pair in range(rows // 2):
        gate = sums[2 * pair]
        up = sums[2 * pair + 1]
        gate = limit if gate > limit else gate  # comparisons keep a NaN
        up = limit if up > limit else -limit if up < -limit else up
        out[pair] = gate / (float32(1) + math.exp(-alpha * gate)) * (up + float32(1))


def worker() -> Any:
    """Compiles the worker for this processor's vectors."""
    if LANES == 16:
        return make_worker(
            Format(GROUP // 2, _widen_by_floats, BY_NIBBLE.tolist()), "float32", _finish
        )
    order = np.concatenate([BY_NIBBLE[lanes[odd::2]] for lanes in _ZIPS for odd in (0, 1)])
    return make_worker(Format(GROUP // 2, _widen_by_bytes, order.tolist()), "float32", _finish)
