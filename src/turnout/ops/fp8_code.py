"""Conversions to and from FP8 (E4M3) that give the same values on every GPU.

Codes are uint8, because Triton has no E4M3 type before sm_89. Launch a kernel with
`tensor.view(torch.uint8)`.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from turnout.ops.dot_code import INTERPRETED

# Each code is extended by its sign to 16 bits, and moved to a bfloat16's sign, low exponent and
# high mantissa bits. That is its value divided by 2 ** 120.
_TO_BFLOAT16 = tl.constexpr("""{
.reg .b32 low, high, factor, zero;
mov.b32 factor, 0x7B807B80;
mov.b32 zero, 0x80008000;
prmt.b32 low, $2, 0, 0x9180;
prmt.b32 high, $2, 0, 0xB3A2;
shl.b32 low, low, 4;
shl.b32 high, high, 4;
and.b32 low, low, 0x87F087F0;
and.b32 high, high, 0x87F087F0;
fma.rn.bf16x2 $0, low, factor, zero;
fma.rn.bf16x2 $1, high, factor, zero;
}""")
# Triton's own cast rounds twice on sm_89, first to float16.
_FROM_FLOAT32 = tl.constexpr("""{
.reg .b16 low, high;
cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;
cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;
mov.b32 $0, {low, high};
}""")


@triton.jit
def widen_fp8(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Returns the exact values of uint8 codes, as float16, bfloat16 or float32.

    The two NaN codes give NaN on some GPUs, and 480 or -480 on others.
    """
    if not INTERPRETED and DTYPE.is_bf16() and cuda_capability_geq(8, 0):
        values = tl.inline_asm_elementwise(_TO_BFLOAT16, "=r,=r,r", [codes], tl.bfloat16, True, 4)
    elif not INTERPRETED and cuda_capability_geq(8, 9):
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(DTYPE)
    else:
        # In a float16's sign, low exponent and high mantissa bits, a code is its value over 256.
        extended = codes.to(tl.int8, bitcast=True).to(tl.int16).to(tl.uint16, bitcast=True)
        scaled = (extended << 7 & 0xBF80).to(tl.float16, bitcast=True)
        values = scaled * 256 if DTYPE.is_fp16() else (scaled.to(tl.float32) * 256).to(DTYPE)
    return values


@triton.jit
def round_to_fp8(values: tl.tensor) -> tl.tensor:
    """Returns the uint8 codes nearest to the values, with ties to even.

    Values beyond 448, infinities included, become 448 or -448. NaN becomes a NaN code.
    """
    values = values.to(tl.float32)
    if not INTERPRETED and cuda_capability_geq(8, 9):
        codes = tl.inline_asm_elementwise(_FROM_FLOAT32, "=r,r,r,r,r", [values], tl.uint8, True, 4)
    else:
        bits = values.to(tl.int32, bitcast=True)
        is_nan = (bits & 0x7FFFFFFF) > 0x7F800000
        magnitude = tl.minimum(bits & 0x7FFFFFFF, 0x43E00000)  # 448
        exponent = tl.maximum(magnitude >> 23, 127 - 6)  # subnormals are spaced as 2 ** -6 is
        # Adding 2 ** 20 times the leading power rounds away all but three bits of the mantissa.
        large = (exponent + 20 << 23).to(tl.float32, bitcast=True)
        rounded = magnitude.to(tl.float32, bitcast=True) + large
        eighths = rounded.to(tl.int32, bitcast=True) & 31
        unsigned = tl.where(is_nan, 0x7F, (exponent - (127 - 6)) * 8 + eighths)
        codes = (unsigned | bits >> 24 & 0x80).to(tl.uint8)
    return codes
