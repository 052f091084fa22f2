"""Rotary embedding on a CPU, with the q/k norm and the cache write."""

from typing import NamedTuple

import torch

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.cpu.launch import address, by_rows, launcher, numba_kernel, padded
from turnout.ops.launch import FLOATS
from turnout.ops.rope.frequencies import frequency_axes, inverse_frequencies
from turnout.ops.rope.op import ROPE, CacheWrite, HeadNorm, RopeSpec, check_arguments
from turnout.platforms.device import Device


class Heads(NamedTuple):
    """One each for q, k and v follows the job. Strides are in values."""

    start: int
    number: int
    token_stride: int
    head_stride: int
    weight: int  # of the norm, or 0
    cache: int  # or 0


class Job(NamedTuple):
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


def _describe(
    name: str, heads: torch.Tensor, weight: torch.Tensor | None, cache: torch.Tensor | None
) -> Heads:
    token, head, _ = heads.stride()
    return Heads(
        address(name, heads),
        heads.shape[1],
        token,
        head,
        address("a weight", weight),
        address("cache", cache),
    )


def build(spec: RopeSpec, device: Device) -> Function:
    launch, pairs = launcher("rope", spec.dtype), spec.rotary_dim // 2
    frequencies = inverse_frequencies(spec.frequencies, spec.rotary_dim)
    axes = torch.tensor(
        frequency_axes(spec.sections, spec.interleaved) or [0] * pairs, device="cpu"
    )
    constants = (
        spec.head_dim,
        pairs,
        spec.cache_block or 0,
        spec.frequencies.amplitude,
        spec.norm_eps or 0.0,
    )

    def rope(
        q: torch.Tensor,
        k: torch.Tensor,
        positions: torch.Tensor,
        norm: HeadNorm | None = None,
        write: CacheWrite | None = None,
    ) -> None:
        check_arguments(spec, q, k, positions, norm, write)
        tokens = q.shape[0]
        (q_weight, k_weight), (v, keys, values, slots) = (
            norm or (None, None),
            write or (k, None, None, None),
        )
        (tasks, rows), steps = (
            by_rows(tokens, spec.heads * spec.head_dim),
            (0, *positions.stride())[-2:],
        )
        tables = (
            address("frequencies", frequencies),
            address("axes", axes),
            address("slot_mapping", slots),
        )
        job = (
            address("positions", positions),
            positions.element_size(),
            *steps,
            *tables,
            tokens,
            rows,
            *constants,
        )
        launch(
            tasks,
            Job._make(job),
            _describe("q", q, q_weight, None),
            _describe("k", k, k_weight, keys),
            _describe("v", v, None, values),
            scratch=2 * 4 * padded(pairs),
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
        cache_block=ANY,
    ),
)
