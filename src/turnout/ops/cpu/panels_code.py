"""The product's inner loops for many tokens.

A panel is some rows of the weight, widened and transposed so that each lane has a row. Its sums
need no adding across lanes, as a tile's do, and it reads far fewer activations. With enough tokens
that repays the transposing.
"""

from typing import Any

from numba.core import cgutils

from turnout.ops.cpu.language_code import F32, I64, inlined, load, store
from turnout.ops.cpu.product import BLOCK, Job
from turnout.ops.cpu.program import LINE
from turnout.ops.cpu.tiles_code import (
    Format,
    at,
    chunk_bounds,
    prefetch,
    procedure,
    up_to,
    widened_rows,
)
from turnout.ops.cpu.vectors_code import LANES, VECTOR, broadcast, fma, transposed

# The sums of so many vectors and tokens, the weights and one activation fit the registers.
_VECTORS = 3
_TOKENS = LANES // 2
PANEL = _VECTORS * LANES  # rows
# These were measured on Zen 3 and Skylake.
MIN_TOKENS = 48
_MAX_BLOCKS = 6  # which are about the size of L1


def _transposer(weight_format: Format) -> Any:
    """Returns a procedure that writes LANES rows of a panel."""

    def emit(
        builder: Any, weight: Any, scales: Any, stride: Any, last: Any, blocks: Any, panel: Any
    ) -> None:
        widened = widened_rows(builder, weight_format, weight, scales, stride, last, LANES, 1)
        with cgutils.for_range(builder, blocks) as loop:
            target = at(builder, panel, loop.index, 4 * BLOCK * PANEL)
            widened_block = [widened(row, loop.index) for row in range(LANES)]
            for part, rows in enumerate(zip(*widened_block, strict=True)):
                for column, weights in enumerate(transposed(builder, list(rows)), part * LANES):
                    store(builder, target, weights, 4 * PANEL * column)

    return procedure(6)(emit)


def _outer_product(weight_format: Format) -> Any:
    """Returns a procedure that adds the products of a panel and _TOKENS tokens to `out`.

    Tokens past the `last` repeat it.
    """

    def emit(builder: Any, *arguments: Any) -> None:
        panel, blocks, last, x, x_pitch, out, out_pitch, ahead, pace = arguments
        tokens = up_to(builder, last, _TOKENS)
        offsets = range(0, 4 * PANEL, 4 * LANES)
        cells = [
            [cgutils.alloca_once_value(builder, VECTOR(None)) for _ in offsets] for _ in tokens
        ]
        with cgutils.for_range(builder, blocks) as loop:
            prefetch(builder, weight_format, ahead, pace, I64(LINE), loop.index)
            with cgutils.for_range(builder, I64(BLOCK)) as inner:
                column = builder.add(builder.mul(loop.index, I64(BLOCK)), inner.index)
                weights = [
                    load(builder, at(builder, panel, column, 4 * PANEL), VECTOR, offset)
                    for offset in offsets
                ]
                for token, sums in zip(tokens, cells, strict=True):
                    source = at(builder, at(builder, x, token, x_pitch), column, 4)
                    value = broadcast(builder, load(builder, source, F32))
                    for cell, vector in zip(sums, weights, strict=True):
                        builder.store(fma(builder, value, vector, builder.load(cell)), cell)
        targets = [
            at(builder, at(builder, out, token, out_pitch), offset, 1)
            for token in tokens
            for offset in offsets
        ]
        sums = [builder.load(cell) for row in cells for cell in row]
        # All are read before any is written, so that a repeated token is added once.
        totals = [
            builder.fadd(load(builder, target, VECTOR), vector)
            for target, vector in zip(targets, sums, strict=True)
        ]
        for target, vector in zip(targets, totals, strict=True):
            store(builder, target, vector)

    return procedure(9)(emit)


def panel_multiplier(weight_format: Format) -> Any:
    """Returns the product's inner loop for many tokens."""
    transpose = _transposer(weight_format)
    outer_product = _outer_product(weight_format)
    block_bytes = weight_format.block_bytes
    scale_bytes = weight_format.scale_bytes
    shared = weight_format.shared_blocks
    tabled = weight_format.table is not None

    @inlined
    def multiply(
        job: Job,
        row: int,
        scales: int,
        last: int,
        tokens: int,
        x: int,
        x_pitch: int,
        panel: int,
        out: int,
        pitch: int,
    ) -> None:
        """Multiplies a panel's rows by every token, and prefetches the next at an even pace."""
        blocks = job.inputs // BLOCK
        row_bytes = job.inputs * block_bytes // BLOCK
        chunks = (blocks + _MAX_BLOCKS - 1) // _MAX_BLOCKS
        passes = (tokens + _TOKENS - 1) // _TOKENS
        ahead = job.weight + (row + PANEL) * row_bytes
        pace = (PANEL * block_bytes + passes - 1) // passes
        for chunk in range(chunks):
            start, depth = chunk_bounds(blocks, chunk, chunks, shared)
            for lane in range(0, PANEL, LANES):
                first = row + min(lane, last)
                weight = job.weight + first * row_bytes + start * block_bytes
                scale = scales + (first - row) * (4 if tabled else blocks) + start * scale_bytes
                transpose(weight, scale, row_bytes, row + last - first, depth, panel + 4 * lane)
            for token in range(0, tokens, _TOKENS):
                values = x + token * x_pitch + 4 * BLOCK * start
                sums = out + token * pitch
                outer_product(
                    panel, depth, tokens - 1 - token, values, x_pitch, sums, pitch, ahead, pace
                )
                ahead += depth * pace

    return multiply
