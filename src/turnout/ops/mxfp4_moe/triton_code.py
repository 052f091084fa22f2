"""Device code that multiplies by weights as the checkpoint stores them, exactly at every scale."""

import triton
import triton.language as tl

from turnout.ops.dot_code import dot, wait_for_last_dot
from turnout.ops.mxfp4_moe.grouped_code import first_group, within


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
    blocks: tl.tensor,
    scales: tl.tensor,
    first_row: tl.tensor,
    inputs: tl.tensor,
    mask: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Returns a tile of the weights times the inputs, as float32 [rows, pairs]."""
    # Spare rows wrap round, and are not stored.
    row = ((first_row + tl.arange(0, S.rows)) % S.outputs)[:, None]
    byte = tl.arange(0, S.step * 16)[None, :]
    group = tl.arange(0, S.step)[None, :]
    k = tl.arange(0, S.step * 32)[:, None]
    acc = tl.full([S.rows, inputs.shape[1]], 0, tl.float32)
    for step in range(S.steps):
        first = first_group(S) + step * S.step
        x = tl.load(inputs + k + first * 32, mask & within(first, k // 32, S), 0.0)
        if x.dtype != tl.bfloat16:  # float16 cannot hold every weight
            x = x.to(tl.float32)
        wait_for_last_dot(x)
        packed_at = blocks + (row * S.groups + first) * 16 + byte
        packed = tl.load(packed_at, within(first, byte // 16, S), 0).to(tl.uint32)
        exponent_at = scales + row * S.groups + first + group
        exponent = tl.load(exponent_at, within(first, group, S), 0).to(tl.int32)
        # 2 ** -127 is a subnormal.
        scale = tl.maximum(exponent << 23, 1 << 22).to(tl.float32, bitcast=True)
        scale = tl.reshape(tl.broadcast_to(scale[:, :, None], [S.rows, S.step, 16]), packed.shape)
        low = _value(packed & 15, 0)
        high = _value(packed & 240, 4)
        acc = dot(tl.interleave((low * scale).to(x.dtype), (high * scale).to(x.dtype)), x, acc)
    return acc
