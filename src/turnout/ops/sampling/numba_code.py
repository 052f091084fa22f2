"""CPU code for `sampling`.

Nothing is sorted: top-k and top-p each find their lowest logit by bisection.
"""

import math
from typing import Any

from numba import float32, types

from turnout.ops.cpu.language_code import (
    F32,
    I32,
    INTEGER,
    entry,
    floats,
    inlined,
    int32s,
    primitive,
    reader,
)
from turnout.ops.cpu.storage_code import storage
from turnout.ops.cpu.vectors_code import (
    LANES,
    broadcast,
    exp,
    get,
    lanes,
    maximum,
    put,
    reduce_max,
    reduce_sum,
    select_ge,
)
from turnout.ops.sampling.numba import Job
from turnout.ops.sampling.op import NO_TOKEN

_job = reader(Job)
_STEP = 4 * LANES
_INFINITY = 0x7F800000


@primitive(types.float32(INTEGER))
def _ranked(builder: Any, rank: Any) -> Any:
    """Returns the float of this rank: 0 gives 0, and ±_INFINITY give the infinities."""
    rank = builder.trunc(rank, I32)
    negative = builder.icmp_signed("<", rank, I32(0))
    bits = builder.select(negative, builder.sub(I32(-(2**31)), rank), rank)
    return builder.bitcast(bits, F32)


@inlined
def _keep_highest(logits: int, weights: int, end: int, target: float, counting: bool) -> None:
    """Zeroes all weights but those of the fewest highest logits that reach `target`.

    The target is their number if `counting`, and otherwise their total weight.
    """
    low = -_INFINITY
    high = _INFINITY
    zero = broadcast(0)
    while high - low > 1:
        middle = (low + high) >> 1
        threshold = broadcast(_ranked(middle))
        sums = zero
        for at in range(0, end, _STEP):
            sums += select_ge(
                get(logits + at), threshold, broadcast(1) if counting else get(weights + at), zero
            )
        if reduce_sum(sums) >= target:
            low = middle
        else:
            high = middle
    for at in range(0, end, _STEP):
        put(
            weights + at,
            select_ge(get(logits + at), broadcast(_ranked(low)), get(weights + at), zero),
        )


@inlined
def _draw(job: Job, row: int, logits: int, end: int, best: float) -> int:
    """Returns the token that the row's draw falls on, after its filters."""
    weights = logits + end
    zero = broadcast(0)
    for at in range(0, end, _STEP):
        values = exp((get(logits + at) - broadcast(best)) / broadcast(floats(job.temperature)[row]))
        put(weights + at, select_ge(values, broadcast(floats(job.min_p)[row]), values, zero))
    top_k = int32s(job.top_k)[row]
    top_p = floats(job.top_p)[row]
    for counting in (True, False):
        if 0 < top_k < job.vocab_size if counting else top_p < 1:
            sums = zero
            for at in range(0, end, _STEP):
                sums += get(weights + at)
            target = float32(top_k) if counting else top_p * reduce_sum(sums)
            _keep_highest(logits, weights, end, target, counting)
    mass = 0.0
    last = 0
    for at in range(0, end, _STEP):
        mass += reduce_sum(get(weights + at))
    mass *= floats(job.draw)[row]
    for at in range(0, end, _STEP):
        part = reduce_sum(get(weights + at))
        if part > 0:
            last = at
            if mass < part:
                break
            mass -= part
    token = NO_TOKEN
    # Whatever the rounding, this finds a token with some weight.
    for candidate in range(last // 4, last // 4 + LANES):
        if floats(weights)[candidate] > 0 and mass >= 0:
            token = candidate
            mass -= floats(weights)[candidate]
    return token


def worker(dtype: str) -> Any:
    """Compiles the worker, whose task is one row."""
    size, _, _, read, _ = storage(dtype)

    @entry
    def sampling(job_address: int, row: int, logits: int) -> None:
        job = _job(job_address)
        lowest = broadcast(-math.inf)
        row_logits = job.logits + size * row * job.vocab_size
        highest = lowest
        has_nan = broadcast(0)
        end = 0
        for at in range(0, job.vocab_size, LANES):
            values = select_ge(
                lanes(),
                broadcast(job.vocab_size - at),
                lowest,
                read(row_logits, at, job.vocab_size),
            )
            highest = maximum(values, highest)
            has_nan = select_ge(values, lowest, has_nan, broadcast(1))
            put(logits + end, values)
            end += _STEP
        best = reduce_max(highest)
        token = 0
        if reduce_max(has_nan) or abs(best) == math.inf:
            token = NO_TOKEN
        elif floats(job.temperature)[row] > 0:
            token = _draw(job, row, logits, end, best)
        else:
            while reduce_max(get(logits + 4 * token)) < best:
                token += LANES
            while floats(logits)[token] < best:
                token += 1
        int32s(job.tokens)[row] = token

    return sampling
