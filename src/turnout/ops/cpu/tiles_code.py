"""The product's inner loops, as primitives that write LLVM's portable vector code.

Python loops here run while compiling, and so unroll. A sum is kept as a vector of partial sums along the inputs, so
weights are read in the checkpoint's order and no token count needs padding.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from turnout.ops.cpu.language_code import (
    I32,
    I64,
    INTEGER,
    call,
    fetch,
    load,
    pointer,
    primitive,
    shuffle,
    store,
)
from turnout.ops.cpu.product import BLOCK
from turnout.ops.cpu.storage_code import Storage
from turnout.ops.cpu.vectors_code import LANES, VECTOR, fma, totals

# A tile's sums, a vector for each token and one of weights fill the registers: 32 of 16 floats, or else 16 of 8.
ROWS, TOKENS = (6, 4) if LANES == 16 else (4, 3)
_PARTS = BLOCK // LANES
PAIRS = ir.VectorType(I32, LANES)  # of bfloat16


class Format(NamedTuple):
    """How weights are stored."""

    block_bytes: int
    # Given the builder and pointers to a block and to its scale, the block as float32 vectors.
    widen: Callable[[Any, Any, Any], list[Any]]
    order: Sequence[int] = range(
        BLOCK
    )  # which of the block's weights each lane of those vectors holds
    paired: bool = (
        False  # neither weights nor activations are widened: the processor multiplies them as PAIRS
    )
    amx: bool = False  # and has a matrix unit for them


def at(builder: Any, address: Any, index: Any, step: Any) -> Any:
    """A pointer to `address + index * step`."""
    index, step = (I64(each) if isinstance(each, int) else each for each in (index, step))
    return builder.gep(
        pointer(builder, address) if address.type == I64 else address, [builder.mul(index, step)]
    )


def procedure(integers: int) -> Any:
    """Strides and pitches are the bytes between rows. `last` is the last row that exists, from the tile's first."""
    return primitive(types.void(*[INTEGER] * integers))


def up_to(builder: Any, last: Any, count: int) -> list[Any]:
    """0, 1, 2 and so on, staying at `last`."""
    return [
        builder.select(builder.icmp_signed("<", last, I64(each)), last, I64(each))
        for each in range(count)
    ]


def widened_rows(
    builder: Any, form: Format, weight: Any, scales: Any, stride: Any, last: Any, count: int = ROWS
) -> Any:
    """A function from a row of the tile and a block to its vectors. Rows past the `last` repeat it."""
    rows = up_to(builder, last, count)
    blocks_in_row = builder.udiv(stride, I64(form.block_bytes))
    starts = [
        (at(builder, weight, row, stride), at(builder, scales, row, blocks_in_row)) for row in rows
    ]

    def widened(row: int, block: Any) -> list[Any]:
        weights, scale = starts[row]
        return form.widen(
            builder, at(builder, weights, block, form.block_bytes), at(builder, scale, block, 1)
        )

    return widened


def prefetch(
    builder: Any, form: Format, ahead: Any, pace: Any, gap: Any, block: Any, rows: int = ROWS
) -> None:
    """Fetch lines that are `gap` bytes apart from `ahead`, which moves on by `pace` bytes for each block."""
    start = at(builder, ahead, block, pace)
    for line in range(-(-rows * form.block_bytes // 64)):
        fetch(builder, at(builder, start, line, gap))


def forget_memory(builder: Any) -> None:
    """Makes LLVM load again what it has loaded or stored so far."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


class _Sums:
    """A tile's partial sums, in registers."""

    def __init__(self, builder: Any, tokens: int) -> None:
        self.builder, self.tokens = builder, tokens
        self.cells = [
            cgutils.alloca_once_value(builder, VECTOR(None)) for _ in range(tokens * ROWS)
        ]

    def add(self, token: int, row: int, x: Any, weights: Any) -> None:
        builder, cell = self.builder, self.cells[token * ROWS + row]
        if weights.type == PAIRS:
            sums = call(
                builder, "llvm.x86.avx512bf16.dpbf16ps.512", VECTOR, builder.load(cell), x, weights
            )
        else:
            sums = fma(builder, x, weights, builder.load(cell))
        builder.store(sums, cell)

    def add_to(self, out: Any, pitch: Any) -> None:
        builder, vectors = (
            self.builder,
            totals(self.builder, [self.builder.load(cell) for cell in self.cells]),
        )
        for token in range(self.tokens):
            sums = shuffle(
                builder, vectors[0], vectors[-1], range(token * ROWS, (token + 1) * ROWS)
            )
            place = at(builder, out, token, pitch)
            store(builder, place, builder.fadd(load(builder, place, sums.type), sums))


def _x_bytes(form: Format) -> int:
    """Of a block of activations, once arranged."""
    return (2 if form.paired else 4) * BLOCK


def arranger(form: Format, given: Storage) -> Any:
    """Copies blocks of activations, putting each in the order in which the format widens its weights."""

    def emit(builder: Any, source: Any, target: Any, blocks: Any) -> None:
        with cgutils.for_range(builder, blocks) as loop:
            start = at(builder, source, loop.index, given.size * BLOCK)
            block = load(builder, start, ir.VectorType(given.element, BLOCK))
            block = block if form.paired else given.widen(builder, block)
            store(
                builder,
                at(builder, target, loop.index, _x_bytes(form)),
                shuffle(builder, block, block, form.order),
            )

    return procedure(3)(emit)


def packed_tile(form: Format, tokens: int) -> Any:
    """Adds the products of `tokens` tokens and ROWS rows to `out`, widening the weights in registers."""
    crowded = tokens > 2 and form.block_bytes >= 2 * BLOCK and not form.paired
    rounds = [range(part, part + 1) for part in range(_PARTS)] if crowded else [range(_PARTS)]

    def emit(builder: Any, *arguments: Any) -> None:
        weight, scales, stride, last, blocks, x, x_pitch, out, out_pitch, ahead, pace, gap = (
            arguments
        )
        widened, sums = (
            widened_rows(builder, form, weight, scales, stride, last),
            _Sums(builder, tokens),
        )
        with cgutils.for_range(builder, blocks) as loop:
            prefetch(builder, form, ahead, pace, gap, loop.index)
            start = at(builder, x, loop.index, _x_bytes(form))
            for parts in rounds:
                for row in range(ROWS):
                    for weights, part in zip(
                        widened(row, loop.index)[parts.start :], parts, strict=False
                    ):
                        for token in range(tokens):
                            values = load(
                                builder,
                                at(builder, start, token, x_pitch),
                                weights.type,
                                4 * LANES * part,
                            )
                            sums.add(token, row, values, weights)
                if (
                    len(rounds) > 1
                ):  # or LLVM would keep what it has loaded for the next part, and spill the sums
                    forget_memory(builder)
        sums.add_to(out, out_pitch)

    return procedure(12)(emit)


def widener(form: Format) -> Any:
    """Writes ROWS rows to `wide` as float32, in the order in which `wide_tile` reads them."""

    def emit(
        builder: Any, weight: Any, scales: Any, stride: Any, last: Any, blocks: Any, wide: Any
    ) -> None:
        widened = widened_rows(builder, form, weight, scales, stride, last)
        with cgutils.for_range(builder, blocks) as loop:
            target = at(builder, wide, loop.index, 4 * BLOCK * ROWS)
            for row in range(ROWS):
                for part, weights in enumerate(widened(row, loop.index)):
                    store(builder, target, weights, 4 * LANES * (part * ROWS + row))

    return procedure(6)(emit)


def wide_tile(form: Format) -> Any:
    """Adds the products of TOKENS tokens and ROWS widened rows to `out`."""

    def emit(builder: Any, *arguments: Any) -> None:
        wide, blocks, x, x_pitch, out, out_pitch, ahead, pace, gap = arguments
        sums = _Sums(builder, TOKENS)
        with cgutils.for_range(builder, blocks) as loop:
            prefetch(builder, form, ahead, pace, gap, loop.index)
            start, source = (
                at(builder, x, loop.index, 4 * BLOCK),
                at(builder, wide, loop.index, 4 * BLOCK * ROWS),
            )
            starts = [at(builder, start, token, x_pitch) for token in range(TOKENS)]
            for part in range(_PARTS):
                values = [load(builder, each, VECTOR, 4 * LANES * part) for each in starts]
                for row in range(ROWS):
                    weights = load(builder, source, VECTOR, 4 * LANES * (part * ROWS + row))
                    for token in range(TOKENS):
                        sums.add(token, row, values[token], weights)
        sums.add_to(out, out_pitch)

    return procedure(9)(emit)
