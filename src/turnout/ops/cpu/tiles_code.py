"""The product's inner loops, as primitives that write LLVM's portable vector code.

Python loops here run while compiling, and so unroll. A sum is kept as a vector of partial sums
along the inputs, so weights are read in the checkpoint's order and no token count needs padding.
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
from turnout.ops.cpu.vectors_code import LANES, VECTOR, fma, reduce_sums

# A tile's sums, a vector for each token and one of weights fill the registers: 32 of 16 floats, or
# else 16 of 8.
ROWS, TOKENS = (6, 4) if LANES == 16 else (4, 3)
_PARTS = BLOCK // LANES
PAIRS = ir.VectorType(I32, LANES)  # of bfloat16


class Format(NamedTuple):
    """How weights are stored."""

    block_bytes: int
    # Takes the builder and pointers to a block and its scale. Returns the block as float32 vectors.
    widen: Callable[[Any, Any, Any], list[Any]]
    # Which of the block's weights each lane of those vectors holds.
    order: Sequence[int] = range(BLOCK)
    # Whether the processor multiplies weights and activations as PAIRS, with no widening.
    paired: bool = False
    amx: bool = False  # whether it also has a matrix unit for them


def at(builder: Any, address: Any, index: Any, step: Any) -> Any:
    """Returns a pointer to `address + index * step`."""
    index, step = (I64(value) if isinstance(value, int) else value for value in (index, step))
    base = pointer(builder, address) if address.type == I64 else address
    return builder.gep(base, [builder.mul(index, step)])


def procedure(integers: int) -> Any:
    """Returns a decorator for a primitive that takes this many integers and returns nothing.

    Among their arguments, strides and pitches are the bytes between rows, and `last` is the last
    row that exists, counted from the tile's first.
    """
    return primitive(types.void(*[INTEGER] * integers))


def up_to(builder: Any, last: Any, count: int) -> list[Any]:
    """Returns `count` integers that go 0, 1, 2 and so on, and stay at `last`."""
    return [
        builder.select(builder.icmp_signed("<", last, I64(index)), last, I64(index))
        for index in range(count)
    ]


def widened_rows(
    builder: Any,
    weight_format: Format,
    weight: Any,
    scales: Any,
    stride: Any,
    last: Any,
    count: int = ROWS,
) -> Any:
    """Returns a function from a tile's row and a block to that block's vectors.

    Rows past the `last` repeat it.
    """
    rows = up_to(builder, last, count)
    blocks_in_row = builder.udiv(stride, I64(weight_format.block_bytes))
    starts = [
        (at(builder, weight, row, stride), at(builder, scales, row, blocks_in_row)) for row in rows
    ]

    def widened(row: int, block: Any) -> list[Any]:
        weights, scale = starts[row]
        return weight_format.widen(
            builder,
            at(builder, weights, block, weight_format.block_bytes),
            at(builder, scale, block, 1),
        )

    return widened


def prefetch(
    builder: Any,
    weight_format: Format,
    ahead: Any,
    pace: Any,
    gap: Any,
    block: Any,
    rows: int = ROWS,
) -> None:
    """Prefetches lines that are `gap` bytes apart, from `ahead + pace * block` on."""
    start = at(builder, ahead, block, pace)
    for line in range(-(-rows * weight_format.block_bytes // 64)):
        fetch(builder, at(builder, start, line, gap))


def forget_memory(builder: Any) -> None:
    """Makes LLVM load again what it has loaded or stored so far."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


class _Sums:
    """A tile's partial sums, in registers."""

    def __init__(self, builder: Any, tokens: int) -> None:
        self.builder = builder
        self.tokens = tokens
        self.cells = [
            cgutils.alloca_once_value(builder, VECTOR(None)) for _ in range(tokens * ROWS)
        ]

    def add(self, token: int, row: int, x: Any, weights: Any) -> None:
        """Adds a vector of products to the sum of one token and row."""
        builder = self.builder
        cell = self.cells[token * ROWS + row]
        if weights.type == PAIRS:
            sums = call(
                builder, "llvm.x86.avx512bf16.dpbf16ps.512", VECTOR, builder.load(cell), x, weights
            )
        else:
            sums = fma(builder, x, weights, builder.load(cell))
        builder.store(sums, cell)

    def add_to(self, out: Any, pitch: Any) -> None:
        """Adds up each sum's lanes, and adds the results to `out`."""
        builder = self.builder
        vectors = reduce_sums(self.builder, [self.builder.load(cell) for cell in self.cells])
        for token in range(self.tokens):
            sums = shuffle(
                builder, vectors[0], vectors[-1], range(token * ROWS, (token + 1) * ROWS)
            )
            target = at(builder, out, token, pitch)
            store(builder, target, builder.fadd(load(builder, target, sums.type), sums))


def _x_bytes(weight_format: Format) -> int:
    """Returns the bytes of a block of activations, once it is arranged."""
    return (2 if weight_format.paired else 4) * BLOCK


def arranger(weight_format: Format, x_storage: Storage) -> Any:
    """Returns a procedure that copies activations, in the order of the format's widened weights."""

    def emit(builder: Any, source: Any, target: Any, blocks: Any) -> None:
        with cgutils.for_range(builder, blocks) as loop:
            start = at(builder, source, loop.index, x_storage.size * BLOCK)
            block = load(builder, start, ir.VectorType(x_storage.element, BLOCK))
            block = block if weight_format.paired else x_storage.widen(builder, block)
            store(
                builder,
                at(builder, target, loop.index, _x_bytes(weight_format)),
                shuffle(builder, block, block, weight_format.order),
            )

    return procedure(3)(emit)


def packed_tile(weight_format: Format, tokens: int) -> Any:
    """Returns a procedure that adds the products of `tokens` tokens and ROWS rows to `out`.

    It widens the weights in registers.
    """
    crowded = tokens > 2 and weight_format.block_bytes >= 2 * BLOCK and not weight_format.paired
    rounds = [range(part, part + 1) for part in range(_PARTS)] if crowded else [range(_PARTS)]

    def emit(builder: Any, *arguments: Any) -> None:
        weight, scales, stride, last, blocks, x, x_pitch, out, out_pitch = arguments[:9]
        ahead, pace, gap = arguments[9:]
        widened = widened_rows(builder, weight_format, weight, scales, stride, last)
        sums = _Sums(builder, tokens)
        with cgutils.for_range(builder, blocks) as loop:
            prefetch(builder, weight_format, ahead, pace, gap, loop.index)
            start = at(builder, x, loop.index, _x_bytes(weight_format))
            for parts in rounds:
                for row in range(ROWS):
                    vectors = widened(row, loop.index)[parts.start :]
                    for weights, part in zip(vectors, parts, strict=False):
                        for token in range(tokens):
                            source = at(builder, start, token, x_pitch)
                            values = load(builder, source, weights.type, 4 * LANES * part)
                            sums.add(token, row, values, weights)
                # Otherwise LLVM would keep its loads for the next part, and spill the sums.
                if len(rounds) > 1:
                    forget_memory(builder)
        sums.add_to(out, out_pitch)

    return procedure(12)(emit)


def widener(weight_format: Format) -> Any:
    """Returns a procedure that writes ROWS rows to `wide` as float32, in `wide_tile`'s order."""

    def emit(
        builder: Any, weight: Any, scales: Any, stride: Any, last: Any, blocks: Any, wide: Any
    ) -> None:
        widened = widened_rows(builder, weight_format, weight, scales, stride, last)
        with cgutils.for_range(builder, blocks) as loop:
            target = at(builder, wide, loop.index, 4 * BLOCK * ROWS)
            for row in range(ROWS):
                for part, weights in enumerate(widened(row, loop.index)):
                    store(builder, target, weights, 4 * LANES * (part * ROWS + row))

    return procedure(6)(emit)


def wide_tile(weight_format: Format) -> Any:
    """Returns a procedure that adds TOKENS tokens times ROWS widened rows to `out`."""

    def emit(builder: Any, *arguments: Any) -> None:
        wide, blocks, x, x_pitch, out, out_pitch, ahead, pace, gap = arguments
        sums = _Sums(builder, TOKENS)
        with cgutils.for_range(builder, blocks) as loop:
            prefetch(builder, weight_format, ahead, pace, gap, loop.index)
            start = at(builder, x, loop.index, 4 * BLOCK)
            source = at(builder, wide, loop.index, 4 * BLOCK * ROWS)
            starts = [at(builder, start, token, x_pitch) for token in range(TOKENS)]
            for part in range(_PARTS):
                values = [
                    load(builder, row_start, VECTOR, 4 * LANES * part) for row_start in starts
                ]
                for row in range(ROWS):
                    weights = load(builder, source, VECTOR, 4 * LANES * (part * ROWS + row))
                    for token in range(TOKENS):
                        sums.add(token, row, values[token], weights)
        sums.add_to(out, out_pitch)

    return procedure(9)(emit)
