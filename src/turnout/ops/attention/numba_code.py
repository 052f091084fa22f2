"""CPU code for `attention`.

Keys and values are widened into scratch memory a few at a time, under an online softmax. In decode,
a vector's lanes lie along a head. In a prompt they lie across rows, so that no lanes are ever added
up.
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
    broadcast,
    exp,
    fma,
    get,
    lanes,
    maximum,
    put,
    reduce_max,
    reduce_sum,
    reduce_sums,
    select_ge,
)

_job = reader(Job)
_BYTES = 4 * LANES  # of a vector
_LOWEST = -3e38  # where a softmax's highest score starts: from -inf, hidden keys would give NaN
# A tile of a prompt's products is _TALL scalars by _WIDE vectors.
_TALL = 8 if LANES == 16 else 4
_WIDE = 3
_STRIP = _WIDE * LANES  # rows that are worked on together


def _at(builder: Any, address: Any, *terms: tuple[Any, Any]) -> Any:
    """Returns a pointer to `address` plus the product of each pair in `terms`."""
    for term in terms:
        factors = [I64(factor) if isinstance(factor, int) else factor for factor in term]
        address = builder.add(address, builder.mul(*factors))
    return pointer(builder, address)


def _accumulate(builder: Any, starts: list[Any], count: Any, factors: Any) -> list[Any]:
    """Returns each vector of `starts`, plus the products of its pairs in `factors(0..count)`."""
    cells = [cgutils.alloca_once_value(builder, start) for start in starts]
    with cgutils.for_range(builder, count) as loop:
        for cell, pair in zip(cells, factors(loop.index), strict=True):
            builder.store(fma(builder, *pair, builder.load(cell)), cell)
    return [builder.load(cell) for cell in cells]


@primitive(types.void(*[INTEGER] * 6))
def _add_tile(
    builder: Any, out: Any, scalars: Any, down: Any, along: Any, strips: Any, count: Any
) -> None:
    """Adds sum(scalars[i * down + j * along] * strips[j]) to out[i], for _TALL strips of out.

    The steps `down` and `along` are in bytes.
    """

    def factors(index: Any) -> Any:
        strip = [
            load(builder, _at(builder, strips, (index, 4 * _STRIP)), VECTOR, _BYTES * at)
            for at in range(_WIDE)
        ]
        for row in range(_TALL):
            scalar = broadcast(
                builder, load(builder, _at(builder, scalars, (row, down), (index, along)), F32)
            )
            yield from ((scalar, vector) for vector in strip)

    targets = [_at(builder, out, (at, _BYTES)) for at in range(_TALL * _WIDE)]
    sums = _accumulate(
        builder, [load(builder, vector, VECTOR) for vector in targets], count, factors
    )
    for target, vector in zip(targets, sums, strict=True):
        store(builder, target, vector)


@primitive(types.void(*[INTEGER] * 4))
def _score_eight(builder: Any, scores: Any, query: Any, keys: Any, vectors: Any) -> None:
    """Writes the dot products of one query with eight keys to `scores`."""

    def factors(index: Any) -> Any:
        query_part = load(builder, _at(builder, query, (index, _BYTES)), VECTOR)
        for key in range(8):
            key_part = _at(builder, keys, (vectors, key * _BYTES), (index, _BYTES))
            yield query_part, load(builder, key_part, VECTOR)

    (sums,) = reduce_sums(builder, _accumulate(builder, [VECTOR(None)] * 8, vectors, factors))
    store(builder, pointer(builder, scores), shuffle(builder, sums, sums, range(8)))


@primitive(types.void(*[INTEGER] * 5))
def _add_values(builder: Any, out: Any, weights: Any, values: Any, pitch: Any, eights: Any) -> None:
    """Adds weighted values to one vector of `out`.

    Eight sums are kept, since each addition must wait for the one before.
    """

    def factors(index: Any) -> Any:
        for key in range(8):
            row = builder.add(builder.mul(index, I64(8)), I64(key))
            weight = broadcast(builder, load(builder, _at(builder, weights, (row, 4)), F32))
            yield weight, load(builder, _at(builder, values, (row, pitch)), VECTOR)

    sums = _accumulate(builder, [get(builder, out), *[VECTOR(None)] * 7], eights, factors)
    while len(sums) > 1:
        sums = list(map(builder.fadd, sums[::2], sums[1::2]))
    put(builder, out, sums[0])


def _gatherer(dtype: str) -> Any:
    size, _, _, read, _ = storage(dtype)
    is_quantized = size == 1

    @inlined
    def gather(
        job: Job, sequence: int, head: int, first: int, stop: int, keys: int, values: int
    ) -> int:
        """Widens up to KEYS keys and values, and returns their number, padded with zeros to 8s."""
        table = int32s(job.block_table + 4 * sequence * job.table_stride)
        count = min(stop - first, KEYS)
        block = first // job.block_size
        offset = first % job.block_size
        row_bytes = size * job.head_dim
        for key in range(count):
            slot = (table[block] * job.kv_heads + head) * job.block_size + offset
            row = slot * row_bytes
            # The next block is elsewhere, so no processor would guess it.
            if first + key + job.block_size < stop:
                jump = table[block + 1] - table[block]
                ahead = row + jump * job.kv_heads * job.block_size * row_bytes
                for at in range(ahead, ahead + row_bytes, 64):
                    prefetch(job.key_cache + at)
                    prefetch(job.value_cache + at)
            key_scale = broadcast(floats(job.key_scales)[slot] if is_quantized else 1)
            value_scale = broadcast(floats(job.value_scales)[slot] if is_quantized else 1)
            for at in range(0, job.head_dim, LANES):
                target = 4 * (key * job.width + at)
                put(keys + target, read(job.key_cache + row, at, job.head_dim) * key_scale)
                put(values + target, read(job.value_cache + row, at, job.head_dim) * value_scale)
            offset += 1
            if offset == job.block_size:
                block = block + 1
                offset = 0
        padded_count = (count + 7) // 8 * 8
        for at in range(4 * count * job.width, 4 * padded_count * job.width, _BYTES):
            put(values + at, broadcast(0))
        return padded_count

    return gather


def _result_writer(dtype: str) -> Any:
    size, _, _, read, write = storage(dtype)

    @inlined
    def write_result(job: Job, token: int, q_head: int, sums: int, weight: Any) -> None:
        """Writes a head's `sums` over the softmax's `weight`, times the sigmoid of any gate."""
        out = job.out + size * (token * job.kv_heads * job.group + q_head) * job.head_dim
        gates = job.q + size * (token * job.q_stride + q_head * job.q_width + job.head_dim)
        for at in range(0, job.head_dim, LANES):
            result = get(sums + 4 * at) / weight
            if job.q_width > job.head_dim:
                result = result / (broadcast(1) + exp(broadcast(0) - read(gates, at, job.head_dim)))
            write(out, at, job.head_dim, result)

    return write_result


@inlined
def _clear(start: int, stop: int) -> None:
    """Zeroes the memory from `start` to `stop`."""
    for at in range(start, stop, _BYTES):
        put(at, broadcast(0))


def _decode(dtype: str, cache_dtype: str) -> Any:
    """Compiles the worker whose task is some heads of one decode sequence."""
    size, _, _, read, _ = storage(dtype)
    gather = _gatherer(cache_dtype)
    write_result = _result_writer(dtype)

    @entry
    def decode(job_address: int, task: int, keys: int) -> None:
        job = _job(job_address)
        sequence = task // job.tiles // job.kv_heads
        head = task // job.tiles % job.kv_heads
        tile = task % job.tiles
        first_head = head * job.group + job.group * tile // job.tiles
        pitch = 4 * job.width
        num_heads = job.group * (tile + 1) // job.tiles - job.group * tile // job.tiles
        length = int32s(job.seq_lens)[sequence]
        values = keys + KEYS * pitch
        state_bytes = 2 * pitch + 2 * _BYTES
        scores = values + KEYS * pitch
        # Each head's state is its query, its sums, its highest score and its weight so far.
        states = scores + 4 * KEYS

        # Load each head's query and sink.
        _clear(keys, states + num_heads * state_bytes)
        for index in range(num_heads):
            query = states + index * state_bytes
            q_head = first_head + index
            for at in range(0, job.head_dim, LANES):
                values_in = read(
                    job.q + size * (sequence * job.q_stride + q_head * job.q_width),
                    at,
                    job.head_dim,
                )
                put(query + 4 * at, values_in * broadcast(job.scale))
            sink = reduce_sum(read(job.sinks, q_head, q_head + 1)) if job.sinks else -math.inf
            put(query + 2 * pitch, broadcast(max(sink, _LOWEST)))
            floats(query + 2 * pitch + _BYTES)[0] = sink > -math.inf or not length

        # Take the keys into the online softmax, KEYS at a time.
        for first in range(max(length - job.window, 0), length, KEYS):
            count = gather(job, sequence, head, first, length, keys, values)
            for query in range(states, states + num_heads * state_bytes, state_bytes):
                for key in range(0, count, 8):
                    _score_eight(scores + 4 * key, query, keys + key * pitch, job.width // LANES)
                old_max = row_max = get(query + 2 * pitch)
                for key in range(0, count, LANES):
                    masked = select_ge(
                        lanes(),
                        broadcast(length - first - key),
                        broadcast(-math.inf),
                        get(scores + 4 * key),
                    )
                    put(scores + 4 * key, masked)
                    row_max = maximum(masked, row_max)
                row_max = broadcast(reduce_max(row_max))
                rescale = exp(old_max - row_max)
                weight = get(query + 2 * pitch + _BYTES) * rescale
                for at in range(scores, scores + 4 * count, _BYTES):
                    put(at, exp(get(at) - row_max))
                    weight += get(at)
                put(query + 2 * pitch, row_max)
                put(query + 2 * pitch + _BYTES, weight)
                for at in range(0, pitch, _BYTES):
                    put(query + pitch + at, get(query + pitch + at) * rescale)
                    _add_values(query + pitch + at, scores, values + at, pitch, count // 8)

        # Normalise and write each head.
        for index in range(num_heads):
            sums = states + index * state_bytes + pitch
            weight = broadcast(reduce_sum(get(sums + pitch + _BYTES)))
            write_result(job, sequence, first_head + index, sums, weight)

    return decode


@inlined
def _attend(
    job: Job, queries: int, keys: int, values: int, scores: int, count: int, origin: int
) -> None:
    """Adds `count` keys to a strip's softmax.

    The first key is at position `origin`, counted as the strip's positions are.
    """
    line = 4 * _STRIP
    pitch = 4 * job.width
    sums = queries + job.width * line
    state = queries + 2 * job.width * line
    _clear(scores, scores + count * line)
    for key in range(0, count, _TALL):
        _add_tile(scores + key * line, keys + key * pitch, pitch, 4, queries, job.head_dim)
    for lane in range(0, line, _BYTES):
        old_max = row_max = get(state + lane)
        distance = get(state + 2 * line + lane) - broadcast(origin)
        hidden = broadcast(-math.inf)
        for at in range(scores + lane, scores + count * line, line):
            masked = select_ge(
                distance,
                broadcast(job.window),
                hidden,
                select_ge(distance, broadcast(0), get(at), hidden),
            )
            put(at, masked)
            row_max = maximum(masked, row_max)
            distance = distance - broadcast(1)
        rescale = exp(old_max - row_max)
        weight = get(state + line + lane) * rescale
        for at in range(scores + lane, scores + count * line, line):
            put(at, exp(get(at) - row_max))
            weight += get(at)
        put(state + lane, row_max)
        put(state + line + lane, weight)
        for at in range(sums + lane, state, line):
            put(at, get(at) * rescale)
    for column in range(0, job.head_dim, _TALL):
        _add_tile(sums + column * line, values + 4 * column, 4, pitch, scores, count)


def _prefill(dtype: str, cache_dtype: str) -> Any:
    """Compiles the worker whose task is ROWS rows of one prompt."""
    size, _, _, read, _ = storage(dtype)
    gather = _gatherer(cache_dtype)
    write_result = _result_writer(dtype)

    @entry
    def prefill(job_address: int, task: int, keys: int) -> None:
        job = _job(job_address)
        head = task // job.tiles
        tile = task % job.tiles
        starts = int32s(job.cu_seqlens)
        sequence = job.sequences - 1
        while starts[sequence] * job.group // ROWS + sequence > tile:
            sequence -= 1
        start = starts[sequence]
        queries = starts[sequence + 1] - starts[sequence]
        first_row = (tile - start * job.group // ROWS - sequence) * ROWS
        rows = min(queries * job.group - first_row, ROWS)
        cached = int32s(job.seq_lens)[sequence] - queries
        if rows <= 0 or cached < 0:  # a spare task, or padding
            return
        origin = cached + first_row // job.group
        stop = cached + (first_row + rows - 1) // job.group + 1
        # A strip has a line for each column of its queries and sums, then its highest scores,
        # weights and positions.
        values = keys + 4 * KEYS * job.width
        line = 4 * _STRIP
        strip_bytes = 4 * _STRIP * (2 * job.width + 3)
        scores = values + 4 * KEYS * job.width
        strips = scores + KEYS * line
        end = strips + (rows + _STRIP - 1) // _STRIP * strip_bytes

        # Transpose each row's query into its strip, and start its softmax.
        _clear(keys, end)
        for row in range(rows):
            token = (first_row + row) // job.group
            q_head = head * job.group + (first_row + row) % job.group
            query = job.q + size * ((start + token) * job.q_stride + q_head * job.q_width)
            lane = floats(strips + row // _STRIP * strip_bytes + 4 * (row % _STRIP))
            for at in range(0, job.head_dim, LANES):
                put(scores, read(query, at, job.head_dim) * broadcast(job.scale))
                for element in range(LANES):
                    lane[(at + element) * _STRIP] = floats(scores)[element]
            sink = reduce_sum(read(job.sinks, q_head, q_head + 1)) if job.sinks else -math.inf
            state = 2 * job.width * _STRIP
            lane[state] = max(sink, _LOWEST)
            lane[state + _STRIP] = sink > -math.inf
            lane[state + 2 * _STRIP] = cached + token - origin

        # Take the keys into the online softmax, KEYS at a time.
        for first in range(max(origin + 1 - job.window, 0), stop, KEYS):
            count = gather(job, sequence, head, first, stop, keys, values)
            for strip in range(strips, end, strip_bytes):
                _attend(job, strip, keys, values, scores, count, first - origin)

        # Normalise each row, and transpose it back.
        for row in range(rows):
            token = (first_row + row) // job.group
            q_head = head * job.group + (first_row + row) % job.group
            lane = floats(
                strips + row // _STRIP * strip_bytes + job.width * line + 4 * (row % _STRIP)
            )
            for at in range(job.width):
                floats(scores)[at] = lane[at * _STRIP]
            weight = broadcast(lane[(job.width + 1) * _STRIP])
            write_result(job, start + token, q_head, scores, weight)

    return prefill


def worker(dtype: str, cache_dtype: str, kind: str) -> Any:
    """Compiles the worker for these dtypes and for "decode" or "prefill"."""
    return _decode(dtype, cache_dtype) if kind == "decode" else _prefill(dtype, cache_dtype)
