"""CPU code for `norm`."""

from typing import Any

from turnout.ops.cpu.language_code import entry, reader
from turnout.ops.cpu.storage_code import storage
from turnout.ops.cpu.vectors_code import LANES, broadcast, fma, lanes, reduce_sum, rsqrt, select_ge
from turnout.ops.norm.numba import Job

_job = reader(Job)


def worker(dtype: str) -> Any:
    """Compiles the worker, whose task is `job.rows` tokens."""
    size, _, _, read, write = storage(dtype)

    @entry
    def norm(job_address: int, task: int, scratch: int) -> None:
        job = _job(job_address)
        zero = broadcast(0)
        for token in range(task * job.rows, min((task + 1) * job.rows, job.tokens)):
            start = size * token * job.size
            x = job.x + start
            mean = zero
            squares = zero
            if job.residual:
                x = job.residual + start
                for at in range(0, job.size, LANES):
                    write(
                        x, at, job.size, read(x, at, job.size) + read(job.x + start, at, job.size)
                    )
            if job.bias:
                for at in range(0, job.size, LANES):
                    mean += read(x, at, job.size)
                mean = broadcast(reduce_sum(mean) / job.size)
            for at in range(0, job.size, LANES):
                values = select_ge(
                    lanes(), broadcast(job.size - at), zero, read(x, at, job.size) - mean
                )
                squares = fma(values, values, squares)
            scale = rsqrt(broadcast(reduce_sum(squares) / job.size + job.eps))
            for at in range(0, job.size, LANES):
                factors = read(job.weight, at, job.size) + broadcast(job.weight_offset)
                values = (read(x, at, job.size) - mean) * scale * factors
                if job.bias:
                    values += read(job.bias, at, job.size)
                write(job.out + start, at, job.size, values)

    return norm
