"""The product's inner loops for Intel's matrix unit, AMX, in bfloat16.

One instruction multiplies two squares, each of 16 lines. One is a block of 16 rows of the weight, read where it lies.
The other is a block of 16 tokens, transposed so that each token has a column of pairs.
"""

import struct
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from turnout.ops.cpu.language_code import I8, I64, call, inlined, load, pointer, store
from turnout.ops.cpu.product import BLOCK, Job
from turnout.ops.cpu.program import LINE
from turnout.ops.cpu.tiles_code import Format, at, prefetch, procedure, up_to
from turnout.ops.cpu.vectors_code import VECTOR, transposed

_SIDE = 16
_SQUARE = _SIDE * LINE  # bytes
_MOST = 4  # squares of tokens that share one of weights; the unit's first registers hold their sums
_WEIGHTS, _VALUES = _MOST, range(_MOST + 1, 8)  # its other registers


def _unit(builder: Any, instruction: str, *arguments: Any) -> None:
    """Python's integers name registers."""
    arguments = tuple(I8(each) if isinstance(each, int) else each for each in arguments)
    call(builder, f"llvm.x86.{instruction}", ir.VoidType(), *arguments)


@procedure(2)
def _configure(builder: Any, rows: Any, room: Any) -> None:
    """Sets the registers' shapes, so that no more than `rows` rows of the weight are read."""
    shapes = struct.pack("<B15x8H16x8B8x", 1, *[LINE] * 8, *[_SIDE] * 8)
    store(builder, pointer(builder, room), ir.VectorType(I8, LINE)(list(shapes)))
    for register in range(_WEIGHTS + 1):
        store(builder, pointer(builder, room), builder.trunc(rows, I8), 48 + register)
    _unit(builder, "ldtilecfg", pointer(builder, room))


@procedure(0)
def _release(builder: Any) -> None:
    _unit(builder, "tilerelease")


@procedure(5)
def _transpose(builder: Any, source: Any, stride: Any, last: Any, blocks: Any, target: Any) -> None:
    """Writes a square for each block of 16 tokens. Tokens past the `last` repeat it."""
    starts = [at(builder, source, token, stride) for token in up_to(builder, last, _SIDE)]
    with cgutils.for_range(builder, blocks) as loop:
        lines = [load(builder, at(builder, start, loop.index, LINE), VECTOR) for start in starts]
        for line, pairs in enumerate(transposed(builder, lines)):
            store(builder, at(builder, target, loop.index, _SQUARE), pairs, LINE * line)


@procedure(4)
def _write_sums(builder: Any, square: Any, last: Any, out: Any, pitch: Any) -> None:
    lines = [load(builder, pointer(builder, square), VECTOR, LINE * row) for row in range(_SIDE)]
    for token, sums in zip(up_to(builder, last, _SIDE), transposed(builder, lines), strict=True):
        store(builder, at(builder, out, token, pitch), sums)


def _product(form: Format, squares: int) -> Any:
    """Writes squares of sums to `room`, with a line for each row of the weight."""

    def emit(
        builder: Any,
        weight: Any,
        stride: Any,
        blocks: Any,
        x: Any,
        room: Any,
        ahead: Any,
        pace: Any,
    ) -> None:
        starts = [at(builder, x, blocks, each * _SQUARE) for each in range(squares)]
        for sums in range(squares):
            _unit(builder, "tilezero", sums)
        with cgutils.for_range(builder, blocks) as loop:
            prefetch(builder, form, ahead, pace, I64(LINE), loop.index, _SIDE)
            _unit(builder, "tileloadd64", _WEIGHTS, at(builder, weight, loop.index, LINE), stride)
            for sums, start in enumerate(starts):
                values = _VALUES[sums % len(_VALUES)]
                _unit(
                    builder,
                    "tileloadd64",
                    values,
                    at(builder, start, loop.index, _SQUARE),
                    I64(LINE),
                )
                _unit(builder, "tdpbf16ps", sums, _WEIGHTS, values)
        for sums in range(squares):
            _unit(builder, "tilestored64", sums, at(builder, room, sums, _SQUARE), I64(LINE))

    return procedure(7)(emit)


@inlined
def arrange_squares(job: Job, slot: int, tokens: int, x: int) -> None:
    blocks, stride = job.inputs // BLOCK, 2 * job.inputs
    for token in range(0, tokens, _SIDE):
        _transpose(
            job.x + (slot + token) * stride,
            stride,
            tokens - 1 - token,
            blocks,
            x + token * blocks * LINE,
        )


def square_multiplier(form: Format) -> Any:
    one, most = _product(form, 1), _product(form, _MOST)

    @inlined
    def multiply(
        job: Job, first: int, rows: int, tokens: int, x: int, room: int, out: int, pitch: int
    ) -> None:
        """Some rows times every token. Meanwhile the rows that follow are fetched, at an even pace."""
        blocks, stride, squares = job.inputs // BLOCK, 2 * job.inputs, (tokens + _SIDE - 1) // _SIDE
        pace = _SQUARE // (squares // _MOST + squares % _MOST)
        for row in range(0, rows, _SIDE):
            if row == 0 or rows - row < _SIDE:
                _configure(min(rows - row, _SIDE), room)
            weight, done = job.weight + (first + row) * stride, 0
            ahead = weight + _SIDE * stride
            while done < squares:
                count = _MOST if squares - done >= _MOST else 1
                if count == 1:
                    one(weight, stride, blocks, x + done * blocks * _SQUARE, room, ahead, pace)
                else:
                    most(weight, stride, blocks, x + done * blocks * _SQUARE, room, ahead, pace)
                for each in range(count):
                    token = (done + each) * _SIDE
                    _write_sums(
                        room + each * _SQUARE,
                        tokens - 1 - token,
                        out + token * pitch + 4 * row,
                        pitch,
                    )
                done, ahead = done + count, ahead + blocks * pace
        _release()

    return multiply
