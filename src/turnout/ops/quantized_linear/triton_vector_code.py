"""Device code for `quantized_linear` with one token, which needs no tensor cores.

In each step a thread takes a span of 16 bytes from every row of the tile, and the inputs that go
with it. Each load has the shape for which Triton gives a span to one thread, so reshapes are free.
"""

import triton
import triton.language as tl

from turnout.ops.chain_code import nearly_done, wait
from turnout.ops.linear.triton_code import finish, load_bias, tile_rows
from turnout.ops.quantized_linear.format import INT4_ZERO
from turnout.ops.quantized_linear.triton_code import group_offset, load_row_scales
from turnout.ops.quantized_linear.triton_widen_code import widen, widen_scales

_INT4_ZERO = tl.constexpr(INT4_ZERO)


@triton.jit
def _load_spans(
    codes: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    row: tl.tensor,
    STEP: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    """Returns the codes, scales and zero points of a step, as [rows, spans, within a span]."""
    if S.weight_type == "int4":
        codes = codes.to(tl.pointer_type(tl.uint32))
    SPANS: tl.constexpr = S.step // S.span
    PACKED: tl.constexpr = S.codes_per_byte * codes.dtype.element_ty.primitive_bitwidth // 8
    ROW_SIZE: tl.constexpr = S.inputs // PACKED
    STEP_SIZE: tl.constexpr = S.step // PACKED
    column = STEP * STEP_SIZE + tl.arange(0, STEP_SIZE)[None, :]
    mask = (column < ROW_SIZE) | (S.inputs // S.step > STEP)
    tile = tl.load(codes + row * ROW_SIZE + column, mask, 0, eviction_policy="evict_first")
    offset = tl.ravel(group_offset(row, STEP * S.step + tl.arange(0, SPANS)[None, :] * S.span, S))
    span_scales = 1.0
    span_zeros = _INT4_ZERO
    if S.groups > 1:
        span_scales = tl.reshape(tl.load(scales + offset), [S.rows, SPANS, 1])
    if zero_points is not None:
        span_zeros = tl.reshape(tl.load(zero_points + offset), [S.rows, SPANS, 1])
    return tl.reshape(tile, [S.rows, SPANS, STEP_SIZE // SPANS]), span_scales, span_zeros


@triton.jit
def _load_inputs(x: tl.tensor, STEP: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Returns a step of x as float32 [1, spans, span]. It is loaded in pieces of 16 bytes."""
    SPANS: tl.constexpr = S.step // S.span
    PIECE: tl.constexpr = 128 // x.dtype.element_ty.primitive_bitwidth
    PIECES: tl.constexpr = S.span // PIECE
    place = tl.arange(0, SPANS * PIECE)[None, :]
    piece = tl.arange(0, PIECES)[:, None]
    k = STEP * S.step + place // PIECE * S.span + piece * PIECE + place % PIECE
    pieces = tl.load(x + k, (k < S.inputs) | (S.inputs // S.step > STEP), 0.0)
    by_piece = tl.reshape(pieces, [PIECES, SPANS, PIECE])
    # Interleaved codes are a span's four pieces of eight, transposed.
    by_span = tl.permute(by_piece, [1, 2, 0] if S.interleaved else [1, 0, 2])
    return tl.reshape(by_span, [1, SPANS, S.span]).to(tl.float32)


@triton.jit
def _int4_sums(words: tl.tensor, zero_points: tl.tensor, inputs: tl.tensor) -> tl.tensor:
    """Returns each span's sum of products, with two instructions for each weight.

    A code that is masked where it lies, in a word's low 20 bits, is a subnormal float32: its value
    times 2 ** (position - 149). The inputs, which all rows share, undo the positions. They also
    grow by 2 ** 64, so that the products are normal numbers.
    """
    halves = tl.interleave(words, words >> 12)
    quarters = tl.interleave(halves, halves)
    eighths = tl.interleave(quarters, quarters)
    nibble = tl.arange(0, inputs.shape[2]) % 8
    position = tl.where(nibble < 4, 4 * nibble, 4 * nibble - 12)
    subnormals = (eighths & (15 << position)).to(tl.float32, bitcast=True)
    factors = ((127 + 64 - position) << 23).to(tl.float32, bitcast=True)
    sums = tl.sum(subnormals * (inputs * factors), 2, keep_dims=True)
    return sums * 2.0 ** (149 - 64) - zero_points * tl.sum(inputs, 2, keep_dims=True)


@triton.jit
def prefetch_spans(
    codes: tl.tensor, scales: tl.tensor, zero_points: tl.tensor, row: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Loads the weights of the first `S.early` inputs, for `sum_spans`."""
    EARLY: tl.constexpr = S.early // S.step
    prefetched = ()
    for step in tl.static_range(EARLY):
        spans = _load_spans(codes, scales, zero_points, row, step, S)
        prefetched += (spans,)  # type: ignore[assignment]
    return prefetched


@triton.jit
def sum_spans(
    codes: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    row: tl.tensor,
    prefetched: tl.tuple,
    x: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Returns each thread's sums for some rows of the weight and one token, as [rows, spans, 1].

    They lack the factors of `load_row_scales`. The loop is unrolled, so that all its loads are in
    flight together.
    """
    acc = tl.full([S.rows, S.step // S.span, 1], 0, tl.float32)
    for step in tl.static_range((S.inputs + S.step - 1) // S.step):
        tile, span_scales, span_zeros = (
            prefetched[step]
            if step < S.early // S.step
            else _load_spans(codes, scales, zero_points, row, step, S)
        )
        inputs = _load_inputs(x, step, S)
        if S.weight_type == "int4":
            span_sums = _int4_sums(tile, span_zeros, inputs)
        else:
            span_sums = tl.sum(widen(tile, None, tl.float32, S) * inputs, 2, keep_dims=True)
        acc += span_sums * widen_scales(span_scales)
    return acc


@triton.jit(do_not_specialize=["tokens"])
def quantized_vector_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    global_scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    S: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Computes a few outputs of one token."""
    token = tl.program_id(1)
    row = tile_rows(S)
    prefetched = prefetch_spans(codes, scales, zero_points, row[:, None], S)
    biases = load_bias(bias, S)
    row_scales = load_row_scales(scales, global_scales, row[None, :], S)
    wait(NEXT)
    acc = sum_spans(codes, scales, zero_points, row[:, None], prefetched, x + token * S.inputs, S)
    nearly_done(NEXT)
    sums = tl.reshape(tl.sum(acc, 1), [1, S.rows])
    finish(sums * row_scales + biases, residual, out, token, tokens, S)
