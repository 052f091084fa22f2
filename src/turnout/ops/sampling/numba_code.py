"""CPU code for `sampling`. Nothing is sorted: top-k and top-p each find their least logit by bisection."""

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
    exp,
    get,
    if_at_least,
    lanes,
    larger,
    largest,
    put,
    spread,
    total,
)
from turnout.ops.sampling.numba import Job
from turnout.ops.sampling.op import NO_TOKEN

_job, _STEP = reader(Job), 4 * LANES
_INFINITY = 0x7F800000


@primitive(types.float32(INTEGER))
def _ranked(builder: Any, rank: Any) -> Any:
    """Floats in their order: 0 gives 0, and ±_INFINITY the infinities."""
    rank = builder.trunc(rank, I32)
    return builder.bitcast(
        builder.select(
            builder.icmp_signed("<", rank, I32(0)), builder.sub(I32(-(2**31)), rank), rank
        ),
        F32,
    )


@inlined
def _keep_highest(logits: int, weights: int, end: int, wanted: float, counting: bool) -> None:
    """Zero the weights of all but the fewest highest logits whose number, or else weight, reaches `wanted`."""
    low, high, zero = -_INFINITY, _INFINITY, spread(0)
    while high - low > 1:
        middle = (low + high) >> 1
        least, sums = spread(_ranked(middle)), zero
        for at in range(0, end, _STEP):
            sums += if_at_least(
                get(logits + at), least, spread(1) if counting else get(weights + at), zero
            )
        if total(sums) >= wanted:
            low = middle
        else:
            high = middle
    for at in range(0, end, _STEP):
        put(
            weights + at,
            if_at_least(get(logits + at), spread(_ranked(low)), get(weights + at), zero),
        )


@inlined
def _draw(job: Job, row: int, logits: int, end: int, best: float) -> int:
    weights, zero = logits + end, spread(0)
    for at in range(0, end, _STEP):
        values = exp((get(logits + at) - spread(best)) / spread(floats(job.temperature)[row]))
        put(weights + at, if_at_least(values, spread(floats(job.min_p)[row]), values, zero))
    top_k, top_p = int32s(job.top_k)[row], floats(job.top_p)[row]
    for counting in (True, False):
        if 0 < top_k < job.vocab_size if counting else top_p < 1:
            sums = zero
            for at in range(0, end, _STEP):
                sums += get(weights + at)
            _keep_highest(
                logits, weights, end, float32(top_k) if counting else top_p * total(sums), counting
            )
    mass, last = 0.0, 0
    for at in range(0, end, _STEP):
        mass += total(get(weights + at))
    mass *= floats(job.draw)[row]
    for at in range(0, end, _STEP):
        part = total(get(weights + at))
        if part > 0:
            last = at
            if mass < part:
                break
            mass -= part
    token = NO_TOKEN
    for each in range(
        last // 4, last // 4 + LANES
    ):  # whatever the rounding, a token with some weight
        if floats(weights)[each] > 0 and mass >= 0:
            token = each
            mass -= floats(weights)[each]
    return token


def worker(dtype: str) -> Any:
    size, _, _, read, _ = storage(dtype)

    @entry
    def sampling(message: int, row: int, logits: int) -> None:
        job, lowest = _job(message), spread(-math.inf)
        given, highest, broken, end = job.logits + size * row * job.vocab_size, lowest, spread(0), 0
        for at in range(0, job.vocab_size, LANES):
            values = if_at_least(
                lanes(), spread(job.vocab_size - at), lowest, read(given, at, job.vocab_size)
            )
            highest, broken = (
                larger(values, highest),
                if_at_least(values, lowest, broken, spread(1)),
            )
            put(logits + end, values)
            end += _STEP
        best, token = largest(highest), 0
        if largest(broken) or abs(best) == math.inf:
            token = NO_TOKEN
        elif floats(job.temperature)[row] > 0:
            token = _draw(job, row, logits, end, best)
        else:
            while largest(get(logits + 4 * token)) < best:
                token += LANES
            while floats(logits)[token] < best:
                token += 1
        int32s(job.tokens)[row] = token

    return sampling
