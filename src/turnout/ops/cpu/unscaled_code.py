"""The product's inner loop for quantized weights and very few tokens, where widening is the cost.

It multiplies activations by the codes' values, and scales only each span's sum:

    sum(x * (value * scale + offset)) = sum(x * value) * scale + sum(x) * offset
"""

import functools
from typing import Any

from llvmlite import ir

from turnout.ops.cpu.language_code import fetch, inlined, load, shuffle, store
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

MAX_UNSCALED = 2  # tokens, measured on Zen 3
_VECTOR_BYTES = 4 * LANES
_X_BYTES = 4 * BLOCK
_SUMS_SLOT = MIN_ROOM // 2  # the sums of a token's activations are so many slots after it


def unscaled_arranger(weight_format: Format, unscaled: Unscaled, x_storage: Storage) -> Any:
    """Returns a procedure that writes a token's multipliers, and each span's sums of x by lane."""
    columns = [weight_format.order[start : start + LANES] for start in range(0, BLOCK, LANES)]

    def emit(builder: Any, source: Any, target: Any, pitch: Any, blocks: Any) -> None:
        x_sums = at(builder, target, pitch, _SUMS_SLOT)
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
            store(builder, at(builder, x_sums, shared[0], _VECTOR_BYTES), x_sum)

    return procedure(4)(emit)


def _sum_span(
    builder: Any,
    weight_format: Format,
    unscaled: Unscaled,
    weight_starts: list[Any],
    x_starts: list[Any],
    shared: list[Any],
) -> list[list[Any]]:
    """Returns a span's sums of activations times values, for each row and each token.

    The rows take turns, so that no addition waits for the one before it.
    """
    # LLVM knows that adding -0 changes nothing.
    sums = [[VECTOR([-0.0] * LANES) for _ in x_starts] for _ in weight_starts]
    for block in shared:
        codes = [at(builder, start, block, weight_format.block_bytes) for start in weight_starts]
        if block is shared[0]:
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
    rows_together = ROWS if tokens == 1 else 1  # more would not fit the registers

    def emit(builder: Any, *arguments: Any) -> None:
        weight, scales, stride, last, blocks, x, x_pitch, out, out_pitch = arguments
        weight_starts = [at(builder, weight, row, stride) for row in up_to(builder, last, ROWS)]
        x_starts = [at(builder, x, token, x_pitch) for token in range(tokens)]
        x_sums = [at(builder, start, x_pitch, _SUMS_SLOT) for start in x_starts]
        sums = Sums(builder, tokens)

        def add_scaled(row: int, block: Any, span_sums: list[Any]) -> None:
            entry = at(builder, scales, block, weight_format.scale_bytes)
            scale, *offsets = unscaled.read_scales(builder, at(builder, entry, row, 4 * RUN))
            for token, span_sum in enumerate(span_sums):
                if offsets:
                    x_sum = load(builder, at(builder, x_sums[token], block, _VECTOR_BYTES), VECTOR)
                    sums.add(token, row, x_sum, *offsets)
                sums.add(token, row, span_sum, scale)

        with for_shared_blocks(builder, weight_format, blocks) as shared:
            for first in range(0, ROWS, rows_together):
                starts = weight_starts[first : first + rows_together]
                by_row = _sum_span(builder, weight_format, unscaled, starts, x_starts, shared)
                for row, span_sums in enumerate(by_row, first):
                    add_scaled(row, shared[0], span_sums)
                # Otherwise LLVM would keep the activations for the next row, and spill the sums.
                forget_memory(builder)
        sums.add_to(out, out_pitch)

    return procedure(9)(emit)


def unscaled_multiplier(weight_format: Format, unscaled: Unscaled) -> Any:
    """Returns the product's inner loop for up to MAX_UNSCALED tokens."""
    one = _tile(weight_format, unscaled, 1)
    two = _tile(weight_format, unscaled, 2)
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
        out: int,
        pitch: int,
    ) -> None:
        """Multiplies a tile's rows by every token."""
        blocks = job.inputs // BLOCK
        row_bytes = job.inputs * block_bytes // BLOCK
        weight = job.weight + row * row_bytes
        stride = row_gap * row_bytes
        if tokens == 1:
            one(weight, scales, stride, last, blocks, x, x_pitch, out, pitch)
        else:
            two(weight, scales, stride, last, blocks, x, x_pitch, out, pitch)

    return multiply
