"""Reads a quantized weight's scales on a CPU, for a run of rows at a time.

weight = value * scale + offset, where the offset is the zero point times the scale, negated. The
scales' dtype and the group size are read as the code runs, so that few variants are compiled.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from turnout.ops.cpu.language_code import F32, I64, INTEGER, fetch, primitive, splat, store
from turnout.ops.cpu.product import ROW_STEP, Job
from turnout.ops.cpu.program import LINE
from turnout.ops.cpu.storage_code import FLOAT8_FACTOR, storage
from turnout.ops.cpu.tiles_code import RUN, ScaleTable, at
from turnout.ops.quantized_linear.format import INT4_ZERO
from turnout.ops.quantized_linear.numba import table_entry_bytes
from turnout.ops.quantized_linear.op import SCALE_DTYPES

JOB = types.BaseTuple.from_types([INTEGER] * len(Job._fields), Job)
RUN_VECTOR = ir.VectorType(F32, RUN)
OFFSETS = 4 * ROW_STEP  # the bytes from a scale in the table to its offset
# The code that widens weights gives their values divided by these, which the scales make up for.
VALUE_FACTORS = {"fp8": FLOAT8_FACTOR, "int8": 1.0, "int4": 1.0, "fp4": 0.5}


def unpack_job(builder: Any, job: Any) -> Any:
    """Returns a Job of LLVM's values."""
    return Job(*cgutils.unpack_tuple(builder, job))


class RunScales:
    """Emits the reads of the scales of RUN rows from `row` on. Rows that do not exist get 0."""

    def __init__(self, builder: Any, weight_type: str, job: Any, row: Any) -> None:
        self._builder = builder
        self._has_offsets = weight_type == "int4"
        self._job = job
        self._row = row
        self._outputs = builder.mul(job.outputs, job.parts)
        self._factors = RUN_VECTOR([VALUE_FACTORS[weight_type]] * RUN)
        if weight_type == "fp4":
            global_scales = self._read("float32", job.global_scales, I64(0))
            self._factors = builder.fmul(global_scales, self._factors)

    def read(self, group: Any) -> list[Any]:
        """Returns a group's scales, followed by its offsets if the weight type has them."""
        builder = self._builder
        cell = cgutils.alloca_once_value(builder, RUN_VECTOR(None))
        for index, dtype in enumerate(SCALE_DTYPES):
            with builder.if_then(builder.icmp_signed("==", self._job.scale_dtype, I64(index))):
                name = str(dtype).removeprefix("torch.")
                builder.store(self._read(name, self._job.scales, group), cell)
        scales = builder.fmul(builder.load(cell), self._factors)
        if not self._has_offsets:
            return [scales]

        builder.store(splat(scales, float(INT4_ZERO)), cell)
        with builder.if_then(cgutils.is_not_null(builder, self._job.zero_points)):
            builder.store(self._read("uint8", self._job.zero_points, group), cell)
        return [scales, builder.fmul(builder.fneg(builder.load(cell)), scales)]

    def _read(self, dtype: str, tensor: Any, group: Any) -> Any:
        """Reads the run's part of a [groups, outputs] tensor, and prefetches later runs' parts."""
        builder = self._builder
        stored = storage(dtype, RUN)
        row_bytes = builder.mul(self._outputs, I64(stored.size))
        start = builder.add(tensor, builder.mul(group, row_bytes))
        fetch(builder, at(builder, at(builder, start, self._row, stored.size), LINE, 1))
        return stored.read(builder, start, self._row, self._outputs)


def scale_table(weight_type: str, span: int) -> ScaleTable:
    """Returns the product's table for a weight whose groups are multiples of `span` inputs."""
    entry_bytes = table_entry_bytes(weight_type)

    @primitive(types.void(JOB, INTEGER, INTEGER))
    def fill(builder: Any, packed_job: Any, row: Any, table: Any) -> None:
        job = unpack_job(builder, packed_job)
        run_scales = RunScales(builder, weight_type, job, row)
        entries = builder.udiv(job.inputs, I64(span))
        group_entries = builder.udiv(job.group_size, I64(span))
        with cgutils.for_range_slice(builder, I64(0), entries, group_entries) as (first, group):
            vectors = run_scales.read(group)
            end = builder.add(first, group_entries)
            stop = builder.select(builder.icmp_signed("<", end, entries), end, entries)
            with cgutils.for_range_slice(builder, first, stop, I64(1)) as (entry, _):
                for index, vector in enumerate(vectors):
                    store(builder, at(builder, table, entry, entry_bytes), vector, index * OFFSETS)

    return ScaleTable(span, entry_bytes, fill)
