"""Device code that multiplies by weights as the checkpoint stores them, exactly at every scale."""

import triton
import triton.language as tl

from turnout.ops.dot_code import dot
from turnout.ops.mxfp4_moe.grouped_code import first_group, within


@triton.jit
def _value(code: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """Of a code in bits SHIFT and up. Its sign in bit 31 and its other bits in 22 to 24 are its value over 2 ** 126."""
    bits = code * (1 << 28 - SHIFT | 1 << 22 - SHIFT) & 0x81C00000
    return bits.to(tl.float32, bitcast=True) * 2.0**126


@triton.jit
def product(
    blocks: tl.tensor,
    scales: tl.tensor,
    first_row: tl.tensor,
    inputs: tl.tensor,
    live: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    row = ((first_row + tl.arange(0, S.rows)) % S.outputs)[
        :, None
    ]  # spare rows wrap round, and are not stored
    byte, group = tl.arange(0, S.step * 16)[None, :], tl.arange(0, S.step)[None, :]
    k = tl.arange(0, S.step * 32)[:, None]
    acc = tl.full([S.rows, inputs.shape[1]], 0, tl.float32)
    for step in range(S.steps):
        first = first_group(S) + step * S.step
        x = tl.load(inputs + k + first * 32, live & within(first, k // 32, S), 0.0)
        if x.dtype != tl.bfloat16:  # float16 cannot hold every weight
            x = x.to(tl.float32)
        packed = tl.load(
            blocks + (row * S.groups + first) * 16 + byte, within(first, byte // 16, S), 0
        ).to(tl.uint32)
        exponent = tl.load(scales + row * S.groups + first + group, within(first, group, S), 0).to(
            tl.int32
        )
        scale = tl.maximum(exponent << 23, 1 << 22).to(
            tl.float32, bitcast=True
        )  # 2 ** -127 is a subnormal
        scale = tl.reshape(tl.broadcast_to(scale[:, :, None], [S.rows, S.step, 16]), packed.shape)
        low, high = _value(packed & 15, 0), _value(packed & 240, 4)
        acc = dot(tl.interleave((low * scale).to(x.dtype), (high * scale).to(x.dtype)), x, acc)
    return acc
