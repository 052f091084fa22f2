"""Device code for Gated DeltaNet's prefill, in chunks of each sequence.

With G the log decay since a chunk's start, and S the state there, the chunk's tokens give

    D[i, j] = exp(G[i] - G[j]) for j <= i, and 0 otherwise
    T = inverse(I + strictly_lower(beta * (K @ K.T) * D)) * beta.T
    P = (Q @ K.T) * D
    delta = T @ (V - exp(G) * (K @ S))
    O = exp(G) * (Q @ S) + P @ delta
    S = exp(G[-1]) * S + K.T @ (exp(G[-1] - G) * delta)

Four kernels compute the convolution, then T and P, then the last three lines, and then the norm.
Only the third goes through a sequence's chunks in order.

The scratch tensors are [heads, tokens, width], and a row of `triangles` has T and then P. They and
the products' operands may be float16. No element of Q, K, T or P exceeds 1, and V and S are divided
by a power of two that follows their magnitude. For each value head and chunk, `factors` has exp(G),
then exp(G[-1] - G), and then that scale of V.
"""

import triton
import triton.language as tl

from turnout.ops.chain_code import nearly_done, wait
from turnout.ops.dot_code import INTERPRETED, dot
from turnout.ops.gated_delta.arguments import MIN_LOG_DECAY
from turnout.ops.gated_delta.triton_code import L2_NORM_EPS, gates, silu, store_gated_norm

_MIN_LOG_DECAY = tl.constexpr(MIN_LOG_DECAY)
# The largest magnitude is scaled to about this, which leaves the state room to grow in float16.
_SCALED_MAX = tl.constexpr(64)
_CHUNKS_AT_ONCE = tl.constexpr(128)
_RUNS = tl.constexpr(4)  # in a chunk of the convolution
_SEQUENCES_AT_ONCE = tl.constexpr(32)
_SIZES = ["tokens", "sequences"]
_LENGTHS = ["slots", "seq_lens", "cu_seqlens"]


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Returns acc + a @ b. With `S.split_operands`, float32 goes as two bfloat16 parts."""
    if S.split_operands and not INTERPRETED:
        result = tl.dot(a, b, acc, input_precision="bf16x3")
    else:
        result = dot(a, b, acc)
    return result


@triton.jit
def _scale_for(values: tl.tensor) -> tl.tensor:
    """Returns the power of two to divide float32 values by, so that float16 holds them well."""
    largest = tl.minimum(tl.maximum(tl.max(tl.abs(values)), 1e-30), 1e36)
    exponent_bits = largest.to(tl.int32, bitcast=True) & 0x7F800000
    return exponent_bits.to(tl.float32, bitcast=True) * (1 / _SCALED_MAX)


@triton.jit
def _locate_chunk(
    seq_lens: tl.tensor, cu_seqlens: tl.tensor, sequences: tl.tensor, CHUNK: tl.constexpr
) -> tl.tuple:
    """Returns this program's sequence, and its chunk's first token and offset in that sequence.

    The last result counts the sequence's tokens from the chunk on. It is not positive for a spare
    program or for padding. Sequence i has the programs from cu_seqlens[i] // CHUNK + i on.
    """
    chunk = tl.program_id(1)
    sequence = -1
    for first in range(0, sequences, _SEQUENCES_AT_ONCE):
        index = first + tl.arange(0, _SEQUENCES_AT_ONCE)
        first_chunk = tl.load(cu_seqlens + index, index < sequences, 0) // CHUNK + index
        sequence += tl.sum(((index < sequences) & (first_chunk <= chunk)).to(tl.int32))
    start = tl.load(cu_seqlens + sequence)
    offset = (chunk - sequence - start // CHUNK) * CHUNK
    remaining = tl.load(cu_seqlens + sequence + 1) - start - offset
    remaining = tl.where(tl.load(seq_lens + sequence) > 0, remaining, 0)
    return sequence, (start + offset).to(tl.int64), offset, remaining


@triton.jit
def _convolve_head(
    source: tl.tuple,
    first_channel: tl.tensor,
    target: tl.tensor,
    scale_target: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    S: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Stores the convolution and SiLU of one head's channels in a chunk.

    Values are scaled, and queries and keys, which have no `scale_target`, are normalized.
    A thread takes a run of consecutive tokens, so that it loads and widens most inputs only once.
    """
    x, x_stride, conv_weight, ring, position, offset, remaining = source
    TAPS: tl.constexpr = S.taps
    RUN: tl.constexpr = CHUNK // _RUNS
    index = tl.arange(0, WIDTH)
    is_channel = (index < DIM)[None, :]
    tap_index = tl.arange(0, S.taps_width)[None, :]
    conv_weight += (first_channel + index[:, None]) * TAPS + tap_index
    all_weights = tl.load(conv_weight, (index < DIM)[:, None] & (tap_index < TAPS), 0.0)
    x += first_channel + index[None, :]
    ring += first_channel + index[None, :]
    run_start = tl.arange(0, _RUNS)[:, None] * RUN
    wait(NEXT)

    inputs: tl.tuple = ()
    for step in tl.static_range(1 - TAPS, RUN):
        row = run_start + step
        mask = is_channel & (row < remaining) & (offset + row >= 0)
        values = tl.load(x + row.to(tl.int64) * x_stride, mask, 0.0)
        if step < 0:
            in_ring = (offset + row < 0) & (position + row >= 0)
            ring_row = (position + row) % S.taps
            values += tl.load(ring + ring_row * S.channels, is_channel & in_ring, 0.0)
        inputs += (values,)

    weights: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        weights += (tl.sum(tl.where(tap_index == tap, all_weights.to(tl.float32), 0.0), 1),)

    results: tl.tuple = ()
    largest = tl.zeros([_RUNS, WIDTH], tl.float32)
    for step in tl.static_range(RUN):
        total = inputs[step].to(tl.float32) * weights[0][None, :]
        for tap in tl.static_range(1, TAPS):
            total += inputs[step + tap].to(tl.float32) * weights[tap][None, :]
        results += (silu(total),)
        largest = tl.maximum(largest, tl.abs(results[step]))

    if scale_target is not None:
        scale = _scale_for(largest)
        tl.store(scale_target, scale)
        factor = 1 / scale
    for step in tl.static_range(RUN):
        result = results[step]
        if scale_target is None:
            factor = tl.rsqrt(tl.sum(result * result, 1, keep_dims=True) + L2_NORM_EPS)
        row = run_start + step
        tl.store(target + row * WIDTH + index[None, :], result * factor, row < remaining)

    if offset == 0:  # No other program reads these channels of the ring, so this one updates it.
        age = tl.arange(0, S.taps_width)[:, None]
        latest = remaining - 1 - age
        is_kept = is_channel & (age < S.taps) & (latest >= 0)
        kept = tl.load(x + latest.to(tl.int64) * x_stride, is_kept)
        tl.debug_barrier()
        tl.store(ring + (position + latest) % S.taps * S.channels, kept, is_kept)


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=_LENGTHS)
def conv_kernel(
    qkv: tl.tensor,
    conv_weight: tl.tensor,
    rings: tl.tensor,
    slots: tl.tensor,
    seq_lens: tl.tensor,
    cu_seqlens: tl.tensor,
    queries_and_keys: tl.tensor,
    values: tl.tensor,
    factors: tl.tensor,
    qkv_stride: tl.tensor,
    ring_stride: tl.tensor,
    tokens: tl.tensor,
    sequences: tl.tensor,
    S: tl.constexpr,
    CHUNK: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Computes one head of Q, K or V for one chunk, and updates the ring."""
    sequence, first_token, offset, remaining = _locate_chunk(seq_lens, cu_seqlens, sequences, CHUNK)
    if remaining <= 0:
        wait(NEXT)
        return
    position = tl.load(seq_lens + sequence) - remaining
    ring = rings + tl.load(slots + sequence).to(tl.int64) * ring_stride
    x = qkv + first_token * qkv_stride
    source = (x, qkv_stride, conv_weight, ring, position, offset, remaining)

    head = tl.program_id(0)
    if head < 2 * S.key_heads:
        target = queries_and_keys + (head.to(tl.int64) * tokens + first_token) * S.key_width
        _convolve_head(
            source, head * S.key_dim, target, None, S.key_dim, S.key_width, CHUNK, S, NEXT
        )
    else:
        head -= 2 * S.key_heads
        first_channel = 2 * S.key_heads * S.key_dim + head * S.value_dim
        target = values + (head.to(tl.int64) * tokens + first_token) * S.value_width
        factors += (head.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * (3 * CHUNK)
        scale = factors + 2 * CHUNK
        _convolve_head(
            source, first_channel, target, scale, S.value_dim, S.value_width, CHUNK, S, NEXT
        )


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def _invert_unit_triangular(lower: tl.tensor, DTYPE: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Returns the inverse of I + `lower`, which is strictly lower triangular.

    Each round joins the inverses of the diagonal blocks in pairs: below X and beside Y comes
    -Y @ lower @ X. A series in the powers of `lower` would take as many products, but those powers
    are huge when keys repeat.
    """
    SIZE: tl.constexpr = lower.shape[0]
    index = tl.arange(0, SIZE)
    differing_bits = index[:, None] ^ index[None, :]
    zeros = tl.zeros([SIZE, SIZE], tl.float32)
    inverse = tl.where(differing_bits == 0, 1.0, tl.where(differing_bits == 1, -lower, 0.0))
    negated = (-lower).to(DTYPE)
    for level in tl.static_range(1, _log2(SIZE)):
        blocks = inverse.to(DTYPE)
        joined = _dot(_dot(blocks, negated, zeros, S).to(DTYPE), blocks, zeros, S)
        inverse = tl.where(differing_bits >> level == 1, joined, inverse)
    return inverse


@triton.jit(
    do_not_specialize=[*_SIZES, "b_stride", "a_stride"],
    do_not_specialize_on_alignment=[*_LENGTHS, "b", "a"],
)
def solve_kernel(
    queries_and_keys: tl.tensor,
    b: tl.tensor,
    a: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    seq_lens: tl.tensor,
    cu_seqlens: tl.tensor,
    triangles: tl.tensor,
    factors: tl.tensor,
    b_stride: tl.tensor,
    a_stride: tl.tensor,
    tokens: tl.tensor,
    sequences: tl.tensor,
    S: tl.constexpr,
    CHUNK: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Computes T, P, exp(G) and exp(G[-1] - G) for one value head in one chunk."""
    DTYPE: tl.constexpr = triangles.dtype.element_ty
    _, first_token, _, remaining = _locate_chunk(seq_lens, cu_seqlens, sequences, CHUNK)
    head = tl.program_id(0).to(tl.int64)
    head_a_log = tl.load(a_log + head)
    head_dt_bias = tl.load(dt_bias + head)
    wait(NEXT)
    if remaining <= 0:
        return

    row = tl.arange(0, CHUNK)
    is_token = row < remaining
    key_head = head // (S.value_heads // S.key_heads)
    in_keys = row[:, None] * S.key_width + tl.arange(0, S.key_width)[None, :]
    queries = queries_and_keys + (key_head * tokens + first_token) * S.key_width
    keys = queries + tokens.to(tl.int64) * (S.key_heads * S.key_width)
    q = tl.load(queries + in_keys, is_token[:, None], 0.0)
    k = tl.load(keys + in_keys, is_token[:, None], 0.0)
    chunk_b = tl.load(b + (first_token + row) * b_stride + head, is_token, 0.0)
    chunk_a = tl.load(a + (first_token + row) * a_stride + head, is_token, 0.0)

    beta, step_decay = gates(chunk_b, chunk_a, head_a_log, head_dt_bias)
    log_decay = tl.cumsum(tl.where(is_token, tl.maximum(step_decay, _MIN_LOG_DECAY), 0.0))
    factors += (head * tl.num_programs(1) + tl.program_id(1)) * (3 * CHUNK)
    tl.store(factors + row, tl.exp(log_decay))
    tl.store(factors + CHUNK + row, tl.exp(tl.min(log_decay) - log_decay))

    # Above the diagonal the differences are positive, and their exponentials would overflow.
    difference = log_decay[:, None] - log_decay[None, :]
    pair_decay = tl.exp(tl.where(row[:, None] >= row[None, :], difference, -float("inf")))
    zeros = tl.zeros([CHUNK, CHUNK], tl.float32)
    triangles += (head * tokens + first_token) * (2 * CHUNK)
    triangles += row[:, None] * (2 * CHUNK) + row[None, :]
    scores = _dot(q, tl.trans(k), zeros, S) * pair_decay
    tl.store(triangles + CHUNK, scores, is_token[:, None])

    system = _dot(k, tl.trans(k), zeros, S) * pair_decay * beta[:, None]
    inverse = _invert_unit_triangular(tl.where(row[:, None] > row[None, :], system, 0.0), DTYPE, S)
    tl.store(triangles, inverse * beta[None, :], is_token[:, None])


@triton.jit(do_not_specialize=["tokens", "chunks"], do_not_specialize_on_alignment=_LENGTHS)
def scan_kernel(
    queries_and_keys: tl.tensor,
    values: tl.tensor,
    triangles: tl.tensor,
    factors: tl.tensor,
    results: tl.tensor,
    matrices: tl.tensor,
    slots: tl.tensor,
    seq_lens: tl.tensor,
    cu_seqlens: tl.tensor,
    matrix_stride: tl.tensor,
    tokens: tl.tensor,
    chunks: tl.tensor,
    S: tl.constexpr,
    CHUNK: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Carries some columns of one head's state through a sequence, and writes O to `results`.

    Every product is transposed. What depends on the state is then always the left operand, which
    tensor cores take from registers, and no warp needs another's. `results` may be V's memory.
    """
    DTYPE: tl.constexpr = values.dtype.element_ty
    PARTS: tl.constexpr = S.value_width // COLUMNS
    head = (tl.program_id(0) // PARTS).to(tl.int64)
    sequence = tl.program_id(1)
    seq_len = tl.load(seq_lens + sequence)
    first_token = tl.load(cu_seqlens + sequence)
    count = tl.load(cu_seqlens + sequence + 1) - first_token
    slot = tl.load(slots + sequence).to(tl.int64)
    wait(NEXT)
    if seq_len == 0:
        return

    row = tl.arange(0, CHUNK)
    key_index = tl.arange(0, S.key_width)
    column = tl.program_id(0) % PARTS * COLUMNS + tl.arange(0, COLUMNS)
    matrices += slot * matrix_stride + head * (S.key_dim * S.value_dim)
    matrices += key_index[None, :] * S.value_dim + column[:, None]
    in_matrix = (key_index < S.key_dim)[None, :] & (column < S.value_dim)[:, None]
    matrix = tl.load(matrices, in_matrix & (seq_len > count), 0.0)

    key_head = head // (S.value_heads // S.key_heads)
    queries = queries_and_keys + (key_head * tokens + first_token) * S.key_width
    keys = queries + tokens.to(tl.int64) * (S.key_heads * S.key_width)
    first_row = head * tokens + first_token
    values += first_row * S.value_width
    results += first_row * S.value_width
    triangles += first_row * (2 * CHUNK)
    factors += (head * chunks + first_token // CHUNK + sequence) * (3 * CHUNK)
    in_keys = row[:, None] * S.key_width + key_index[None, :]
    in_values = row[:, None] * S.value_width + column[None, :]
    in_triangle = row[:, None] * (2 * CHUNK) + row[None, :]
    zeros = tl.zeros([COLUMNS, CHUNK], tl.float32)

    # One scale serves the state and all of the sequence's chunks.
    scale = _scale_for(matrix)
    for first_chunk in range(0, tl.cdiv(count, CHUNK), _CHUNKS_AT_ONCE):
        chunk = first_chunk + tl.arange(0, _CHUNKS_AT_ONCE)
        scales = tl.load(factors + (3 * chunk + 2) * CHUNK, chunk * CHUNK < count, 0.0)
        scale = tl.maximum(scale, tl.max(scales))
    inverse_scale = 1 / scale
    matrix *= inverse_scale

    for first in tl.range(0, count, CHUNK, num_stages=STAGES):
        is_token = (row < count - first)[:, None]
        k = tl.load(keys + first * S.key_width + in_keys, is_token, 0.0)
        q = tl.load(queries + first * S.key_width + in_keys, is_token, 0.0)
        v = tl.load(values + first * S.value_width + in_values, is_token, 0.0)
        inverse = tl.load(triangles + first * (2 * CHUNK) + in_triangle, is_token, 0.0)
        scores = tl.load(triangles + first * (2 * CHUNK) + CHUNK + in_triangle, is_token, 0.0)
        decay = tl.load(factors + 3 * first + row)[None, :]
        decay_to_end = tl.load(factors + 3 * first + CHUNK + row)[None, :]
        chunk_decay = tl.load(factors + 3 * first + CHUNK - 1)
        value_scale = tl.load(factors + 3 * first + 2 * CHUNK) * inverse_scale

        rounded = matrix.to(DTYPE)
        recalled = _dot(rounded, tl.trans(k), zeros, S) * -decay
        result = _dot(rounded, tl.trans(q), zeros, S) * decay
        delta = _dot(tl.trans(v), tl.trans(inverse), zeros, S) * value_scale
        delta = _dot(recalled.to(DTYPE), tl.trans(inverse), delta, S)
        result = _dot(delta.to(DTYPE), tl.trans(scores), result, S) * scale
        matrix = _dot((delta * decay_to_end).to(DTYPE), k, matrix * chunk_decay, S)
        result = tl.trans(result.to(results.dtype.element_ty))
        tl.store(results + first * S.value_width + in_values, result, is_token)

    nearly_done(NEXT)
    tl.store(matrices, matrix * scale, in_matrix)


@triton.jit(do_not_specialize=[*_SIZES, "scale_stride"], do_not_specialize_on_alignment=_LENGTHS)
def gated_norm_kernel(
    results: tl.tensor,
    z: tl.tensor,
    norm_weight: tl.tensor,
    seq_lens: tl.tensor,
    cu_seqlens: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    scale_stride: tl.tensor,
    z_stride: tl.tensor,
    tokens: tl.tensor,
    sequences: tl.tensor,
    S: tl.constexpr,
    CHUNK: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Normalizes and gates one value head of O in one chunk."""
    _, first_token, _, remaining = _locate_chunk(seq_lens, cu_seqlens, sequences, CHUNK)
    head = tl.program_id(0)
    index = tl.arange(0, S.value_width)[None, :]
    weight = tl.load(norm_weight + index, index < S.value_dim, 0.0)
    wait(NEXT)
    if remaining <= 0:
        return

    row = tl.arange(0, CHUNK)
    token = first_token + row
    is_token = row < remaining
    mask = is_token[:, None] & (index < S.value_dim)
    results += (head.to(tl.int64) * tokens + token[:, None]) * S.value_width
    result = tl.load(results + index, mask, 0.0).to(tl.float32) * S.query_scale
    head_z = tl.load(z + token[:, None] * z_stride + head * S.value_dim + index, mask, 0.0)
    outputs = (out, out_scales, scale_stride)
    store_gated_norm(result, head_z, weight, outputs, token, is_token, head, S)
