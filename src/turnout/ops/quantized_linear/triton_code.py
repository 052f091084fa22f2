"""Device code for `quantized_linear` on tensor cores, which widens the weights in registers.

FP8 and int8 tensors are given as uint8. Scales multiply float32 sums where they can, so that
weights are not rounded.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from turnout.ops.chain_code import nearly_done, wait
from turnout.ops.dot_code import dot, wait_for_last_dot
from turnout.ops.linear.triton_code import finish, load_bias, tile_rows
from turnout.ops.quantized_linear.triton_widen_code import for_arithmetic, widen, widen_scales

_GROUPS = tl.constexpr(16)  # at a time, in a pass over a tile's scales


class Shape(NamedTuple):
    """The compile-time constants of the kernels."""

    outputs: int
    inputs: int
    activation: str
    weight_type: str
    codes_per_byte: int
    interleaved: bool  # the codes are in the order of `hopper_layout`
    groups: int
    group_size: int
    rows: int  # outputs in a tile
    width: int  # tokens in a tile
    step: int  # inputs at a time
    span: int  # consecutive inputs of a step that are sure to be in one group
    splits: int  # programs that share a tile's inputs
    stages: int
    early: int  # inputs whose weights the vector kernel loads before it waits for the last kernel
    scale_weights: bool  # before the product, and not their sums after it
    normalize: bool  # the scales of each row, so that scaled weights fit float16


@triton.jit
def group_offset(row: tl.tensor, k: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Returns the offset of a row's scale and zero point for input `k`, which may be too large."""
    return tl.minimum(k // S.group_size, S.groups - 1) * S.outputs + row


@triton.jit
def load_row_scales(
    scales: tl.tensor, global_scales: tl.tensor, row: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Returns the factor that all inputs of each of these rows share."""
    factors = tl.full(row.shape, 1, tl.float32)
    if S.groups == 1:
        factors *= widen_scales(tl.load(scales + row))
    if global_scales is not None:
        factors *= tl.load(global_scales + row)
    return factors


@triton.jit
def _matrix_rows(S: tl.constexpr) -> tl.tensor:
    """Returns the rows of `tile_rows`, but with all gates first, so that scales are consecutive."""
    if S.activation == "swiglu":
        HALF: tl.constexpr = S.rows // 2
        place = tl.arange(0, S.rows)
        gate = tl.program_id(0) * HALF + place % HALF
        if S.outputs % S.rows:
            gate %= S.outputs // 2
        rows = (gate + place // HALF * (S.outputs // 2)).to(tl.int64)
    else:
        rows = tile_rows(S)
    return rows


@triton.jit
def _by_token(acc: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Transposes sums that are in the order of `_matrix_rows`, into the order of `tile_rows`."""
    if S.activation == "swiglu":
        paired = tl.permute(tl.reshape(acc, [2, S.rows // 2, S.width]), [2, 1, 0])
        sums = tl.reshape(paired, [S.width, S.rows])
    else:
        sums = tl.trans(acc)
    return sums


@triton.jit
def _scale_units(scales: tl.tensor, row: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Returns for each row the power of two in which its largest scale is from 64 to 128.

    In those units no weight overflows float16, and only negligible ones are subnormal.
    """
    k = tl.arange(0, _GROUPS)[None, :] * S.group_size
    largest = tl.full([S.rows, _GROUPS], 2.0**-100, tl.float32)
    for first in range(0, S.inputs, _GROUPS * S.group_size):
        some_scales = widen_scales(tl.load(scales + group_offset(row, first + k, S)))
        largest = tl.maximum(largest, tl.abs(some_scales))
    exponent = tl.max(largest, 1, keep_dims=True).to(tl.int32, bitcast=True) & 0x7F800000
    return exponent.to(tl.float32, bitcast=True) / 64


@triton.jit
def for_each_input(by_span: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Repeats values that are given for each span of a step, to the shape of the step's weights.

    Loading one for each input would send the widened weights through shared memory.
    """
    SPANS: tl.constexpr = S.step // S.span
    repeated = tl.broadcast_to(by_span[:, :, None], [S.rows, SPANS, S.span])
    return tl.reshape(repeated, [S.rows, S.step])


@triton.jit
def widen_step(
    tile: tl.tensor, zero_points: tl.tensor, offset: tl.tensor, DTYPE: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """Returns a step's weights before they are scaled. `offset` locates each span's zero point."""
    if zero_points is None:
        values = widen(tile, None, DTYPE, S)
    else:
        values = widen(tile, for_each_input(tl.load(zero_points + offset), S), DTYPE, S)
    return values


@triton.jit
def sum_products(
    codes: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    row: tl.tensor,
    x: tl.tensor,
    is_token: tl.tensor,
    split: tl.tensor,
    S: tl.constexpr,
    NEXT: tl.constexpr,
) -> tl.tensor:
    """Returns some rows of the weight times some tokens, over one split of the inputs.

    `row` is [rows, 1], and `x` [1, tokens] points to each token's inputs. The sums lack the factors
    of `load_row_scales`. It waits for the kernel before.
    """
    DTYPE: tl.constexpr = x.dtype.element_ty
    # Weights are scaled in a dtype that holds their scales, so that they are rounded only once.
    SCALES_FIT: tl.constexpr = scales.dtype.element_ty == DTYPE or scales.dtype.element_ty.is_int()
    IN_FLOAT32: tl.constexpr = S.normalize or (S.scale_weights and not SCALES_FIT)
    WIDENED: tl.constexpr = tl.float32 if IN_FLOAT32 else DTYPE
    ROW_BYTES: tl.constexpr = S.inputs // S.codes_per_byte
    STEP_BYTES: tl.constexpr = S.step // S.codes_per_byte
    STEPS: tl.constexpr = (S.inputs - 1) // (S.step * S.splits) + 1  # in a split
    EVEN_K: tl.constexpr = STEPS * S.step * S.splits == S.inputs
    codes += row * ROW_BYTES
    if S.normalize:
        units = _scale_units(scales, row, S)

    byte = tl.arange(0, STEP_BYTES)[None, :]
    span = tl.arange(0, S.step // S.span)[None, :] * S.span
    down = tl.arange(0, S.step)[:, None]
    acc = tl.full([S.rows, x.shape[1]], 0, tl.float32)

    wait(NEXT)
    for step in tl.range(STEPS, num_stages=S.stages):
        first = (split * STEPS + step) * S.step
        k = first + down
        inputs = tl.load(x + k, is_token & ((k < S.inputs) | EVEN_K), 0.0)
        wait_for_last_dot(inputs)
        column = (split * STEPS + step) * STEP_BYTES + byte
        tile = tl.load(codes + column, (column < ROW_BYTES) | EVEN_K, 0)
        offset = group_offset(row, first + span, S)
        values = widen_step(tile, zero_points, offset, WIDENED, S)
        if S.groups == 1:
            acc = dot(values, inputs, acc)
        elif S.scale_weights:
            factors = widen_scales(tl.load(scales + offset))
            if S.normalize:
                factors *= 1 / units
            factors = for_arithmetic(for_each_input(factors.to(WIDENED), S))
            acc = dot((for_arithmetic(values) * factors).to(DTYPE), inputs, acc)
        else:
            acc += dot(values, inputs, tl.zeros_like(acc)) * widen_scales(tl.load(scales + offset))
    if S.normalize:
        acc *= units
    return acc


@triton.jit(do_not_specialize=["tokens"])
def quantized_matrix_kernel(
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
    """Computes a tile of outputs for a tile of tokens.

    Weights are the left operand, which tensor cores take from registers. With several splits,
    `out` is float32 [tokens, splits, outputs], for `merge_splits_kernel`.
    """
    token = tl.program_id(1).to(tl.int64) * S.width + tl.arange(0, S.width)
    split = tl.program_id(2) if S.splits > 1 else 0
    biases = load_bias(bias, S)
    row_scales = load_row_scales(scales, global_scales, tile_rows(S)[None, :], S)
    acc = sum_products(
        codes, scales, zero_points, _matrix_rows(S)[:, None],
        x + token[None, :] * S.inputs, token[None, :] < tokens, split, S, NEXT,
    )  # fmt: skip
    nearly_done(NEXT)

    sums = _by_token(acc, S) * row_scales
    token = token[:, None]
    if S.splits == 1:
        finish(sums + biases, residual, out, token, tokens, S)
    else:
        place = tl.program_id(0) * S.rows + tl.arange(0, S.rows)[None, :]
        address = out + (token * S.splits + tl.program_id(2)) * S.outputs + place
        tl.store(address, sums, (token < tokens) & (place < S.outputs))


@triton.jit
def merge_splits_kernel(
    partial_sums: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    S: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Adds up the splits' sums for some outputs of one token, and finishes them."""
    SPLITS: tl.constexpr = S.splits
    token = tl.program_id(1)
    place = tl.program_id(0) * S.rows + tl.arange(0, S.rows)[None, :]
    acc = tl.full([1, S.rows], 0, tl.float32) + load_bias(bias, S)
    wait(NEXT)
    for split in tl.static_range(SPLITS):
        offset = (token * SPLITS + split) * S.outputs + place
        acc += tl.load(partial_sums + offset, place < S.outputs, 0.0)
    finish(acc, residual, out, token, token + 1, S)
