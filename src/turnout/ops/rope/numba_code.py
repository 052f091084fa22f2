"""CPU code for `rope`.

A token's cosines and sines are made once, in scratch memory, for all of its heads.
"""

from typing import Any

from numba import float32

from turnout.ops.attention.cache import MIN_SCALE
from turnout.ops.cpu.language_code import entry, floats, inlined, int32s, int64s, reader
from turnout.ops.cpu.storage_code import storage
from turnout.ops.cpu.vectors_code import (
    LANES,
    broadcast,
    cos,
    fma,
    get,
    maximum,
    put,
    reduce_max,
    reduce_sum,
    rsqrt,
    sin,
)
from turnout.ops.quantized_linear.format import FP8_MAX
from turnout.ops.rope.numba import Heads, Job

_job = reader(Job)
_heads = reader(Heads)
_JOB_BYTES = 8 * len(Job._fields)
_HEADS_BYTES = 8 * len(Heads._fields)


@inlined
def _cos_and_sin(job: Job, token: int, cosines: int, sines: int) -> None:
    """Writes one token's cosines and sines."""
    for pair in range(job.pairs):
        at = int64s(job.axes)[pair] * job.axis_stride + token * job.token_stride
        position = (
            int64s(job.positions)[at] if job.position_bytes == 8 else int32s(job.positions)[at]
        )
        floats(sines)[pair] = float32(position) * floats(job.frequencies)[pair]
    for at in range(0, 4 * job.pairs, 4 * LANES):
        angles = get(sines + at)
        put(cosines + at, cos(angles) * broadcast(job.amplitude))
        put(sines + at, sin(angles) * broadcast(job.amplitude))


def worker(dtype: str, cache_dtype: str) -> Any:
    """Compiles the worker, whose task is `job.rows` tokens."""
    size, _, _, read, write = storage(dtype)
    cache_size, _, _, _, write_cache = storage(cache_dtype)
    is_quantized = cache_size == 1

    @inlined
    def normalise(job: Job, head: int, weight: int) -> None:
        squares = broadcast(0)
        for at in range(0, job.head_dim, LANES):
            values = read(head, at, job.head_dim)
            squares = fma(values, values, squares)
        scale = rsqrt(broadcast(reduce_sum(squares) / job.head_dim + job.eps))
        for at in range(0, job.head_dim, LANES):
            factors = read(weight, at, job.head_dim) + broadcast(job.weight_offset)
            write(head, at, job.head_dim, read(head, at, job.head_dim) * scale * factors)

    @inlined
    def find_scale(job: Job, head: int) -> Any:
        """Returns the scale that makes a head's largest magnitude the largest code."""
        largest = broadcast(0)
        for at in range(0, job.head_dim, LANES):
            values = read(head, at, job.head_dim)
            largest = maximum(maximum(values, broadcast(0) - values), largest)
        return max(reduce_max(largest) / float32(FP8_MAX), float32(MIN_SCALE))

    @inlined
    def store(job: Job, heads: Heads, index: int, head: int, slot: int) -> None:
        """Writes head number `index` of a token, which is at `head`, to the cache."""
        head_block = slot // job.cache_block * heads.number + index
        row = head_block * job.cache_block + slot % job.cache_block
        scale = float32(1)
        if is_quantized:
            static = heads.static_scales
            scale = floats(static)[index] if static else find_scale(job, head)
            floats(heads.scales)[row] = scale
        target = heads.cache + cache_size * row * job.head_dim
        for at in range(0, job.head_dim, LANES):
            write_cache(target, at, job.head_dim, read(head, at, job.head_dim) / broadcast(scale))

    @entry
    def rope(job_address: int, task: int, cosines: int) -> None:
        job = _job(job_address)
        sines = cosines + 4 * ((job.pairs + LANES - 1) // LANES * LANES)
        for token in range(task * job.rows, min((task + 1) * job.rows, job.tokens)):
            _cos_and_sin(job, token, cosines, sines)
            slot = int32s(job.slots)[token] if job.slots else -1
            for part in range(3):
                heads = _heads(job_address + _JOB_BYTES + part * _HEADS_BYTES)
                for index in range(heads.number):
                    head = heads.start + size * (
                        token * heads.token_stride + index * heads.head_stride
                    )
                    if heads.weight:
                        normalise(job, head, heads.weight)
                    for at in range(0, job.pairs if part < 2 else 0, LANES):
                        x = read(head, at, job.pairs)
                        y = read(head + size * job.pairs, at, job.pairs)
                        cosine = get(cosines + 4 * at)
                        sine = get(sines + 4 * at)
                        write(head, at, job.pairs, x * cosine - y * sine)
                        write(head + size * job.pairs, at, job.pairs, y * cosine + x * sine)
                    if heads.cache and slot >= 0:
                        store(job, heads, index, head, slot)

    return rope
