"""CPU code for `activation`."""

from typing import Any

from turnout.ops.activation.numba import Job
from turnout.ops.cpu.language_code import entry, reader
from turnout.ops.cpu.storage_code import storage
from turnout.ops.cpu.vectors_code import LANES, silu

_job = reader(Job)


def worker(dtype: str) -> Any:
    size, _, _, read, write = storage(dtype)

    @entry
    def activation(message: int, task: int, scratch: int) -> None:
        job = _job(message)
        for token in range(task * job.rows, min((task + 1) * job.rows, job.tokens)):
            gates, out = job.gate_up + 2 * size * token * job.size, job.out + size * token * job.size
            for at in range(0, job.size, LANES):
                gate, up = read(gates, at, job.size), read(gates + size * job.size, at, job.size)
                write(out, at, job.size, silu(gate) * up)

    return activation
