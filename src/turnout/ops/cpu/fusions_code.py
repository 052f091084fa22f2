"""Writes the results of a product, through its fused activation and residual."""

from typing import Any

from turnout.ops.cpu.language_code import (
    F32,
    INTEGER,
    inlined,
    load,
    pointer,
    primitive,
    shuffle,
    splat,
)
from turnout.ops.cpu.product import Job
from turnout.ops.cpu.storage_code import storage
from turnout.ops.cpu.vectors_code import (
    LANES,
    broadcast,
    get,
    maximum,
    minimum,
    sigmoid,
    silu,
    vector,
)


@primitive(vector(INTEGER))
def _every_other(builder: Any, address: Any) -> Any:
    """Loads every other float from an address on."""
    # The second load ends at the last float that is wanted.
    low = get(builder, address)
    high = get(builder, builder.add(address, address.type(4 * (LANES - 1))))
    picks = [index + (index >= LANES) for index in range(0, 2 * LANES, 2)]
    return shuffle(builder, low, high, picks)


@primitive(vector(vector, vector, INTEGER))
def _swiglu_oai(builder: Any, gate: Any, up: Any, settings: Any) -> Any:
    """Returns gpt-oss's form of SwiGLU, given the address of its limit and alpha."""
    limit, alpha = (
        broadcast(builder, load(builder, pointer(builder, settings), F32, offset))
        for offset in (0, 4)
    )
    gate = minimum(builder, limit, gate)
    up = minimum(builder, limit, maximum(builder, builder.fneg(limit), up))
    activated = builder.fmul(gate, sigmoid(builder, builder.fmul(alpha, gate)))
    return builder.fmul(activated, builder.fadd(up, splat(up, 1.0)))


def result_writer(dtype: str) -> Any:
    """Returns a function that takes what the product's `finish` does, and writes those rows."""
    size, _, _, read, write = storage(dtype)

    @inlined
    def write_results(job: Job, slot: int, first: int, rows: int, sums: int, step: int) -> None:
        # Two interleaved rows give one result. A task's rows are even in number.
        start = size * ((slot * job.outputs + first) >> job.interleaved)
        results = rows >> job.interleaved
        for index in range(0, results, LANES):
            values = get(sums + 4 * index)
            if job.parts == 2 or job.interleaved:
                if job.interleaved:
                    gate = _every_other(sums + 8 * index)
                    up = _every_other(sums + 8 * index + 4)
                else:
                    gate = values
                    up = get(sums + step + 4 * index)
                if job.swiglu_oai:
                    values = _swiglu_oai(gate, up, job.swiglu_oai)
                else:
                    values = silu(gate) * up
            if job.residual:
                values += read(job.residual + start, index, results)
            write(job.out + start, index, results, values)

    return write_results
