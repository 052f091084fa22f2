"""The product's inner loops, as primitives that write LLVM's portable vector code.

Python loops here run while compiling, and so unroll. A sum is kept as a vector of partial sums
along the inputs, so weights are read in the checkpoint's order and no token count needs padding.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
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
    inlined,
    load,
    pointer,
    primitive,
    shuffle,
    store,
)
from turnout.ops.cpu.product import BLOCK, ROW_STEP
from turnout.ops.cpu.storage_code import Storage
from turnout.ops.cpu.vectors_code import LANES, VECTOR, fma, reduce_sums

# A tile's sums, a vector for each token and one of weights fill the registers: 32 of 16 floats, or
# else 16 of 8.
ROWS, TOKENS = (6, 4) if LANES == 16 else (4, 3)
_PARTS = BLOCK // LANES
PAIRS = ir.VectorType(I32, LANES)  # of bfloat16
RUN = ROW_STEP // ROWS  # consecutive rows of a task with a scale table
LEAD = 1536  # the bytes by which a stream is fetched ahead, measured on Zen 4


class ScaleTable(NamedTuple):
    """A thread's float32 copy of the scales for a task's ROW_STEP rows.

    It has an entry for every `span` inputs, in which the rows' scales are adjacent. The rows come
    in runs of RUN, and a tile has one row of each run.
    """

    span: int  # divides a block, or is whole blocks that divide the inputs
    entry_bytes: int
    # Takes the job, a run's first row, and that row's address in the table's first entry.
    fill: Any


class Unscaled(NamedTuple):
    """How to read a format's values and scales apart, if each lane has one scale in a block."""

    # Takes the builder and a pointer to a block. Yields its values as float32 vectors.
    widen: Callable[[Any, Any], Iterator[Any]]
    # Takes the builder and a pointer to a row's scale. Returns each lane's scale, followed by its
    # offset if the format has them.
    read_scales: Callable[[Any, Any], list[Any]]
    # Takes the builder and a block's vectors of activations, and returns what the vectors of
    # `widen` are multiplied by. That lets `widen` leave part of its work undone.
    multipliers: Callable[[Any, list[Any]], list[Any]] = lambda builder, x: x
    zero_point: int = 0  # of every value, in a format that has no offsets


class Format(NamedTuple):
    """How weights are stored."""

    block_bytes: int
    # Takes the builder and pointers to a block and its scale. Returns the block as float32 vectors.
    widen: Callable[[Any, Any, Any], list[Any]]
    # Which of the block's weights each lane of those vectors holds.
    order: Sequence[int] = range(BLOCK)
    # Whether the processor multiplies weights and activations as PAIRS, with no widening.
    paired: bool = False
    amx: bool = False  # whether it has a matrix unit for bfloat16
    table: ScaleTable | None = None  # without one, each block has a byte of the job's scales
    # How weights widen to PAIRS for the matrix unit, if they are not stored as such.
    for_amx: "Format | None" = None
    unscaled: Unscaled | None = None  # it needs a table

    @property
    def shared_blocks(self) -> int:
        """The number of blocks that share a scale, and that loops therefore take together."""
        return max(self.table.span // BLOCK, 1) if self.table else 1

    @property
    def scale_bytes(self) -> int:
        """The distance between the scales of a row, for each block."""
        return self.table.entry_bytes * BLOCK // self.table.span if self.table else 1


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
    table_gap: int = RUN,
) -> Any:
    """Returns a function from a tile's row and a block to that block's vectors.

    Rows past the `last` repeat it. In a scale table, the rows are `table_gap` places apart.
    """
    rows = up_to(builder, last, count)
    weight_starts = [at(builder, weight, row, stride) for row in rows]
    if weight_format.table:
        scale_starts = [at(builder, scales, row, 4 * table_gap) for row in range(count)]
    else:
        blocks_in_row = builder.udiv(stride, I64(weight_format.block_bytes))
        scale_starts = [at(builder, scales, row, blocks_in_row) for row in rows]

    def widened(row: int, block: Any, lead: int = 0) -> list[Any]:
        """Also prefetches the weights that are `lead` bytes further on, unless that is 0."""
        weights = at(builder, weight_starts[row], block, weight_format.block_bytes)
        if lead:
            fetch(builder, at(builder, weights, lead, 1))
        first_block = builder.and_(block, I64(-weight_format.shared_blocks))
        scale = at(builder, scale_starts[row], first_block, weight_format.scale_bytes)
        return weight_format.widen(builder, weights, scale)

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


@contextlib.contextmanager
def for_shared_blocks(builder: Any, weight_format: Format, blocks: Any) -> Iterator[list[Any]]:
    """Emits a loop whose body gets the blocks that share a scale, so that it is applied once."""
    count = weight_format.shared_blocks
    with cgutils.for_range(builder, builder.udiv(blocks, I64(count))) as loop:
        first = builder.mul(loop.index, I64(count))
        yield [builder.add(first, I64(index)) for index in range(count)]


@inlined
def chunk_bounds(blocks: int, chunk: int, chunks: int, shared: int) -> tuple[int, int]:
    """Returns the first block and the length of one of a row's chunks, in multiples of `shared`."""
    start = blocks // shared * chunk // chunks * shared
    stop = blocks // shared * (chunk + 1) // chunks * shared
    return start, stop - start


def forget_memory(builder: Any) -> None:
    """Makes LLVM load again what it has loaded or stored so far."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


class Sums:
    """A tile's partial sums, in registers or else at the address `memory`."""

    def __init__(self, builder: Any, tokens: int, memory: Any = None) -> None:
        self.builder = builder
        self.tokens = tokens
        if memory is None:
            self.cells = [cgutils.alloca_once(builder, VECTOR) for _ in range(tokens * ROWS)]
        else:
            first = pointer(builder, memory, VECTOR)
            self.cells = [builder.gep(first, [I64(index)]) for index in range(tokens * ROWS)]
        for cell in self.cells:
            builder.store(VECTOR(None), cell)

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
        sums = Sums(builder, tokens)

        def add_block(row: int, block: Any, parts: range, lead: int) -> None:
            start = at(builder, x, block, _x_bytes(weight_format))
            vectors = widened(row, block, lead)[parts.start :]
            for weights, part in zip(vectors, parts, strict=False):
                for token in range(tokens):
                    source = at(builder, start, token, x_pitch)
                    values = load(builder, source, weights.type, 4 * LANES * part)
                    sums.add(token, row, values, weights)

        with for_shared_blocks(builder, weight_format, blocks) as (first, *others):
            if not weight_format.table:
                prefetch(builder, weight_format, ahead, pace, gap, first)
            for parts in rounds:
                for row in range(ROWS):
                    add_block(row, first, parts, LEAD if weight_format.table else 0)
                    for block in others:
                        add_block(row, block, parts, 0)
                # Otherwise LLVM would keep its loads for the next part, and spill the sums.
                if len(rounds) > 1:
                    forget_memory(builder)
        sums.add_to(out, out_pitch)

    return procedure(12)(emit)


def widener(weight_format: Format) -> Any:
    """Returns a procedure that writes ROWS rows to `wide` as float32, in `wide_tile`'s order."""
    lead = LEAD if weight_format.table else 0

    def emit(
        builder: Any, weight: Any, scales: Any, stride: Any, last: Any, blocks: Any, wide: Any
    ) -> None:
        widened = widened_rows(builder, weight_format, weight, scales, stride, last)
        with cgutils.for_range(builder, blocks) as loop:
            target = at(builder, wide, loop.index, 4 * BLOCK * ROWS)
            for row in range(ROWS):
                for part, weights in enumerate(widened(row, loop.index, lead)):
                    store(builder, target, weights, 4 * LANES * (part * ROWS + row))

    return procedure(6)(emit)


def wide_tile(weight_format: Format, tokens: int) -> Any:
    """Returns a procedure that adds `tokens` tokens times ROWS widened rows to `out`."""

    def emit(builder: Any, *arguments: Any) -> None:
        wide, blocks, x, x_pitch, out, out_pitch, ahead, pace, gap = arguments
        sums = Sums(builder, tokens)
        with cgutils.for_range(builder, blocks) as loop:
            if not weight_format.table:
                prefetch(builder, weight_format, ahead, pace, gap, loop.index)
            start = at(builder, x, loop.index, 4 * BLOCK)
            source = at(builder, wide, loop.index, 4 * BLOCK * ROWS)
            starts = [at(builder, start, token, x_pitch) for token in range(tokens)]
            for part in range(_PARTS):
                values = [
                    load(builder, row_start, VECTOR, 4 * LANES * part) for row_start in starts
                ]
                for row in range(ROWS):
                    weights = load(builder, source, VECTOR, 4 * LANES * (part * ROWS + row))
                    for token in range(tokens):
                        sums.add(token, row, values[token], weights)
        sums.add_to(out, out_pitch)

    return procedure(9)(emit)
