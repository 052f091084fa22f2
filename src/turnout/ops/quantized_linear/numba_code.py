"""CPU code for `quantized_linear`: how weights widen, and the inputs after the last block."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from turnout.ops.cpu.fusions_code import result_writer
from turnout.ops.cpu.language_code import (
    F32,
    I8,
    I16,
    I32,
    I64,
    INTEGER,
    call,
    has,
    inlined,
    load,
    pointer,
    primitive,
    shuffle,
    store,
)
from turnout.ops.cpu.nibbles_code import look_up_floats
from turnout.ops.cpu.product import BLOCK, Job
from turnout.ops.cpu.product_code import make_worker
from turnout.ops.cpu.storage_code import storage
from turnout.ops.cpu.tiles_code import PAIRS, RUN, Format, ScaleTable, Unscaled, at
from turnout.ops.cpu.vectors_code import LANES, VECTOR, broadcast, fma
from turnout.ops.quantized_linear.format import INT4_ZERO
from turnout.ops.quantized_linear.numba import CodeType
from turnout.ops.quantized_linear.numba_scales_code import (
    JOB,
    OFFSETS,
    RUN_VECTOR,
    RunScales,
    scale_table,
    unpack_job,
)
from turnout.ops.quantized_linear.numba_values_code import (
    CONVERSIONS,
    NIBBLE_VALUES,
    decode,
    uint4_multipliers,
    uint4_terms,
)

_CODES = ir.VectorType(I8, BLOCK)
_HALVES = ir.VectorType(I16, BLOCK)
_STARTS = range(0, BLOCK, LANES)


def _codes_per_byte(code_type: CodeType) -> int:
    return 2 if code_type in NIBBLE_VALUES else 1


def _read_scales(builder: Any, table: ScaleTable, scale: Any, columns: Sequence[int]) -> list[Any]:
    """Returns the scales for these columns of a block, followed by their offsets if any."""
    entries = [column // table.span for column in columns]

    def for_lanes(offset: int) -> Any:
        vector = VECTOR(None)
        for entry in sorted(set(entries)):
            value = broadcast(
                builder, load(builder, scale, F32, entry * table.entry_bytes + offset)
            )
            picks = [lane + LANES * (entries[lane] == entry) for lane in range(LANES)]
            vector = shuffle(builder, vector, value, picks)
        return vector

    return [for_lanes(offset) for offset in range(0, table.entry_bytes, OFFSETS)]


def _scaled(
    builder: Any, table: ScaleTable, scale: Any, values: Any, columns: Sequence[int]
) -> Any:
    """Returns the weights for a vector of values, which are in these columns of their block."""
    scales, *offsets = _read_scales(builder, table, scale, columns)
    return fma(builder, values, scales, *offsets) if offsets else builder.fmul(values, scales)


def _by_conversion(code_type: CodeType, table: ScaleTable) -> Format:
    """Returns the format that converts each code to a float, and then scales it."""
    read_values, order = CONVERSIONS[code_type]
    columns = [order[start : start + LANES] for start in _STARTS]

    def widen(builder: Any, block: Any, scale: Any) -> list[Any]:
        vectors = zip(read_values(builder, block), columns, strict=True)
        return [_scaled(builder, table, scale, values, lanes) for values, lanes in vectors]

    def read_scales(builder: Any, scale: Any) -> list[Any]:
        return _read_scales(builder, table, scale, columns[0])

    floats = Format(BLOCK // _codes_per_byte(code_type), widen, order, table=table)
    entries = {tuple(column // table.span for column in lanes) for lanes in columns}
    if len(entries) > 1 or LANES == 16:  # with AVX-512, widening costs little
        return floats
    unscaled = Unscaled(read_values, read_scales)
    if code_type in ("int4", "uint4"):
        zero_point = INT4_ZERO if code_type == "int4" else 0
        unscaled = Unscaled(uint4_terms, read_scales, uint4_multipliers, zero_point)
    return floats._replace(unscaled=unscaled)


def _repeated_words(builder: Any, block: Any, first: int, count: int) -> Any:
    """Returns a vector that repeats some of a block's 32-bit words, which takes only a load."""
    words = load(builder, block, ir.VectorType(I32, count), 4 * first)
    return shuffle(builder, words, words, [lane % count for lane in range(LANES)])


def _by_look_up(code_type: CodeType, table: ScaleTable) -> Format:
    """Returns the format that scales the 16 values of a nibble, and then looks each code up.

    It needs AVX-512, and a span of whole vectors.
    """
    words = min(table.span, BLOCK) // 8  # of a block that share a scale
    order = [
        8 * (index // (8 * words) * words + index % words) + index // words % 8
        for index in range(BLOCK)
    ]

    def widen(builder: Any, block: Any, scale: Any) -> list[Any]:
        vectors = []
        for start in _STARTS:
            columns = order[start : start + LANES]
            weights = _scaled(builder, table, scale, VECTOR(NIBBLE_VALUES[code_type]), columns)
            codes = _repeated_words(builder, block, columns[0] // 8, words)
            shifts = codes.type([4 * (column % 8) for column in columns])
            vectors.append(look_up_floats(builder, weights, builder.lshr(codes, shifts)))
        return vectors

    return Format(BLOCK // 2, widen, order, table=table)


def _rounded_to_pairs(floats: Format) -> Format:
    """Returns the format that rounds another's weights to bfloat16."""

    def widen(builder: Any, block: Any, scale: Any) -> list[Any]:
        low, high = floats.widen(builder, block, scale)
        halves = call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", _HALVES, high, low)
        return [builder.bitcast(halves, PAIRS)]

    return floats._replace(widen=widen, paired=True)


def _format(code_type: CodeType, span: int, unit: str) -> Format:
    """Returns how the product reads weights of this type on this processor."""
    table = scale_table(code_type, span)
    if code_type in NIBBLE_VALUES and LANES == 16 and span >= LANES:
        floats = _by_look_up(code_type, table)
    else:
        floats = _by_conversion(code_type, table)
    if unit == "amx" and has("avx512f") and has("avx512bf16") and has("amx-bf16"):
        return floats._replace(amx=True, for_amx=_rounded_to_pairs(floats))
    return floats


def _column_adder(dtype: str, code_type: CodeType) -> Any:
    """Returns a primitive that adds one input's products with a run of rows to their sums.

    It takes the job, the token, the input, the first row, the number of rows, and the sums.
    """
    codes_per_byte = I64(_codes_per_byte(code_type))
    stored = storage(dtype)

    def read_values(builder: Any, job: Any, column: Any, row: Any, rows: Any) -> Any:
        row_bytes = builder.udiv(job.inputs, codes_per_byte)
        first = at(builder, job.weight, builder.udiv(column, codes_per_byte), 1)
        shift = builder.trunc(builder.mul(builder.urem(column, codes_per_byte), I64(4)), I8)
        cell = cgutils.alloca_once_value(builder, _CODES(None))
        with cgutils.for_range(builder, rows) as loop:
            code = builder.load(at(builder, first, builder.add(row, loop.index), row_bytes))
            if code_type in NIBBLE_VALUES:
                code = builder.and_(builder.lshr(code, shift), I8(15))
            builder.store(builder.insert_element(builder.load(cell), code, loop.index), cell)
        values = decode(builder, code_type, builder.load(cell))
        return shuffle(builder, values, values, range(RUN))

    def emit(builder: Any, packed_job: Any, *arguments: Any) -> None:
        token, column, row, rows, sums = arguments
        job = unpack_job(builder, packed_job)
        index = builder.add(builder.mul(token, job.inputs), column)
        x = load(builder, at(builder, job.x, index, stored.size), ir.VectorType(stored.element, 1))
        x = stored.widen(builder, shuffle(builder, x, x, [0] * RUN))
        values = read_values(builder, job, column, row, rows)
        target = pointer(builder, sums)
        run_scales = RunScales(builder, code_type, job, row)
        for scale_dtype in run_scales.for_each_dtype():
            scales, *offsets = run_scales.read(scale_dtype, builder.udiv(column, job.group_size))
            weights = builder.fmul(values, scales)
            if offsets:
                weights = builder.fadd(weights, *offsets)
            products = builder.fmul(weights, x)
            store(builder, target, builder.fadd(load(builder, target, RUN_VECTOR), products))

    return primitive(types.void(JOB, *[INTEGER] * 5))(emit)


def worker(dtype: str, code_type: CodeType, span: str, unit: str) -> Any:
    """Compiles the worker for activations of `dtype`, on the "amx" or "vectors" unit."""
    add_column = _column_adder(dtype, code_type)
    write_results = result_writer(dtype)

    @inlined
    def finish(job: Job, token: int, first: int, rows: int, sums: int, step: int) -> None:
        """Adds the inputs after the last whole block, applies the fusions and writes the rows."""
        for column in range(job.inputs // BLOCK * BLOCK, job.inputs):
            for part in range(job.parts):
                for run in range(0, rows, RUN):
                    row = part * job.outputs + first + run
                    run_sums = sums + part * step + 4 * run
                    add_column(job, token, column, row, min(rows - run, RUN), run_sums)
        write_results(job, token, first, rows, sums, step)

    return make_worker(_format(code_type, int(span), unit), dtype, finish)
