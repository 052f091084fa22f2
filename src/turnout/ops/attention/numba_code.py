"""CPU code for `attention`. Keys and values are widened into scratch memory a few at a time, under a running softmax.

In decode, a vector's lanes lie along a head. In a prompt they lie across rows, so that no lanes are ever added up.
"""

import math
from typing import Any

from numba import types
from numba.core import cgutils

from turnout.ops.attention.numba import KEYS, ROWS, Job
from turnout.ops.cpu.language_code import (
    F32,
    I64,
    INTEGER,
    entry,
    floats,
    inlined,
    int32s,
    load,
    pointer,
    prefetch,
    primitive,
    reader,
    shuffle,
    store,
)
from turnout.ops.cpu.storage_code import storage
from turnout.ops.cpu.vectors_code import (
    LANES,
    VECTOR,
    exp,
    fma,
    get,
    if_at_least,
    lanes,
    larger,
    largest,
    put,
    spread,
    total,
    totals,
)

_job, _BYTES = reader(Job), 4 * LANES  # of a vector
_LOWEST = -3e38  # where a softmax's highest score starts: from -inf, hidden keys would give NaN
_TALL, _WIDE = (
    (8 if LANES == 16 else 4),
    3,
)  # a tile of a prompt's products, in numbers and in vectors
_STRIP = _WIDE * LANES  # rows that are worked on together


def _at(builder: Any, address: Any, *terms: tuple[Any, Any]) -> Any:
    for factors in terms:
        address = builder.add(
            address,
            builder.mul(*(I64(each) if isinstance(each, int) else each for each in factors)),
        )
    return pointer(builder, address)


def _accumulate(builder: Any, starts: list[Any], count: Any, factors: Any) -> list[Any]:
    """To each vector of `starts`, add the product of its pair in `factors(index)`, for `count` indices."""
    cells = [cgutils.alloca_once_value(builder, each) for each in starts]
    with cgutils.for_range(builder, count) as loop:
        for cell, pair in zip(cells, factors(loop.index), strict=True):
            builder.store(fma(builder, *pair, builder.load(cell)), cell)
    return [builder.load(cell) for cell in cells]


@primitive(types.void(*[INTEGER] * 6))
def _add_tile(
    builder: Any, out: Any, numbers: Any, down: Any, along: Any, strips: Any, count: Any
) -> None:
    """out[i] += sum(numbers[i * down + j * along] * strips[j]) for _TALL strips of out. Steps are in bytes."""

    def factors(index: Any) -> Any:
        strip = [
            load(builder, _at(builder, strips, (index, 4 * _STRIP)), VECTOR, _BYTES * at)
            for at in range(_WIDE)
        ]
        for row in range(_TALL):
            number = spread(
                builder, load(builder, _at(builder, numbers, (row, down), (index, along)), F32)
            )
            yield from ((number, each) for each in strip)

    places = [_at(builder, out, (at, _BYTES)) for at in range(_TALL * _WIDE)]
    sums = _accumulate(builder, [load(builder, each, VECTOR) for each in places], count, factors)
    for place, each in zip(places, sums, strict=True):
        store(builder, place, each)


@primitive(types.void(*[INTEGER] * 4))
def _score_eight(builder: Any, scores: Any, query: Any, keys: Any, vectors: Any) -> None:
    def factors(index: Any) -> Any:
        own = load(builder, _at(builder, query, (index, _BYTES)), VECTOR)
        for key in range(8):
            yield (
                own,
                load(builder, _at(builder, keys, (vectors, key * _BYTES), (index, _BYTES)), VECTOR),
            )

    (sums,) = totals(builder, _accumulate(builder, [VECTOR(None)] * 8, vectors, factors))
    store(builder, pointer(builder, scores), shuffle(builder, sums, sums, range(8)))


@primitive(types.void(*[INTEGER] * 5))
def _add_values(builder: Any, out: Any, weights: Any, values: Any, pitch: Any, eights: Any) -> None:
    """To one vector. Eight sums are kept, since each addition must wait for the one before."""

    def factors(index: Any) -> Any:
        for key in range(8):
            row = builder.add(builder.mul(index, I64(8)), I64(key))
            weight = spread(builder, load(builder, _at(builder, weights, (row, 4)), F32))
            yield weight, load(builder, _at(builder, values, (row, pitch)), VECTOR)

    sums = _accumulate(builder, [get(builder, out), *[VECTOR(None)] * 7], eights, factors)
    while len(sums) > 1:
        sums = list(map(builder.fadd, sums[::2], sums[1::2]))
    put(builder, out, sums[0])


def _gatherer(dtype: str) -> Any:
    size, _, _, read, _ = storage(dtype)

    @inlined
    def gather(
        job: Job, sequence: int, head: int, first: int, stop: int, keys: int, values: int
    ) -> int:
        """Up to KEYS keys and values, and zeros to make their number a multiple of 8, which is returned."""
        table, count = (
            int32s(job.block_table + 4 * sequence * job.table_stride),
            min(stop - first, KEYS),
        )
        block, offset, row_bytes = (
            first // job.block_size,
            first % job.block_size,
            size * job.head_dim,
        )
        for key in range(count):
            row = ((table[block] * job.kv_heads + head) * job.block_size + offset) * row_bytes
            if (
                first + key + job.block_size < stop
            ):  # the next block is elsewhere, so no processor would guess it
                ahead = (
                    row
                    + (table[block + 1] - table[block]) * job.kv_heads * job.block_size * row_bytes
                )
                for at in range(ahead, ahead + row_bytes, 64):
                    prefetch(job.key_cache + at)
                    prefetch(job.value_cache + at)
            for at in range(0, job.head_dim, LANES):
                put(keys + 4 * (key * job.width + at), read(job.key_cache + row, at, job.head_dim))
                put(
                    values + 4 * (key * job.width + at),
                    read(job.value_cache + row, at, job.head_dim),
                )
            offset += 1
            if offset == job.block_size:
                block, offset = block + 1, 0
        whole = (count + 7) // 8 * 8
        for at in range(4 * count * job.width, 4 * whole * job.width, _BYTES):
            put(values + at, spread(0))
        return whole

    return gather


@inlined
def _clear(start: int, stop: int) -> None:
    for at in range(start, stop, _BYTES):
        put(at, spread(0))


def _decode(dtype: str) -> Any:
    (size, _, _, read, write), gather = storage(dtype), _gatherer(dtype)

    @entry
    def decode(message: int, task: int, keys: int) -> None:
        job = _job(message)
        sequence, head, tile = (
            task // job.tiles // job.kv_heads,
            task // job.tiles % job.kv_heads,
            task % job.tiles,
        )
        top, pitch = head * job.group + job.group * tile // job.tiles, 4 * job.width
        members = job.group * (tile + 1) // job.tiles - job.group * tile // job.tiles
        length, values, own = (
            int32s(job.seq_lens)[sequence],
            keys + KEYS * pitch,
            2 * pitch + 2 * _BYTES,
        )
        scores = values + KEYS * pitch
        states = (
            scores + 4 * KEYS
        )  # of each head: its query, its sums, its highest score and its weight so far
        _clear(keys, states + members * own)
        for member in range(members):
            query, number = states + member * own, top + member
            for at in range(0, job.head_dim, LANES):
                given = read(
                    job.q + size * (sequence * job.q_stride + number * job.head_dim),
                    at,
                    job.head_dim,
                )
                put(query + 4 * at, given * spread(job.scale))
            sink = total(read(job.sinks, number, number + 1)) if job.sinks else -math.inf
            put(query + 2 * pitch, spread(max(sink, _LOWEST)))
            floats(query + 2 * pitch + _BYTES)[0] = sink > -math.inf or not length
        for first in range(max(length - job.window, 0), length, KEYS):
            count = gather(job, sequence, head, first, length, keys, values)
            for query in range(states, states + members * own, own):
                for key in range(0, count, 8):
                    _score_eight(scores + 4 * key, query, keys + key * pitch, job.width // LANES)
                before = highest = get(query + 2 * pitch)
                for key in range(0, count, LANES):
                    seen = if_at_least(
                        lanes(),
                        spread(length - first - key),
                        spread(-math.inf),
                        get(scores + 4 * key),
                    )
                    put(scores + 4 * key, seen)
                    highest = larger(seen, highest)
                highest = spread(largest(highest))
                shrink = exp(before - highest)
                weight = get(query + 2 * pitch + _BYTES) * shrink
                for at in range(scores, scores + 4 * count, _BYTES):
                    put(at, exp(get(at) - highest))
                    weight += get(at)
                put(query + 2 * pitch, highest)
                put(query + 2 * pitch + _BYTES, weight)
                for at in range(0, pitch, _BYTES):
                    put(query + pitch + at, get(query + pitch + at) * shrink)
                    _add_values(query + pitch + at, scores, values + at, pitch, count // 8)
        for member in range(members):
            sums = states + member * own + pitch
            out = (
                job.out + size * (sequence * job.kv_heads * job.group + top + member) * job.head_dim
            )
            weight = spread(total(get(sums + pitch + _BYTES)))
            for at in range(0, job.head_dim, LANES):
                write(out, at, job.head_dim, get(sums + 4 * at) / weight)

    return decode


@inlined
def _attend(
    job: Job, queries: int, keys: int, values: int, scores: int, count: int, origin: int
) -> None:
    """Adds `count` keys to a strip's softmax. The first is at position `origin`, counting as the strip's do."""
    line, pitch = 4 * _STRIP, 4 * job.width
    sums, state = queries + job.width * line, queries + 2 * job.width * line
    _clear(scores, scores + count * line)
    for key in range(0, count, _TALL):
        _add_tile(scores + key * line, keys + key * pitch, pitch, 4, queries, job.head_dim)
    for lane in range(0, line, _BYTES):
        before = highest = get(state + lane)
        age, hidden = get(state + 2 * line + lane) - spread(origin), spread(-math.inf)
        for at in range(scores + lane, scores + count * line, line):
            seen = if_at_least(
                age, spread(job.window), hidden, if_at_least(age, spread(0), get(at), hidden)
            )
            put(at, seen)
            highest, age = larger(seen, highest), age - spread(1)
        shrink = exp(before - highest)
        weight = get(state + line + lane) * shrink
        for at in range(scores + lane, scores + count * line, line):
            put(at, exp(get(at) - highest))
            weight += get(at)
        put(state + lane, highest)
        put(state + line + lane, weight)
        for at in range(sums + lane, state, line):
            put(at, get(at) * shrink)
    for column in range(0, job.head_dim, _TALL):
        _add_tile(sums + column * line, values + 4 * column, 4, pitch, scores, count)


def _prefill(dtype: str) -> Any:
    (size, _, _, read, write), gather = storage(dtype), _gatherer(dtype)

    @entry
    def prefill(message: int, task: int, keys: int) -> None:
        job = _job(message)
        head, tile, starts = task // job.tiles, task % job.tiles, int32s(job.cu_seqlens)
        sequence = job.sequences - 1
        while starts[sequence] * job.group // ROWS + sequence > tile:
            sequence -= 1
        start, queries = starts[sequence], starts[sequence + 1] - starts[sequence]
        top = (tile - start * job.group // ROWS - sequence) * ROWS
        rows, cached = (
            min(queries * job.group - top, ROWS),
            int32s(job.seq_lens)[sequence] - queries,
        )
        if rows <= 0 or cached < 0:  # a spare task, or padding
            return
        origin, stop = cached + top // job.group, cached + (top + rows - 1) // job.group + 1
        # A strip has a line for each column of its queries and sums, then its highest scores, weights and positions.
        values, line, own = (
            keys + 4 * KEYS * job.width,
            4 * _STRIP,
            4 * _STRIP * (2 * job.width + 3),
        )
        scores = values + 4 * KEYS * job.width
        strips = scores + KEYS * line
        end = strips + (rows + _STRIP - 1) // _STRIP * own
        _clear(keys, end)
        for row in range(rows):
            token, number = (top + row) // job.group, head * job.group + (top + row) % job.group
            query = job.q + size * ((start + token) * job.q_stride + number * job.head_dim)
            lane = floats(strips + row // _STRIP * own + 4 * (row % _STRIP))
            for at in range(0, job.head_dim, LANES):
                put(scores, read(query, at, job.head_dim) * spread(job.scale))
                for each in range(LANES):
                    lane[(at + each) * _STRIP] = floats(scores)[each]
            sink, state = (
                total(read(job.sinks, number, number + 1)) if job.sinks else -math.inf,
                2 * job.width * _STRIP,
            )
            lane[state], lane[state + _STRIP] = max(sink, _LOWEST), sink > -math.inf
            lane[state + 2 * _STRIP] = cached + token - origin
        for first in range(max(origin + 1 - job.window, 0), stop, KEYS):
            count = gather(job, sequence, head, first, stop, keys, values)
            for strip in range(strips, end, own):
                _attend(job, strip, keys, values, scores, count, first - origin)
        for row in range(rows):
            token, number = (top + row) // job.group, head * job.group + (top + row) % job.group
            out = (
                job.out
                + size * ((start + token) * job.kv_heads * job.group + number) * job.head_dim
            )
            lane = floats(strips + row // _STRIP * own + job.width * line + 4 * (row % _STRIP))
            for at in range(job.width):
                floats(scores)[at] = lane[at * _STRIP]
            for at in range(0, job.head_dim, LANES):
                write(
                    out,
                    at,
                    job.head_dim,
                    get(scores + 4 * at) / spread(lane[(job.width + 1) * _STRIP]),
                )

    return prefill


def worker(dtype: str, kind: str) -> Any:
    return _decode(dtype) if kind == "decode" else _prefill(dtype)
