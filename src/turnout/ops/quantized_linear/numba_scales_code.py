"""Reads a quantized weight's scales on a CPU, for a run of rows at a time.

weight = value * scale + offset, where the offset is the zero point times the scale, negated. The
scales' dtype and the group size are read as the code runs, so that few variants are compiled.
"""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from turnout.ops.cpu.language_code import F32, I64, INTEGER, fetch, primitive, record_type, store
from turnout.ops.cpu.product import ROW_STEP, Job
from turnout.ops.cpu.program import LINE
from turnout.ops.cpu.storage_code import storage
from turnout.ops.cpu.tiles_code import RUN, ScaleTable, at
from turnout.ops.quantized_linear.numba import CodeType, table_entry_bytes
from turnout.ops.quantized_linear.numba_values_code import VALUE_FACTORS
from turnout.ops.quantized_linear.op import SCALE_DTYPES

JOB = record_type(Job)
RUN_VECTOR = ir.VectorType(F32, RUN)
OFFSETS = 4 * ROW_STEP  # the bytes from a scale in the table to its offset
_FRACTION_BITS = 42  # which divide exactly up to 2 ** 21


def unpack_job(builder: Any, job: Any) -> Any:
    """Returns a Job of LLVM's values."""
    return Job(*cgutils.unpack_tuple(builder, job))


class RunScales:
    """Emits the reads of the scales of RUN rows from `row` on. Rows that do not exist get 0."""

    def __init__(self, builder: Any, code_type: CodeType, job: Any, row: Any) -> None:
        self._builder = builder
        self._job = job
        self._row = row
        self._outputs = builder.mul(job.outputs, job.parts)
        self._code_type = code_type

    def for_each_dtype(self) -> Iterator[str]:
        """Emits a branch for each dtype that the scales may have, and yields its name."""
        builder = self._builder
        for index, dtype in enumerate(SCALE_DTYPES):
            with builder.if_then(builder.icmp_signed("==", self._job.scale_dtype, I64(index))):
                yield str(dtype).removeprefix("torch.")

    def read(self, dtype: str, group: Any) -> list[Any]:
        """Returns a group's scales, followed by its offsets if it has zero points."""
        builder = self._builder
        factors = RUN_VECTOR([VALUE_FACTORS.get(self._code_type, 1.0)] * RUN)
        if self._code_type == "fp4":
            factors = builder.fmul(self._read("float32", self._job.global_scales, I64(0)), factors)
        scales = builder.fmul(self._read(dtype, self._job.scales, group), factors)
        if self._code_type != "uint4":
            return [scales]
        zero_points = self._read("uint8", self._job.zero_points, group)
        return [scales, builder.fmul(builder.fneg(zero_points), scales)]

    def _read(self, dtype: str, tensor: Any, group: Any) -> Any:
        """Reads the run's part of a [groups, outputs] tensor, and prefetches later runs' parts."""
        builder = self._builder
        stored = storage(dtype, RUN)
        row_bytes = builder.mul(self._outputs, I64(stored.size))
        start = builder.add(tensor, builder.mul(group, row_bytes))
        fetch(builder, at(builder, at(builder, start, self._row, stored.size), LINE, 1))
        return stored.read(builder, start, self._row, self._outputs)


def scale_table(code_type: CodeType, span: int) -> ScaleTable:
    """Returns the product's table for a weight whose groups are multiples of `span` inputs."""
    entry_bytes = table_entry_bytes(code_type)

    @primitive(types.void(JOB, INTEGER, INTEGER))
    def fill(builder: Any, packed_job: Any, row: Any, table: Any) -> None:
        job = unpack_job(builder, packed_job)
        run_scales = RunScales(builder, code_type, job, row)
        entries = builder.udiv(job.inputs, I64(span))
        # A division for each entry would be slow, so it multiplies by the reciprocal.
        group_entries = builder.udiv(job.group_size, I64(span))
        reciprocal = builder.add(builder.udiv(I64(1 << _FRACTION_BITS), group_entries), I64(1))
        for dtype in run_scales.for_each_dtype():
            with cgutils.for_range(builder, entries) as loop:
                group = builder.lshr(builder.mul(loop.index, reciprocal), I64(_FRACTION_BITS))
                entry = at(builder, table, loop.index, entry_bytes)
                for index, vector in enumerate(run_scales.read(dtype, group)):
                    store(builder, entry, vector, index * OFFSETS)

    return ScaleTable(span, entry_bytes, fill)
