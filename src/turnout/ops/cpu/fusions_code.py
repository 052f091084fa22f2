"""Writes the results of a linear layer, through its fused activation and residual."""

from typing import Any

from turnout.ops.cpu.language_code import inlined
from turnout.ops.cpu.product import Job
from turnout.ops.cpu.storage_code import storage
from turnout.ops.cpu.vectors_code import LANES, get, silu


def result_writer(dtype: str) -> Any:
    """Returns a function that takes what the product's `finish` does, and writes those rows."""
    size, _, _, read, write = storage(dtype)

    @inlined
    def write_results(job: Job, token: int, first: int, rows: int, sums: int, step: int) -> None:
        start = size * (token * job.outputs + first)
        for row in range(0, rows, LANES):
            values = get(sums + 4 * row)
            if job.parts == 2:
                values = silu(values) * get(sums + step + 4 * row)
            if job.residual:
                values += read(job.residual + start, row, rows)
            write(job.out + start, row, rows, values)

    return write_results
