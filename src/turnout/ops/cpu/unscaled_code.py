"""The product's inner loop for quantized weights and very few tokens, where widening is the cost.

It multiplies activations by the codes' values, and scales only each span's sum:

    sum(x * (value * scale + offset)) = sum(x * value) * scale + sum(x) * offset
"""

import functools
from typing import Any

from llvmlite import ir

from turnout.ops.cpu.language_code import fetch, inlined, load, shuffle, splat, store
from turnout.ops.cpu.product import BLOCK, MIN_ROOM, Job
from turnout.ops.cpu.storage_code import Storage
from turnout.ops.cpu.tiles_code import (
    LEAD,
    ROWS,
    RUN,
    Format,
    Sums,
    Unscaled,
    at,
    for_shared_blocks,
    forget_memory,
    procedure,
    up_to,
)
from turnout.ops.cpu.vectors_code import LANES, VECTOR, fma

# Tokens, measured on Zen 3. The sums of a token's activations are so many slots after it.
MAX_UNSCALED = 4
assert 2 * MAX_UNSCALED <= MIN_ROOM
_VECTOR_BYTES = 4 * LANES
_X_BYTES = 4 * BLOCK
_NOTHING = VECTOR([-0.0] * LANES)  # which LLVM does not bother to add


def unscaled_arranger(weight_format: Format, unscaled: Unscaled, x_storage: Storage) -> Any:
    """Returns a procedure that writes a token's multipliers, and each span's sums of x by lane.

    With a fixed zero point, the sums are multiplied by its negative.
    """
    columns = [weight_format.order[start : start + LANES] for start in range(0, BLOCK, LANES)]

    def emit(builder: Any, source: Any, target: Any, pitch: Any, blocks: Any) -> None:
        x_sums = at(builder, target, pitch, MAX_UNSCALED)
        with for_shared_blocks(builder, weight_format, blocks) as shared:
            span = []
            for block in shared:
                start = at(builder, source, block, x_storage.size * BLOCK)
                stored = load(builder, start, ir.VectorType(x_storage.element, BLOCK))
                x = x_storage.widen(builder, stored)
                vectors = [shuffle(builder, x, x, lanes) for lanes in columns]
                span += vectors
                multipliers = at(builder, target, block, _X_BYTES)
                for part, vector in enumerate(unscaled.multipliers(builder, vectors)):
                    store(builder, multipliers, vector, part * _VECTOR_BYTES)
            x_sum = functools.reduce(builder.fadd, span)
            if unscaled.zero_point:
                x_sum = builder.fmul(x_sum, splat(x_sum, -float(unscaled.zero_point)))
            store(builder, at(builder, x_sums, shared[0], _VECTOR_BYTES), x_sum)

    return procedure(4)(emit)


def _sum_span(
    builder: Any,
    weight_format: Format,
    unscaled: Unscaled,
    weight_starts: list[Any],
    x_starts: list[Any],
    shared: list[Any],
    initial_sums: list[Any],
) -> list[list[Any]]:
    """Returns a span's sums of activations times values, for each row and each token.

    The rows take turns, so that no addition waits for the one before it.
    """
    sums = [list(initial_sums) for _ in weight_starts]
    for block in shared:
        codes = [at(builder, start, block, weight_format.block_bytes) for start in weight_starts]
        # The processor fetches 4-bit codes fast enough by itself.
        if block is shared[0] and weight_format.block_bytes >= BLOCK:
            for row_codes in codes:
                fetch(builder, at(builder, row_codes, LEAD, 1))
        rows = [unscaled.widen(builder, row_codes) for row_codes in codes]
        for offset in range(0, _X_BYTES, _VECTOR_BYTES):
            for row_sums, vectors in zip(sums, rows, strict=True):
                values = next(vectors)
                for token, start in enumerate(x_starts):
                    x = load(builder, at(builder, start, block, _X_BYTES), VECTOR, offset)
                    row_sums[token] = fma(builder, x, values, row_sums[token])
    return sums


def _tile(weight_format: Format, unscaled: Unscaled, tokens: int) -> Any:
    """Returns a procedure that adds the products of `tokens` tokens and ROWS rows to `out`."""
    # Few of the sums fit the registers. With several tokens, the scaled ones are kept in `buffer`.
    rows_together = ROWS if tokens <= 2 else ROWS // 2

    def emit(builder: Any, *arguments: Any) -> None:
        weight, scales, stride, last, blocks, x, x_pitch, buffer, out, out_pitch = arguments
        weight_starts = [at(builder, weight, row, stride) for row in up_to(builder, last, ROWS)]
        x_starts = [at(builder, x, token, x_pitch) for token in range(tokens)]
        x_sums = [at(builder, start, x_pitch, MAX_UNSCALED) for start in x_starts]
        sums = Sums(builder, tokens, buffer if tokens > 1 else None)

        def read_x_sum(token: int, block: Any) -> Any:
            return load(builder, at(builder, x_sums[token], block, _VECTOR_BYTES), VECTOR)

        def add_span(rows: range, shared: list[Any]) -> None:
            first = shared[0]
            initial_sums = [
                read_x_sum(token, first) if unscaled.zero_point else _NOTHING
                for token in range(tokens)
            ]
            starts = [weight_starts[row] for row in rows]
            by_row = _sum_span(
                builder, weight_format, unscaled, starts, x_starts, shared, initial_sums
            )
            entry = at(builder, scales, first, weight_format.scale_bytes)
            for row, span_sums in zip(rows, by_row, strict=True):
                scale, *offsets = unscaled.read_scales(builder, at(builder, entry, row, 4 * RUN))
                for token, span_sum in enumerate(span_sums):
                    if offsets:
                        sums.add(token, row, read_x_sum(token, first), *offsets)
                    sums.add(token, row, span_sum, scale)

        with for_shared_blocks(builder, weight_format, blocks) as shared:
            for row in range(0, ROWS, rows_together):
                add_span(range(row, row + rows_together), shared)
                # Otherwise LLVM would keep those sums and the activations, and spill the rest.
                if tokens > 1:
                    forget_memory(builder)
        sums.add_to(out, out_pitch)

    return procedure(10)(emit)


def unscaled_multiplier(weight_format: Format, unscaled: Unscaled) -> Any:
    """Returns the product's inner loop for one to four tokens."""
    one, two, three, four = (_tile(weight_format, unscaled, tokens) for tokens in (1, 2, 3, 4))
    block_bytes = weight_format.block_bytes

    @inlined
    def multiply(
        job: Job,
        row: int,
        scales: int,
        row_gap: int,
        last: int,
        tokens: int,
        x: int,
        x_pitch: int,
        buffer: int,
        out: int,
        pitch: int,
    ) -> None:
        """Multiplies a tile's rows by every token."""
        blocks = job.inputs // BLOCK
        row_bytes = job.inputs * block_bytes // BLOCK
        weight = job.weight + row * row_bytes
        stride = row_gap * row_bytes
        if tokens == 1:
            one(weight, scales, stride, last, blocks, x, x_pitch, buffer, out, pitch)
        elif tokens == 2:
            two(weight, scales, stride, last, blocks, x, x_pitch, buffer, out, pitch)
        elif tokens == 3:
            three(weight, scales, stride, last, blocks, x, x_pitch, buffer, out, pitch)
        else:
            four(weight, scales, stride, last, blocks, x, x_pitch, buffer, out, pitch)

    return multiply
