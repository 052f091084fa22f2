"""Device code that multiplies by MXFP4 as the checkpoint stores it, exactly at every scale."""

import triton
import triton.language as tl

from turnout.ops.chain_code import wait
from turnout.ops.dot_code import dot, wait_for_last_dot
from turnout.ops.moe.grouped_code import Weights, consecutive_rows, in_tile_order


@triton.jit
def first_group(S: tl.constexpr) -> tl.tensor:
    """Returns the first group of 32 inputs that this program sums over."""
    return tl.program_id(1) * (S.steps * S.step // 32) if S.splits > 1 else 0


@triton.jit
def has_group(first: tl.tensor, group: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Returns which groups, counted from `first`, exist."""
    return (group < S.groups - first) | (S.inputs % (S.step * S.splits) == 0)


@triton.jit
def _value(code: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """Returns the value of the code in bits SHIFT and up.

    A float with the code's sign in bit 31 and its other bits in 22 to 24 is that value divided by 2
    ** 126.
    """
    bits = code * (1 << 28 - SHIFT | 1 << 22 - SHIFT) & 0x81C00000
    return bits.to(tl.float32, bitcast=True) * 2.0**126


@triton.jit
def product(
    weights: Weights,
    first_row: tl.tensor,
    x: tl.tensor,
    is_pair: tl.tensor,
    S: tl.constexpr,
    P: tl.constexpr,
    NEXT: tl.constexpr,
) -> tl.tensor:
    """Multiplies MXFP4 weights by a tile of pairs, as a `product` of `grouped_code.py`."""
    GROUPS: tl.constexpr = S.step // 32  # in a step
    row = consecutive_rows(first_row, S)[:, None]
    byte = tl.arange(0, GROUPS * 16)[None, :]
    group = tl.arange(0, GROUPS)[None, :]
    k = tl.arange(0, S.step)[:, None]
    acc = tl.full([S.rows, x.shape[1]], 0, tl.float32)
    wait(NEXT)
    for step in range(S.steps):
        first = first_group(S) + step * GROUPS
        inputs = tl.load(x + k + first * 32, is_pair & has_group(first, k // 32, S), 0.0)
        if inputs.dtype != tl.bfloat16:  # float16 cannot hold every weight
            inputs = inputs.to(tl.float32)
        wait_for_last_dot(inputs)
        packed_at = weights.weight + (row * S.groups + first) * 16 + byte
        packed = tl.load(packed_at, has_group(first, byte // 16, S), 0).to(tl.uint32)
        exponent_at = weights.scales + row * S.groups + first + group
        exponent = tl.load(exponent_at, has_group(first, group, S), 0).to(tl.int32)
        # 2 ** -127 is a subnormal.
        scale = tl.maximum(exponent << 23, 1 << 22).to(tl.float32, bitcast=True)
        scale = tl.reshape(tl.broadcast_to(scale[:, :, None], [S.rows, GROUPS, 16]), packed.shape)
        low = (_value(packed & 15, 0) * scale).to(inputs.dtype)
        high = (_value(packed & 240, 4) * scale).to(inputs.dtype)
        acc = dot(tl.interleave(low, high), inputs, acc)
    return in_tile_order(acc, S)
