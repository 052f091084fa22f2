"""Rotary embedding on a CPU, with the q/k norm and the cache write."""

from typing import NamedTuple

import torch

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.attention.cache import CACHE_DTYPES, Cache
from turnout.ops.cpu.launch import address, by_rows, launcher, numba_kernel, padded
from turnout.ops.launch import FLOATS
from turnout.ops.rope.frequencies import frequency_axes, inverse_frequencies
from turnout.ops.rope.op import ROPE, CacheWrite, HeadNorm, RopeSpec, cache_tensors, check_arguments
from turnout.platforms.device import Device


class Heads(NamedTuple):
    """The heads of q, k or v. One of each follows the job. Strides are in values."""

    start: int
    number: int
    token_stride: int
    head_stride: int
    weight: int  # of the norm, or 0
    cache: int  # or 0
    scales: int  # of a quantized cache, or 0
    static_scales: int  # or 0


class Job(NamedTuple):
    """The arguments of a launch. Tensors are addresses, and strides are in values."""

    positions: int
    position_bytes: int
    axis_stride: int
    token_stride: int
    frequencies: int  # float32 [pairs]
    axes: int  # int64 [pairs]
    slots: int
    tokens: int
    rows: int  # in a task
    head_dim: int
    pairs: int
    cache_block: int
    amplitude: float
    eps: float
    weight_offset: float  # of the norm


def _describe(
    name: str, heads: torch.Tensor, weight: torch.Tensor | None, cache: Cache | None
) -> Heads:
    token_stride, head_stride, _ = heads.stride()
    return Heads(
        address(name, heads),
        heads.shape[1],
        token_stride,
        head_stride,
        address("a weight", weight),
        *(address("a cache", tensor) for tensor in cache_tensors(cache)),
    )


def build(spec: RopeSpec, device: Device) -> Function:
    launch = launcher("rope", spec.dtype, spec.cache_dtype or spec.dtype)
    pairs = spec.rotary_dim // 2
    frequencies = inverse_frequencies(spec.frequencies, spec.rotary_dim)
    axis_of_pair = frequency_axes(spec.sections, spec.interleaved) or [0] * pairs
    axes = torch.tensor(axis_of_pair, device="cpu")
    amplitude = spec.frequencies.amplitude
    norm_constants = (spec.norm_eps or 0.0, float(spec.norm_unit_offset))
    constants = (spec.head_dim, pairs, spec.cache_block or 0, amplitude, *norm_constants)
    scratch = 2 * 4 * padded(pairs)  # a token's cosines and sines

    def rope(
        q: torch.Tensor,
        k: torch.Tensor,
        positions: torch.Tensor,
        norm: HeadNorm | None = None,
        write: CacheWrite | None = None,
    ) -> None:
        check_arguments(spec, q, k, positions, norm, write)
        tokens = q.shape[0]
        q_weight, k_weight = norm or (None, None)
        v, key_cache, value_cache, slots = write or (k, None, None, None)
        tasks, rows = by_rows(tokens, spec.heads * spec.head_dim)
        position_strides = (0, *positions.stride())[-2:]  # with no axes, their stride is 0
        tables = (
            address("frequencies", frequencies),
            address("axes", axes),
            address("slot_mapping", slots),
        )
        job = (
            address("positions", positions),
            positions.element_size(),
            *position_strides,
            *tables,
            tokens,
            rows,
            *constants,
        )
        launch(
            tasks,
            Job._make(job),
            _describe("q", q, q_weight, None),
            _describe("k", k, k_weight, key_cache),
            _describe("v", v, None, value_cache),
            scratch=scratch,
        )

    return rope


KERNEL = numba_kernel(
    op=ROPE,
    build=build,
    handles=dict(
        dtype=FLOATS,
        heads=ANY,
        kv_heads=ANY,
        head_dim=ANY,
        rotary_dim=ANY,
        frequencies=ANY,
        sections=ANY,
        interleaved=ANY,
        norm_eps=ANY,
        norm_unit_offset=ANY,
        cache_block=ANY,
        cache_dtype=CACHE_DTYPES,
        static_scales=ANY,
        gated_q=ANY,
    ),
)
