"""The product's inner loops for Intel's matrix unit, AMX, in bfloat16.

One instruction multiplies two squares, each of 16 lines. One is a block of 16 rows of the weight,
read where it lies, or from a copy in bfloat16 if the weight is quantized. The other is a block of
16 tokens, transposed so that each token has a column of pairs.
"""

import struct
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from turnout.ops.cpu.language_code import I8, I16, I64, call, inlined, load, pointer, shuffle, store
from turnout.ops.cpu.product import BLOCK, SQUARE_ROWS, Job
from turnout.ops.cpu.program import LINE
from turnout.ops.cpu.tiles_code import (
    Format,
    at,
    for_shared_blocks,
    prefetch,
    procedure,
    up_to,
    widened_rows,
)
from turnout.ops.cpu.vectors_code import VECTOR, transposed

_SIDE = SQUARE_ROWS
_SQUARE = _SIDE * LINE  # bytes
# So many squares of tokens go with one of weights. The unit's first registers hold their sums.
_MAX_SQUARES = 4
# These are the unit's other registers.
_WEIGHTS = _MAX_SQUARES
_VALUES = range(_MAX_SQUARES + 1, 8)
_BLOCK_OF_HALVES = ir.VectorType(I16, BLOCK)
_LEAD = 4096  # the bytes by which quantized weights are fetched ahead


def _unit(builder: Any, instruction: str, *arguments: Any) -> None:
    """Emits an instruction of the matrix unit. Python's integers name its registers."""
    arguments = tuple(I8(value) if isinstance(value, int) else value for value in arguments)
    call(builder, f"llvm.x86.{instruction}", ir.VoidType(), *arguments)


@procedure(2)
def _configure(builder: Any, rows: Any, buffer: Any) -> None:
    """Sets the registers' shapes, so that no more than `rows` rows of the weight are read."""
    shapes = struct.pack("<B15x8H16x8B8x", 1, *[LINE] * 8, *[_SIDE] * 8)
    store(builder, pointer(builder, buffer), ir.VectorType(I8, LINE)(list(shapes)))
    for register in range(_WEIGHTS + 1):
        store(builder, pointer(builder, buffer), builder.trunc(rows, I8), 48 + register)
    _unit(builder, "ldtilecfg", pointer(builder, buffer))


@procedure(0)
def _release(builder: Any) -> None:
    _unit(builder, "tilerelease")


def _transposer(order: Sequence[int]) -> Any:
    """Returns a procedure that writes a square for each block of 16 tokens.

    A block's inputs are put in `order`. Tokens past the `last` repeat it.
    """

    def emit(builder: Any, source: Any, stride: Any, last: Any, blocks: Any, target: Any) -> None:
        starts = [at(builder, source, token, stride) for token in up_to(builder, last, _SIDE)]
        with cgutils.for_range(builder, blocks) as loop:
            lines = []
            for start in starts:
                block = load(builder, at(builder, start, loop.index, LINE), _BLOCK_OF_HALVES)
                lines.append(builder.bitcast(shuffle(builder, block, block, order), VECTOR))
            for line, pairs in enumerate(transposed(builder, lines)):
                store(builder, at(builder, target, loop.index, _SQUARE), pairs, LINE * line)

    return procedure(5)(emit)


def _row_widener(weight_format: Format) -> Any:
    """Returns a procedure that writes a row to `target` as bfloat16, and prefetches a later one."""

    def emit(builder: Any, weight: Any, scales: Any, blocks: Any, target: Any) -> None:
        widened = widened_rows(builder, weight_format, weight, scales, I64(0), I64(0), 1)
        with for_shared_blocks(builder, weight_format, blocks) as shared:
            # All are read before any is written, so that LLVM knows that the scale is the same.
            lines = [widened(0, block, _LEAD if block is shared[0] else 0) for block in shared]
            for block, (pairs,) in zip(shared, lines, strict=True):
                store(builder, at(builder, target, block, LINE), pairs)

    return procedure(4)(emit)


@procedure(4)
def _write_sums(builder: Any, square: Any, last: Any, out: Any, pitch: Any) -> None:
    """Writes a square of sums to `out`, transposed so that each token has a row."""
    lines = [load(builder, pointer(builder, square), VECTOR, LINE * row) for row in range(_SIDE)]
    for token, sums in zip(up_to(builder, last, _SIDE), transposed(builder, lines), strict=True):
        store(builder, at(builder, out, token, pitch), sums)


def _product(weight_format: Format, squares: int) -> Any:
    """Returns a procedure that writes squares of sums to `buffer`, with a line for each row."""

    def emit(
        builder: Any,
        weight: Any,
        stride: Any,
        blocks: Any,
        x: Any,
        buffer: Any,
        ahead: Any,
        pace: Any,
    ) -> None:
        starts = [at(builder, x, blocks, square * _SQUARE) for square in range(squares)]
        for sums in range(squares):
            _unit(builder, "tilezero", sums)
        with cgutils.for_range(builder, blocks) as loop:
            if not weight_format.for_amx:
                prefetch(builder, weight_format, ahead, pace, I64(LINE), loop.index, _SIDE)
            _unit(builder, "tileloadd64", _WEIGHTS, at(builder, weight, loop.index, LINE), stride)
            for sums, start in enumerate(starts):
                values = _VALUES[sums % len(_VALUES)]
                source = at(builder, start, loop.index, _SQUARE)
                _unit(builder, "tileloadd64", values, source, I64(LINE))
                _unit(builder, "tdpbf16ps", sums, _WEIGHTS, values)
        for sums in range(squares):
            _unit(builder, "tilestored64", sums, at(builder, buffer, sums, _SQUARE), I64(LINE))

    return procedure(7)(emit)


def square_arranger(weight_format: Format) -> Any:
    """Returns a function that copies a group's activations to `x`, as squares."""
    transpose = _transposer((weight_format.for_amx or weight_format).order)

    @inlined
    def arrange(job: Job, slot: int, tokens: int, x: int) -> None:
        blocks = job.inputs // BLOCK
        stride = 2 * job.inputs
        for token in range(0, tokens, _SIDE):
            source = job.x + (slot + token) * stride
            transpose(source, stride, tokens - 1 - token, blocks, x + token * blocks * LINE)

    return arrange


def square_multiplier(weight_format: Format) -> Any:
    """Returns the product's inner loop for AMX."""
    multiply_one = _product(weight_format, 1)
    multiply_many = _product(weight_format, _MAX_SQUARES)
    widen_row = _row_widener(weight_format.for_amx or weight_format)
    quantized = weight_format.for_amx is not None
    block_bytes = weight_format.block_bytes

    @inlined
    def multiply(
        job: Job,
        first: int,
        scales: int,
        rows: int,
        tokens: int,
        x: int,
        buffer: int,
        copy: int,
        out: int,
        pitch: int,
    ) -> None:
        """Multiplies some rows by every token, and prefetches the next rows at an even pace.

        `copy` has room for a square's rows in bfloat16, if the weight is quantized.
        """
        blocks = job.inputs // BLOCK
        row_bytes = job.inputs * block_bytes // BLOCK
        # An odd number of lines puts the copy's rows in different cache sets.
        stride = (blocks | 1) * LINE if quantized else row_bytes
        squares = (tokens + _SIDE - 1) // _SIDE
        pace = _SQUARE // (squares // _MAX_SQUARES + squares % _MAX_SQUARES)
        for row in range(0, rows, _SIDE):
            if row == 0 or rows - row < _SIDE:
                _configure(min(rows - row, _SIDE), buffer)
            weight = job.weight + (first + row) * row_bytes
            if quantized:
                for index in range(min(rows - row, _SIDE)):
                    scale = scales + 4 * (row + index)
                    widen_row(weight + index * row_bytes, scale, blocks, copy + index * stride)
                weight = copy
            done = 0
            ahead = weight + _SIDE * stride
            while done < squares:
                count = _MAX_SQUARES if squares - done >= _MAX_SQUARES else 1
                if count == 1:
                    multiply_one(
                        weight, stride, blocks, x + done * blocks * _SQUARE, buffer, ahead, pace
                    )
                else:
                    multiply_many(
                        weight, stride, blocks, x + done * blocks * _SQUARE, buffer, ahead, pace
                    )
                for square in range(count):
                    token = (done + square) * _SIDE
                    _write_sums(
                        buffer + square * _SQUARE,
                        tokens - 1 - token,
                        out + token * pitch + 4 * row,
                        pitch,
                    )
                done = done + count
                ahead = ahead + blocks * pace
        _release()

    return multiply
