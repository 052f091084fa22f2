"""Device code for `w8a8_linear` on any GPU whose tensor cores take the 8-bit type."""

from typing import NamedTuple

import triton
import triton.language as tl

from turnout.ops.chain_code import nearly_done, wait
from turnout.ops.dot_code import INTERPRETED
from turnout.ops.fp8_code import widen_fp8
from turnout.ops.linear.triton_code import activate, swiglu
from turnout.ops.quantize.triton_code import quantize_groups
from turnout.ops.w8a8_linear.op import EXPERT_TILE

_EXPERT_TILE = tl.constexpr(EXPERT_TILE)
_BAND = tl.constexpr(1024)  # tokens whose tiles run together, and share weights through the cache


class Shape(NamedTuple):
    """The compile-time constants of the kernel."""

    outputs: int
    inputs: int
    activation: str
    grouped_inputs: bool  # a token has a scale for each step
    grouped_weights: bool  # so has each output
    rows: int  # outputs in a tile
    width: int  # tokens in a tile
    step: int  # inputs at a time


@triton.jit
def _product(x: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """Returns one step's sums: exact int32 for int8, and float32 for FP8.

    FP8 tensor cores keep about 14 bits of a sum, so they must not carry it from step to step.
    """
    if x.dtype.is_int8():
        sums = tl.dot(x, weights, out_dtype=tl.int32)
    elif INTERPRETED:  # which misreads subnormal codes
        x_values = widen_fp8(x.to(tl.uint8, bitcast=True), tl.float32)
        sums = tl.dot(x_values, widen_fp8(weights.to(tl.uint8, bitcast=True), tl.float32))
    else:
        sums = tl.dot(x, weights, max_num_imprecise_acc=x.shape[1])
    return sums


@triton.jit
def _tile(tokens: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Returns this program's first token, and the number of its tile of outputs."""
    IN_BAND: tl.constexpr = (S.outputs + S.rows - 1) // S.rows * (_BAND // S.width)
    band_start = tl.program_id(0) // IN_BAND * _BAND
    number = tl.program_id(0) % IN_BAND
    token_tiles = tl.cdiv(tl.minimum(tokens - band_start, _BAND), S.width)
    return band_start + number % token_tiles * S.width, number // token_tiles


@triton.jit(do_not_specialize=["tokens"])
def w8a8_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    tile_experts: tl.tensor,
    num_expert_tiles: tl.tensor,
    tokens: tl.tensor,
    S: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Computes a tile of outputs for a tile of tokens. Spare tokens and rows repeat the last.

    With `out_scales`, a token's results in the tile are one group, and are quantized to FP8.
    `tile_experts` and `num_expert_tiles` are `ExpertTiles`.
    """
    PAIRED: tl.constexpr = 2 if S.activation == "swiglu" else 1
    RESULTS: tl.constexpr = S.outputs // PAIRED
    first_token, output_tile = _tile(tokens, S)
    token = first_token + tl.arange(0, S.width)
    read_token = tl.minimum(token, tokens - 1)
    row = tl.minimum(output_tile * S.rows + tl.arange(0, S.rows), S.outputs - 1)
    row = row // PAIRED + row % PAIRED * RESULTS  # each gate before its up projection
    k = tl.arange(0, S.step)
    x += read_token[:, None].to(tl.int64) * S.inputs + k[None, :]
    weight += row[None, :].to(tl.int64) * S.inputs + k[:, None]

    EXACT: tl.constexpr = x.dtype.element_ty.is_int8() and not S.grouped_inputs
    acc = tl.full([S.width, S.rows], 0, tl.int32 if EXACT else tl.float32)
    wait(NEXT)
    if tile_experts is not None:
        if first_token // _EXPERT_TILE >= tl.load(num_expert_tiles):
            return
        GROUPS: tl.constexpr = S.inputs // S.step if S.grouped_weights else 1
        rows_before = tl.load(tile_experts + first_token // _EXPERT_TILE).to(tl.int64) * S.outputs
        weight += rows_before * S.inputs
        weight_scales += rows_before * GROUPS
    for step in range((S.inputs + S.step - 1) // S.step):
        start = step * S.step
        inside = (start + k < S.inputs) | (S.inputs % S.step == 0)
        codes = tl.load(x + start, inside[None, :], 0.0)
        sums = _product(codes, tl.load(weight + start, inside[:, None], 0.0))
        if S.grouped_inputs:
            sums *= tl.load(x_scales + step * tokens + read_token)[:, None]
        if S.grouped_weights:
            sums *= tl.load(weight_scales + step * S.outputs + row).to(tl.float32)[None, :]
        acc += sums
    nearly_done(NEXT)

    result = acc.to(tl.float32)
    if not S.grouped_inputs:
        result *= tl.load(x_scales + read_token)[:, None]
    if not S.grouped_weights:
        result *= tl.load(weight_scales + row).to(tl.float32)[None, :]
    if bias is not None:
        result += tl.load(bias + row).to(tl.float32)[None, :]
    if S.activation == "swiglu":
        gate, up = tl.split(tl.reshape(result, [S.width, S.rows // 2, 2]))
        result = swiglu(gate, up)
    result = activate(result, S)
    column = output_tile * (S.rows // PAIRED) + tl.arange(0, S.rows // PAIRED)[None, :]
    offset = token[:, None].to(tl.int64) * RESULTS + column
    mask = (token[:, None] < tokens) & (column < RESULTS)
    if residual is not None:
        result += tl.load(residual + offset, mask).to(tl.float32)
    if out_scales is not None:
        result, scales = quantize_groups(tl.where(mask, result, 0.0), "fp8")
        tl.store(out_scales + output_tile * tokens + token, scales, token < tokens)
    tl.store(out + offset, result, mask)
