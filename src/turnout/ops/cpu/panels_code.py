"""The product's inner loops for many tokens.

A panel is some rows of the weight, widened and transposed so that each lane has a row. Its sums need no adding across
lanes, as a tile's do, and it reads far fewer activations. With enough tokens that repays the transposing.
"""

from typing import Any

from numba.core import cgutils

from turnout.ops.cpu.language_code import F32, I64, inlined, load, store
from turnout.ops.cpu.product import BLOCK, Job
from turnout.ops.cpu.program import LINE
from turnout.ops.cpu.tiles_code import Format, at, prefetch, procedure, up_to, widened_rows
from turnout.ops.cpu.vectors_code import LANES, VECTOR, fma, spread, transposed

_VECTORS, _TOKENS = (
    3,
    LANES // 2,
)  # their sums, the weights and one activation fit the 16 or 32 registers
PANEL = _VECTORS * LANES  # rows
MIN_TOKENS, _MAX_BLOCKS = (
    48,
    6,
)  # measured on Zen 3 and Skylake; so many blocks are about the size of L1


def _transposer(form: Format) -> Any:
    """Writes LANES rows of a panel."""

    def emit(
        builder: Any, weight: Any, scales: Any, stride: Any, last: Any, blocks: Any, panel: Any
    ) -> None:
        widened = widened_rows(builder, form, weight, scales, stride, last, LANES)
        with cgutils.for_range(builder, blocks) as loop:
            target = at(builder, panel, loop.index, 4 * BLOCK * PANEL)
            for part, rows in enumerate(
                zip(*(widened(row, loop.index) for row in range(LANES)), strict=True)
            ):
                for column, weights in enumerate(transposed(builder, list(rows)), part * LANES):
                    store(builder, target, weights, 4 * PANEL * column)

    return procedure(6)(emit)


def _outer_product(form: Format) -> Any:
    """Adds the products of a panel and _TOKENS tokens to `out`. Tokens past the `last` repeat it."""

    def emit(builder: Any, *arguments: Any) -> None:
        panel, blocks, last, x, x_pitch, out, out_pitch, ahead, pace = arguments
        tokens, offsets = up_to(builder, last, _TOKENS), range(0, 4 * PANEL, 4 * LANES)
        cells = [
            [cgutils.alloca_once_value(builder, VECTOR(None)) for _ in offsets] for _ in tokens
        ]
        with cgutils.for_range(builder, blocks) as loop:
            prefetch(builder, form, ahead, pace, I64(LINE), loop.index)
            with cgutils.for_range(builder, I64(BLOCK)) as inner:
                column = builder.add(builder.mul(loop.index, I64(BLOCK)), inner.index)
                weights = [
                    load(builder, at(builder, panel, column, 4 * PANEL), VECTOR, each)
                    for each in offsets
                ]
                for token, sums in zip(tokens, cells, strict=True):
                    value = spread(
                        builder,
                        load(builder, at(builder, at(builder, x, token, x_pitch), column, 4), F32),
                    )
                    for cell, each in zip(sums, weights, strict=True):
                        builder.store(fma(builder, value, each, builder.load(cell)), cell)
        places = [
            at(builder, at(builder, out, token, out_pitch), each, 1)
            for token in tokens
            for each in offsets
        ]
        sums = [builder.load(cell) for row in cells for cell in row]
        # All are read before any is written, so that a repeated token is added once.
        totals = [
            builder.fadd(load(builder, place, VECTOR), each)
            for place, each in zip(places, sums, strict=True)
        ]
        for place, each in zip(places, totals, strict=True):
            store(builder, place, each)

    return procedure(9)(emit)


def panel_multiplier(form: Format) -> Any:
    transpose, outer_product, block_bytes = (
        _transposer(form),
        _outer_product(form),
        form.block_bytes,
    )

    @inlined
    def multiply(
        job: Job,
        row: int,
        last: int,
        tokens: int,
        x: int,
        x_pitch: int,
        panel: int,
        out: int,
        pitch: int,
    ) -> None:
        """A panel's rows times every token. Meanwhile the next panel's are fetched, at an even pace."""
        blocks, row_bytes = job.inputs // BLOCK, job.inputs * block_bytes // BLOCK
        cuts, passes = (blocks + _MAX_BLOCKS - 1) // _MAX_BLOCKS, (tokens + _TOKENS - 1) // _TOKENS
        ahead, pace = (
            job.weight + (row + PANEL) * row_bytes,
            (PANEL * block_bytes + passes - 1) // passes,
        )
        for cut in range(cuts):
            start = blocks * cut // cuts
            depth = blocks * (cut + 1) // cuts - start
            for lane in range(0, PANEL, LANES):
                first = row + min(lane, last)
                weight, scales = (
                    job.weight + first * row_bytes + start * block_bytes,
                    job.scales + first * blocks,
                )
                transpose(
                    weight, scales + start, row_bytes, row + last - first, depth, panel + 4 * lane
                )
            for token in range(0, tokens, _TOKENS):
                values, sums = x + token * x_pitch + 4 * BLOCK * start, out + token * pitch
                outer_product(
                    panel, depth, tokens - 1 - token, values, x_pitch, sums, pitch, ahead, pace
                )
                ahead += depth * pace

    return multiply
