"""The rotary embedding op: its spec, reference and samples.

`rope(q, k, positions, norm=None, write=None)` rotates q and k in place.

q is [tokens, heads, head_dim] and k is [tokens, kv_heads, head_dim]; both may be views of one qkv
buffer. positions is [tokens], or [axes, tokens] where the spec has sections.

With `gated_q`, q is [tokens, heads, 2 * head_dim]. The second half of each head is its gate for
attention's output, which stays as it is.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from turnout.config.rope import Frequencies
from turnout.dispatch.op import Cost, Function, Op
from turnout.ops.attention.cache import (
    FP8,
    Cache,
    QuantizedCache,
    check_caches,
    head_bytes,
    unpack,
    write_slots,
)
from turnout.ops.launch import check_tensor
from turnout.ops.rope.frequencies import frequency_axes, inverse_frequencies
from turnout.ops.samples import add_outliers
from turnout.platforms.device import Device

_LONGEST_CONTEXT = 262_144  # Qwen3-VL's


@dataclass(frozen=True, kw_only=True)
class RopeSpec:
    """The shapes, frequencies and fusions of a rotary embedding."""

    dtype: torch.dtype
    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int  # the rest of each head is not rotated
    frequencies: Frequencies
    sections: tuple[int, ...] = ()  # pairs per axis
    interleaved: bool = False  # how sections are laid out
    adjacent: bool = False  # pairs are (2i, 2i + 1), not (i, i + rotary_dim / 2)
    norm_eps: float | None = None  # fusion: RMSNorm over each head of q and k first
    norm_unit_offset: bool = False  # fusion: whose factor is 1 + weight, added in float32
    cache_block: int | None = None  # fusion: then write k and v to a cache with this block size
    cache_dtype: torch.dtype | None = None  # fusion: quantized to this dtype
    static_scales: bool = False  # fusion: with the caches' `static_scales`
    gated_q: bool = False  # fusion: a gate follows each head of q

    def __post_init__(self) -> None:
        if self.rotary_dim % 2 or not 0 < self.rotary_dim <= self.head_dim:
            raise ValueError(
                f"rotary_dim must be even and within head_dim ({self.head_dim}), "
                f"not {self.rotary_dim}"
            )
        if self.sections and sum(self.sections) != self.rotary_dim // 2:
            raise ValueError(f"sections {self.sections} must add up to {self.rotary_dim // 2}")

    @property
    def q_width(self) -> int:
        """The size of a head of q, with its gate if it has one."""
        return 2 * self.head_dim if self.gated_q else self.head_dim


class HeadNorm(NamedTuple):
    """The weights of the RMSNorm over each head of q and of k."""

    q_weight: torch.Tensor  # [head_dim]
    k_weight: torch.Tensor


class CacheWrite(NamedTuple):
    """The values to store beside the rotated keys, and where both go in the KV cache."""

    v: torch.Tensor  # shaped like k
    key_cache: Cache  # of [blocks, kv_heads, cache_block, head_dim]
    value_cache: Cache
    # [tokens] int32: block * cache_block + offset. A negative slot is padding, which may be written
    # to block 0.
    slot_mapping: torch.Tensor


def cache_tensors(cache: Cache | None) -> tuple[torch.Tensor | None, ...]:
    """Returns a cache's data, scales and static scales, with None for those that it lacks."""
    if isinstance(cache, QuantizedCache):
        return *unpack(cache), cache.static_scales
    return cache, None, None


def _reference(spec: RopeSpec, device: Device) -> Function:
    half = spec.rotary_dim // 2
    frequencies = inverse_frequencies(spec.frequencies, spec.rotary_dim).to(device.torch)
    axes = torch.tensor(
        frequency_axes(spec.sections, spec.interleaved), dtype=torch.int64, device=device.torch
    )
    first = slice(0, half)
    second = slice(half, 2 * half)
    if spec.adjacent:
        first = slice(0, 2 * half, 2)
        second = slice(1, 2 * half, 2)

    def rope(
        q: torch.Tensor,
        k: torch.Tensor,
        positions: torch.Tensor,
        norm: None = None,
        write: None = None,
    ) -> None:
        check_positions(spec, positions, len(q))
        pair_positions = positions[:, None] if positions.ndim == 1 else positions[axes].T
        angles = pair_positions.float() * frequencies
        cos = angles.cos()[:, None] * spec.frequencies.amplitude
        sin = angles.sin()[:, None] * spec.frequencies.amplitude
        for heads in (q, k):
            x = heads[..., first].float()
            y = heads[..., second].float()
            # In float32, x and y are views of `heads`, so both results come before either store.
            heads[..., first], heads[..., second] = x * cos - y * sin, y * cos + x * sin

    return rope


def check_positions(spec: RopeSpec, positions: torch.Tensor, tokens: int) -> None:
    """Raises ValueError unless `positions` has a shape and dtype that the spec allows."""
    shapes = [(tokens,), (len(spec.sections), tokens)] if spec.sections else [(tokens,)]
    if positions.shape not in shapes or positions.dtype not in (torch.int32, torch.int64):
        allowed = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(
            f"positions must be integers of shape {allowed}, "
            f"not {positions.dtype} {list(positions.shape)}"
        )


def check_arguments(
    spec: RopeSpec,
    q: torch.Tensor,
    k: torch.Tensor,
    positions: torch.Tensor,
    norm: HeadNorm | None,
    write: CacheWrite | None,
) -> None:
    """Checks the arguments for a kernel that reads by address."""
    tokens = q.shape[0]
    check_tensor("q", q, spec.dtype, tokens, spec.heads, spec.q_width)
    check_tensor("k", k, spec.dtype, tokens, spec.kv_heads, spec.head_dim)
    check_positions(spec, positions, tokens)
    if (norm is None) != (spec.norm_eps is None) or (write is None) != (spec.cache_block is None):
        raise ValueError("norm and write must be given exactly where the spec asks for them")
    for weight in norm or ():
        check_tensor("a norm weight", weight, spec.dtype, spec.head_dim)
    if write and spec.cache_block:
        check_tensor("v", write.v, spec.dtype, *k.shape)
        check_tensor("slot_mapping", write.slot_mapping, torch.int32, tokens)
        dtype = spec.cache_dtype or spec.dtype
        block_shape = (spec.kv_heads, spec.cache_block, spec.head_dim)
        check_caches(write.key_cache, write.value_cache, dtype, block_shape, spec.static_scales)


def _complete(spec: RopeSpec, rotate: Function) -> Function:
    """Returns `rotate`, between the spec's norm and its cache write in PyTorch."""

    def rope(
        q: torch.Tensor,
        k: torch.Tensor,
        positions: torch.Tensor,
        norm: HeadNorm | None = None,
        write: CacheWrite | None = None,
    ) -> None:
        # A kernel that knows no gates may assume that a token's heads are adjacent.
        queries = q[..., : spec.head_dim].contiguous() if spec.gated_q else q
        if spec.norm_eps is not None:
            assert norm is not None
            for heads, weight in zip((queries, k), norm, strict=True):
                factor = 1 + weight.float() if spec.norm_unit_offset else weight.float()
                heads.copy_(torch.rms_norm(heads.float(), [spec.head_dim], factor, spec.norm_eps))
        rotate(queries, k, positions)
        if spec.gated_q:
            q[..., : spec.head_dim] = queries
        if spec.cache_block is not None:
            assert write is not None
            slots = write.slot_mapping.clamp(min=0)
            write_slots(write.key_cache, slots, k)
            write_slots(write.value_cache, slots, write.v)

    return rope


def _empty_cache(spec: RopeSpec, shape: tuple[int, ...], device: torch.device) -> Cache:
    """Returns a cache of zeros. Its static scales, if any, are too small for outliers."""
    if spec.cache_dtype is None:
        return torch.zeros(shape, dtype=spec.dtype, device=device)
    codes = torch.zeros(shape, dtype=torch.uint8, device=device).view(FP8)
    scales = torch.zeros(shape[:3], device=device)
    if not spec.static_scales:
        return QuantizedCache(codes, scales)
    return QuantizedCache(codes, scales, scales.new_empty(spec.kv_heads).uniform_(0.01, 0.03))


def _sample(spec: RopeSpec, tokens: int, device: torch.device) -> tuple[Any, ...]:
    kv_size = spec.kv_heads * spec.head_dim
    sizes = [spec.heads * spec.q_width, kv_size, kv_size]
    qkv = torch.randn(tokens, sum(sizes), dtype=spec.dtype, device=device)
    q, k, v = qkv.split(sizes, dim=1)
    q = q.unflatten(1, (spec.heads, spec.q_width))
    k = k.unflatten(1, (spec.kv_heads, spec.head_dim))
    v = v.unflatten(1, (spec.kv_heads, spec.head_dim))
    shape = (len(spec.sections), tokens) if spec.sections else (tokens,)
    positions = torch.randint(8192, shape, dtype=torch.int32, device=device)
    norm = write = None
    if spec.norm_eps is not None:
        mean = 0 if spec.norm_unit_offset else 1
        norm = HeadNorm(*(mean + qkv.new_empty(spec.head_dim).normal_(std=0.2) for _ in range(2)))
    if spec.cache_block is not None:
        blocks = tokens // spec.cache_block + 1
        # The last block is spare, for a kernel that takes a negative slot as an index from the end.
        cache_shape = (blocks + 2, spec.kv_heads, spec.cache_block, spec.head_dim)
        caches = [_empty_cache(spec, cache_shape, device) for _ in range(2)]
        slots = torch.randperm(blocks * spec.cache_block, dtype=torch.int32, device=device)
        slot_mapping = slots[:tokens] + spec.cache_block  # block 0 is for padding
        write = CacheWrite(v, caches[0], caches[1], slot_mapping)
    return q, k, positions, norm, write


def _awkward(spec: RopeSpec, tokens: int, device: torch.device) -> tuple[Any, ...]:
    """Returns arguments as a graph has them, with a token of padding, whose results are free.

    The positions are a slice of a wider buffer.
    """
    q, k, positions, norm, write = _sample(spec, tokens, device)
    add_outliers(k)
    buffer = positions.new_empty(*positions.shape[:-1], tokens + 4).random_(_LONGEST_CONTEXT)
    positions = buffer[..., :tokens]
    if write and tokens > 1:
        write.slot_mapping[-1] = -1
        for padding in (q[-1], k[-1], write.v[-1]):
            padding.fill_(torch.nan)
        null_block = torch.arange(spec.cache_block or 0, device=device)
        for cache in (write.key_cache, write.value_cache):
            write_slots(cache, null_block, k[-1:].expand(len(null_block), -1, -1))
    return q, k, positions, norm, write


def _cost(spec: RopeSpec, tokens: int) -> Cost:
    touched = spec.rotary_dim if spec.norm_eps is None else spec.head_dim
    token_bytes = 2 * (spec.heads + spec.kv_heads) * touched * spec.dtype.itemsize
    if spec.cache_block is not None:
        written_bytes = 2 * head_bytes(spec.head_dim, spec.cache_dtype or spec.dtype)
        token_bytes += spec.kv_heads * (head_bytes(spec.head_dim, spec.dtype) + written_bytes)
    return Cost(tokens * token_bytes)


ROPE = Op(
    name="rope",
    spec=RopeSpec,
    reference=_reference,
    sample=_sample,
    awkward=_awkward,
    cost=_cost,
    fusions=(
        "norm_eps",
        "norm_unit_offset",
        "cache_block",
        "cache_dtype",
        "static_scales",
        "gated_q",
    ),
    complete=_complete,
    expand_scales=lambda spec, scales: scales[..., None],
)
