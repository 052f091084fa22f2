"""CPU code for `linear`: how weights widen, and the inputs after the last block."""

from typing import Any

from llvmlite import ir

from turnout.ops.cpu.fusions_code import result_writer
from turnout.ops.cpu.language_code import floats, has, inlined, load, splat
from turnout.ops.cpu.product import BLOCK, Job
from turnout.ops.cpu.product_code import make_worker
from turnout.ops.cpu.storage_code import storage
from turnout.ops.cpu.tiles_code import PAIRS, Format
from turnout.ops.cpu.vectors_code import LANES, VECTOR, reduce_sum


def _format(dtype: str, weights: str, unit: str) -> Format:
    """Returns how the product reads weights of this dtype on this processor."""
    stored = storage(weights)

    def pairs(builder: Any, block: Any, scale: Any) -> list[Any]:
        return [load(builder, block, PAIRS, 2 * start) for start in range(0, BLOCK, 2 * LANES)]

    def from_pairs(builder: Any, block: Any, scale: Any) -> list[Any]:
        """Widens a block by a shift for its even weights and a mask for its odd ones.

        That way no value changes its lane.
        """
        halves = []
        for pair in pairs(builder, block, scale):
            halves.append(builder.shl(pair, splat(pair, 16)))
            halves.append(builder.and_(pair, splat(pair, 0xFFFF0000)))
        return [builder.bitcast(half, VECTOR) for half in halves]

    def in_order(builder: Any, block: Any, scale: Any) -> list[Any]:
        kind = ir.VectorType(stored.element, LANES)
        return [
            stored.widen(builder, load(builder, block, kind, stored.size * at))
            for at in range(0, BLOCK, LANES)
        ]

    if weights != "bfloat16":
        return Format(stored.size * BLOCK, in_order)
    if dtype == weights and has("avx512f") and has("avx512bf16"):
        return Format(2 * BLOCK, pairs, paired=True, amx=unit == "amx" and has("amx-bf16"))
    order = sorted(range(BLOCK), key=lambda weight: (weight // (2 * LANES), weight % 2))
    return Format(2 * BLOCK, from_pairs, order)


def worker(dtype: str, weights: str, unit: str) -> Any:
    """Compiles the worker for activations of `dtype`, on the "amx" or "vectors" unit."""
    size, _, _, read, _ = storage(dtype)
    write_results = result_writer(dtype)
    weight_size, _, _, read_weights, _ = storage(weights)

    @inlined
    def finish(job: Job, token: int, first: int, rows: int, sums: int, step: int) -> None:
        """Adds the inputs after the last whole block, applies the fusions and writes the rows."""
        for column in range(job.inputs // BLOCK * BLOCK, job.inputs, LANES):
            values = read(job.x + size * token * job.inputs, column, job.inputs)
            for index in range(job.parts * rows):
                part = index // rows
                row = index % rows
                weight = job.weight + weight_size * (part * job.outputs + first + row) * job.inputs
                floats(sums + part * step)[row] += reduce_sum(
                    values * read_weights(weight, column, job.inputs)
                )
        write_results(job, token, first, rows, sums, step)

    return make_worker(_format(dtype, weights, unit), dtype, finish)
