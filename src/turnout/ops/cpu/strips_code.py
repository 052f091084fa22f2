"""The product's inner loops for a batch too small for a panel, on processors with few registers.

A strip is some tokens' activations, transposed so that each lane has a token. Its sums need no
adding across lanes, and a weight is widened once for all its tokens, where a tile widens it again
for every three.
"""

from typing import Any

from numba.core import cgutils

from turnout.ops.cpu.language_code import F32, I64, inlined, load, shuffle, store
from turnout.ops.cpu.product import BLOCK, Job
from turnout.ops.cpu.program import LINE
from turnout.ops.cpu.tiles_code import Format, at, forget_memory, prefetch, procedure, widened_rows
from turnout.ops.cpu.vectors_code import LANES, VECTOR, broadcast, fma, transposed

# The sums of so many tokens and rows, the activations and one weight fit 16 registers.
STRIP = 2 * LANES
_ROWS = 6
_FIRSTS = range(0, STRIP, LANES)
_PARTS = BLOCK // LANES


@procedure(3)
def make_strip(builder: Any, x: Any, x_pitch: Any, blocks: Any) -> None:
    """Transposes each square of LANES tokens and LANES arranged activations where it lies."""
    with cgutils.for_range(builder, builder.mul(blocks, I64(_PARTS))) as loop:
        start = at(builder, x, loop.index, 4 * LANES)
        for first in _FIRSTS:
            addresses = [
                at(builder, start, token, x_pitch) for token in range(first, first + LANES)
            ]
            columns = transposed(builder, [load(builder, address, VECTOR) for address in addresses])
            for address, column in zip(addresses, columns, strict=True):
                store(builder, address, column)


def _widen_block(builder: Any, widened: Any, block: Any, wide: Any) -> None:
    """Widens a block of each row, two vectors at a time, since the sums leave no more room."""
    for row in range(_ROWS):
        for first in range(0, _PARTS, 2):
            for part, weights in enumerate(widened(row, block)[first : first + 2], first):
                store(builder, at(builder, wide, row, 4 * BLOCK), weights, 4 * LANES * part)
            forget_memory(builder)


def _outer_product(weight_format: Format) -> Any:
    """Returns a procedure that adds the products of a strip and _ROWS rows to `out`.

    `wide` has room for a block of each row.
    """

    def emit(builder: Any, *arguments: Any) -> None:
        weight, scales, stride, last, blocks, x, x_pitch, wide, out, out_pitch = arguments
        widened = widened_rows(builder, weight_format, weight, scales, stride, last, _ROWS)
        cells = [
            [cgutils.alloca_once_value(builder, VECTOR(None)) for _ in range(_ROWS)]
            for _ in _FIRSTS
        ]
        with cgutils.for_range(builder, blocks) as block:
            ahead = at(builder, weight, _ROWS, stride)
            pace = _ROWS * weight_format.block_bytes
            prefetch(builder, weight_format, ahead, pace, LINE, block.index, _ROWS)
            _widen_block(builder, widened, block.index, wide)
            with cgutils.for_range(builder, I64(_PARTS)) as part:
                square = at(builder, at(builder, x, block.index, 4 * BLOCK), part.index, 4 * LANES)
                columns = at(builder, wide, part.index, 4 * LANES)
                for lane in range(LANES):
                    values = [
                        load(builder, at(builder, square, first + lane, x_pitch), VECTOR)
                        for first in _FIRSTS
                    ]
                    for row in range(_ROWS):
                        weight_value = broadcast(
                            builder, load(builder, columns, F32, 4 * (BLOCK * row + lane))
                        )
                        for sums, vector in zip(cells, values, strict=True):
                            builder.store(
                                fma(builder, weight_value, vector, builder.load(sums[row])),
                                sums[row],
                            )
        for first, sums in zip(_FIRSTS, cells, strict=True):
            rows = [builder.load(cell) for cell in sums] + [VECTOR(None)] * (LANES - _ROWS)
            for token, vector in enumerate(transposed(builder, rows), first):
                address = at(builder, out, token, out_pitch)
                token_sums = shuffle(builder, vector, vector, range(_ROWS))
                store(
                    builder,
                    address,
                    builder.fadd(load(builder, address, token_sums.type), token_sums),
                )

    return procedure(10)(emit)


def strip_multiplier(weight_format: Format) -> Any:
    """Returns the product's inner loop for strips."""
    outer_product = _outer_product(weight_format)
    block_bytes = weight_format.block_bytes

    @inlined
    def multiply(
        job: Job,
        first: int,
        rows: int,
        tokens: int,
        x: int,
        x_pitch: int,
        wide: int,
        out: int,
        pitch: int,
    ) -> None:
        """Multiplies some rows by every strip, and prefetches the rows that follow."""
        blocks = job.inputs // BLOCK
        row_bytes = job.inputs * block_bytes // BLOCK
        for row in range(0, rows, _ROWS):
            weight = job.weight + (first + row) * row_bytes
            scales = job.scales + (first + row) * blocks
            for token in range(0, tokens, STRIP):
                values = x + token * x_pitch
                sums = out + token * pitch + 4 * row
                last = rows - 1 - row
                outer_product(
                    weight, scales, row_bytes, last, blocks, values, x_pitch, wide, sums, pitch
                )

    return multiply
