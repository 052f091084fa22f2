"""CPU code for `gated_delta`: the convolution and the gates before the recurrence, and the norm."""

import math
from typing import Any

from numba import float32

from turnout.ops.cpu.language_code import compiled, entry, floats, inlined, int32s, prefetch, reader
from turnout.ops.cpu.storage_code import storage
from turnout.ops.cpu.vectors_code import LANES, broadcast, fma, get, put, reduce_sum, rsqrt, silu
from turnout.ops.gated_delta.arguments import L2_NORM_EPS
from turnout.ops.gated_delta.numba import CHUNK_SIZE, Job
from turnout.ops.gated_delta.numba_recurrence_code import advance

_job = reader(Job)
_read_floats = storage("float32").read
_PREFETCH_ROWS = 8  # A head's parts of the rows are too far apart for the processor to guess.


@inlined
def _sum_of_squares(row: int, width: int) -> float:
    """Returns the sum of squares of a row that is padded with zeros to whole vectors."""
    squares = broadcast(0)
    for at in range(row, row + 4 * width, 4 * LANES):
        squares = fma(get(at), get(at), squares)
    total: float = reduce_sum(squares)
    return total


def _convolver(dtype: str) -> Any:
    size, _, _, read, write = storage(dtype)

    @compiled
    def convolve(
        job: Job,
        ring: int,
        position: int,
        first_row: int,
        tokens: int,
        first_channel: int,
        width: int,
        weights: int,
        out: int,
    ) -> None:
        """Writes the convolution and SiLU of one head's channels to `out`, and updates the ring.

        `out` has room for `job.taps` more rows, and `weights` for that many rows.
        """
        ring_pitch = size * (2 * job.key_heads * job.key_dim + job.value_heads * job.value_dim)
        ring += size * first_channel

        # Transpose the weights, so that each tap has a row. `out` holds them meanwhile.
        stored_weights = job.conv_weight + size * first_channel * job.taps
        for at in range(0, width * job.taps, LANES):
            prefetch(stored_weights + size * (width * job.taps + at))  # the next head's
            put(out + 4 * at, read(stored_weights, at, width * job.taps))
        for tap in range(job.taps):
            tap_weights = weights + tap * job.pitch
            put(tap_weights + 4 * ((width - 1) // LANES * LANES), broadcast(0))
            for channel in range(width):
                floats(tap_weights)[channel] = floats(out)[channel * job.taps + tap]

        # Widen the inputs, after the earlier ones from the ring. The latest go into the ring.
        for token in range(1 - job.taps, tokens):
            ring_row = ring + (position + token) % job.taps * ring_pitch
            qkv_row = job.qkv + (first_row + token) * job.qkv_stride + size * first_channel
            source = ring_row if token < 0 else qkv_row
            widened = out + (token + job.taps - 1) * job.pitch
            # This is a later token's input, or in a decode the next head's.
            ahead = source + (size * width if tokens == 1 else _PREFETCH_ROWS * job.qkv_stride)
            for at in range(0, width, LANES):
                prefetch(ahead + size * at)
                inputs = read(source, at, width) if position + token >= 0 else broadcast(0)
                put(widened + 4 * at, inputs)
                if token >= max(tokens - job.taps, 0):
                    write(ring_row, at, width, inputs)

        # A token's result replaces its oldest input, which no later token needs.
        for row in range(out, out + tokens * job.pitch, job.pitch):
            for offset in range(0, 4 * width, 4 * LANES):
                total = broadcast(0)
                for tap in range(job.taps):
                    at = tap * job.pitch + offset
                    total = fma(get(weights + at), get(row + at), total)
                put(row + offset, silu(total))

    return convolve


@compiled
def _l2_normalize(rows: int, pitch: int, tokens: int, width: int, scale: Any) -> None:
    """Gives each token's row the length that every lane of `scale` holds."""
    for row in range(rows, rows + tokens * pitch, pitch):
        factor = scale * rsqrt(broadcast(_sum_of_squares(row, width) + L2_NORM_EPS))
        for at in range(row, row + 4 * width, 4 * LANES):
            put(at, get(at) * factor)


def _gate_writer(dtype: str) -> Any:
    read = storage(dtype).read

    @inlined
    def write_gates(
        job: Job, head: int, first_row: int, tokens: int, decays: int, betas: int
    ) -> None:
        """Writes each token's decay and beta, for one value head."""
        rate = math.exp(floats(job.a_log)[head])
        for token in range(tokens):
            a = reduce_sum(read(job.a + (first_row + token) * job.a_stride, head, head + 1))
            b = reduce_sum(read(job.b + (first_row + token) * job.b_stride, head, head + 1))
            biased = a + floats(job.dt_bias)[head]
            softplus = max(biased, float32(0)) + math.log1p(math.exp(-abs(biased)))
            floats(decays)[token] = math.exp(-rate * softplus)
            floats(betas)[token] = 1 / (1 + math.exp(-b))

    return write_gates


def _output_writer(dtype: str) -> Any:
    size, _, _, read, write = storage(dtype)

    @inlined
    def write_outputs(job: Job, head: int, first_row: int, tokens: int, outputs: int) -> None:
        """Writes one value head's outputs, through the RMSNorm and the gate."""
        width = job.value_dim
        for token in range(tokens):
            row = outputs + token * job.pitch
            z = job.z + (first_row + token) * job.z_stride + size * head * width
            out = job.out + size * ((first_row + token) * job.value_heads + head) * width
            scale = rsqrt(broadcast(_sum_of_squares(row, width) / width + job.norm_eps))
            for at in range(0, width, LANES):
                prefetch(z + _PREFETCH_ROWS * job.z_stride + size * at)
                normalized = get(row + 4 * at) * scale * _read_floats(job.norm_weight, at, width)
                write(out, at, width, normalized * silu(read(z, at, width)))

    return write_outputs


def worker(dtype: str) -> Any:
    """Compiles the worker, whose task is one key head of one sequence."""
    convolve = _convolver(dtype)
    write_gates = _gate_writer(dtype)
    write_outputs = _output_writer(dtype)

    @entry
    def gated_delta(job_address: int, task: int, scratch: int) -> None:
        job = _job(job_address)
        sequence = task // job.key_heads
        key_head = task % job.key_heads
        seq_len = int32s(job.seq_lens)[sequence]
        if not seq_len:
            return
        start = sequence if job.decode else int32s(job.cu_seqlens)[sequence]
        stop = sequence + 1 if job.decode else int32s(job.cu_seqlens)[sequence + 1]
        slot = int32s(job.slots)[sequence]
        ring = job.conv_state + slot * job.conv_state_stride
        matrices = job.recurrent_state + slot * job.recurrent_state_stride

        key_size = job.key_heads * job.key_dim
        query_channel = key_head * job.key_dim
        group = job.value_heads // job.key_heads
        chunk_bytes = (min(stop - start, CHUNK_SIZE) + job.taps) * job.pitch
        queries = scratch
        keys = queries + chunk_bytes
        values = keys + chunk_bytes
        weights = values + chunk_bytes
        decays = weights + job.taps * job.pitch
        betas = decays + 4 * CHUNK_SIZE
        recalled = betas + 4 * CHUNK_SIZE

        for row in range(start, stop, CHUNK_SIZE):
            tokens = min(stop - row, CHUNK_SIZE)
            position = seq_len - (stop - row)
            convolve(job, ring, position, row, tokens, query_channel, job.key_dim, weights, queries)
            convolve(
                job,
                ring,
                position,
                row,
                tokens,
                key_size + query_channel,
                job.key_dim,
                weights,
                keys,
            )
            _l2_normalize(queries, job.pitch, tokens, job.key_dim, rsqrt(broadcast(job.key_dim)))
            _l2_normalize(keys, job.pitch, tokens, job.key_dim, broadcast(1))
            for head in range(key_head * group, (key_head + 1) * group):
                channel = 2 * key_size + head * job.value_dim
                matrix = matrices + 4 * head * job.key_dim * job.value_dim
                convolve(job, ring, position, row, tokens, channel, job.value_dim, weights, values)
                write_gates(job, head, row, tokens, decays, betas)
                advance(
                    job,
                    matrix,
                    position == 0,
                    tokens,
                    queries,
                    keys,
                    values,
                    decays,
                    betas,
                    recalled,
                )
                write_outputs(job, head, row, tokens, values)

    return gated_delta
