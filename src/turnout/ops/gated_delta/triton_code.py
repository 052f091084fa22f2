"""Device code that Gated DeltaNet's decode and prefill share: the gates and the gated norm."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from turnout.ops.gated_delta import arguments
from turnout.ops.quantize.triton_code import quantize_groups

L2_NORM_EPS = tl.constexpr(arguments.L2_NORM_EPS)
_LOG2_E = tl.constexpr(math.log2(math.e))


class Shape(NamedTuple):
    """The compile-time constants of the kernels."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    key_width: int  # key_dim, padded to a power of two
    value_width: int
    channels: int
    taps: int  # of the convolution
    taps_width: int
    norm_eps: float
    query_scale: float
    split_operands: bool  # a prefill multiplies float32 as two bfloat16 parts, on tensor cores


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    """Returns x * sigmoid(x), in less than half of the instructions that a division would take."""
    root = tl.rsqrt(1 + tl.exp2(x * -_LOG2_E))
    return x * root * root


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Returns log(1 + exp(x)). A series takes over where adding 1 would round exp(x) away."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small * (1 / 3)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.02, series, tl.log(1 + small))


@triton.jit
def gates(b: tl.tensor, a: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor) -> tl.tuple:
    """Returns beta and the logarithm of the decay, in float32."""
    log_decay = -tl.exp(a_log) * _softplus(a.to(tl.float32) + dt_bias)
    return tl.sigmoid(b.to(tl.float32)), log_decay


@triton.jit
def store_gated_norm(
    x: tl.tensor,
    z: tl.tensor,
    weight: tl.tensor,
    outputs: tl.tuple,
    token: tl.tensor,
    is_token: tl.tensor,
    head: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Stores RMSNorm(x) * SiLU(z) for one head of some tokens, quantized if there are scales.

    x is float32 [tokens, value_width].
    """
    out, out_scales, scale_stride = outputs
    mean_square = tl.sum(x * x, 1, keep_dims=True) * (1 / S.value_dim)
    result = x * tl.rsqrt(mean_square + S.norm_eps) * (weight * silu(z.to(tl.float32)))
    if out_scales is not None:
        result, scales = quantize_groups(result, "fp8")
        tl.store(out_scales + head * scale_stride + token, scales, is_token)
    index = tl.arange(0, S.value_width)[None, :]
    out += (token[:, None] * S.value_heads + head) * S.value_dim + index
    tl.store(out, result, is_token[:, None] & (index < S.value_dim))
