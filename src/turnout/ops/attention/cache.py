"""The forms of a layer's paged keys or values, which `rope` writes and `attention` reads.

A cache is a tensor of [blocks, kv_heads, block_size, head_dim] in the activations' dtype, or a
`QuantizedCache`. A spec's `cache_dtype` is None for the first, and FP8 for the second.
"""

from typing import NamedTuple

import torch

from turnout.ops.launch import check_optional, check_tensor
from turnout.ops.quantized_linear.format import FP8_MAX

FP8 = torch.float8_e4m3fn
CACHE_DTYPES = (None, FP8)
MIN_SCALE = 2.0**-40  # which a head of zeros gets


class QuantizedCache(NamedTuple):
    """Keys or values in FP8, with a scale for each head of each token. A value is code * scale."""

    codes: torch.Tensor  # [blocks, kv_heads, block_size, head_dim]
    scales: torch.Tensor  # float32 [blocks, kv_heads, block_size]
    # float32 [kv_heads]: a checkpoint's scales, which a write copies to its tokens' `scales`.
    # Without them, it finds the scale that makes a head's largest magnitude the largest code.
    static_scales: torch.Tensor | None = None


Cache = torch.Tensor | QuantizedCache


def head_bytes(head_dim: int, dtype: torch.dtype) -> int:
    """Returns the size of one head of one token's keys, in a cache of this dtype."""
    scale_bytes = 4 if dtype == FP8 else 0
    return head_dim * dtype.itemsize + scale_bytes


def unpack(cache: Cache) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Returns a cache's values and None, or its codes as bytes and their scales."""
    if isinstance(cache, QuantizedCache):
        return cache.codes.view(torch.uint8), cache.scales
    return cache, None


def quantize(heads: torch.Tensor, static_scales: torch.Tensor | None = None) -> QuantizedCache:
    """Returns the codes and scales of [..., kv_heads, head_dim]."""
    values = heads.float()
    if static_scales is None:
        scales = (values.abs().amax(-1) / FP8_MAX).clamp(min=MIN_SCALE)
    else:
        scales = static_scales.expand(values.shape[:-1])
    codes = (values / scales[..., None]).clamp(-FP8_MAX, FP8_MAX).to(FP8)
    return QuantizedCache(codes, scales)


def dequantize(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns the values of codes [..., head_dim], which may be given as bytes."""
    return (codes.view(FP8).float() * scales[..., None]).to(dtype)


def write_slots(cache: Cache, slots: torch.Tensor, heads: torch.Tensor) -> None:
    """Stores `heads`, of [tokens, kv_heads, head_dim], at each token's slot."""
    data, scales = unpack(cache)
    blocks = slots // data.shape[2]
    offsets = slots % data.shape[2]
    if isinstance(cache, QuantizedCache):
        heads, head_scales = unpack(quantize(heads, cache.static_scales))
        assert scales is not None and head_scales is not None
        scales[blocks, :, offsets] = head_scales
    data[blocks, :, offsets] = heads


def read_blocks(cache: Cache, blocks: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns the values in some blocks, as [kv_heads, tokens, head_dim]."""
    data, scales = unpack(cache)
    gathered = data.transpose(0, 1)[:, blocks]
    if scales is not None:
        gathered = dequantize(gathered, scales.transpose(0, 1)[:, blocks], dtype)
    return gathered.flatten(1, 2)


def check_caches(
    key_cache: Cache,
    value_cache: Cache,
    dtype: torch.dtype,
    block_shape: tuple[int, int, int],
    static_scales: bool | None = None,
) -> None:
    """Raises ValueError for caches that a kernel would misread.

    `static_scales` says whether they must have those, or is None if the kernel does not read them.
    """
    shape = (unpack(key_cache)[0].shape[0], *block_shape)
    for name, cache in (("key_cache", key_cache), ("value_cache", value_cache)):
        if isinstance(cache, QuantizedCache) != (dtype == FP8):
            raise ValueError(f"{name} must be quantized exactly where the spec asks for it")
        if not isinstance(cache, QuantizedCache):
            check_tensor(name, cache, dtype, *shape, contiguous_dims=4)
            continue
        check_tensor(name, cache.codes, dtype, *shape, contiguous_dims=4)
        check_tensor(f"{name}.scales", cache.scales, torch.float32, *shape[:3], contiguous_dims=3)
        if static_scales is not None:
            given = cache.static_scales
            check_optional(static_scales, f"{name}.static_scales", given, torch.float32, shape[1])
