"""Rotary embedding, q/k norm and cache write in one Triton launch."""

import torch

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.attention.cache import CACHE_DTYPES
from turnout.ops.launch import FLOATS, Next, ceil_div, next_power_of_two, options, triton_kernel
from turnout.ops.rope.frequencies import inverse_frequencies
from turnout.ops.rope.op import ROPE, CacheWrite, HeadNorm, RopeSpec, cache_tensors, check_arguments
from turnout.platforms.device import Device

# Measured on an H100.
HEADS_PER_PROGRAM = 8
WARPS = 2
WIDE_HEAD = 256  # from which a program has half the heads and half the warps


def build(spec: RopeSpec, device: Device) -> Function:
    from turnout.ops.rope.triton_code import Shape, rope_kernel

    frequencies = inverse_frequencies(spec.frequencies, spec.rotary_dim).to(device.torch)
    pairs = next_power_of_two(spec.rotary_dim // 2)
    width = next_power_of_two(spec.head_dim)
    divisor = 2 if spec.head_dim >= WIDE_HEAD else 1
    shape = Shape(
        heads=spec.heads,
        kv_heads=spec.kv_heads,
        head_dim=spec.head_dim,
        rotary_dim=spec.rotary_dim,
        amplitude=spec.frequencies.amplitude,
        interleaved=spec.interleaved,
        adjacent=spec.adjacent,
        norm_eps=spec.norm_eps or 0.0,
        norm_unit_offset=spec.norm_unit_offset,
        cache_block=spec.cache_block or 0,
        tile=HEADS_PER_PROGRAM // divisor,
        pairs=pairs,
        strip=max(pairs, width // 8),
        width=width,
    )
    tiles = ceil_div(spec.heads, shape.tile) + ceil_div(spec.kv_heads, shape.tile)
    launch_options = options(device.platform, Next.AT_ONCE, WARPS // divisor)

    def rope(
        q: torch.Tensor,
        k: torch.Tensor,
        positions: torch.Tensor,
        norm: HeadNorm | None = None,
        write: CacheWrite | None = None,
    ) -> None:
        check_arguments(spec, q, k, positions, norm, write)
        sections = spec.sections if positions.ndim == 2 else (spec.rotary_dim // 2,)
        rope_kernel[(q.shape[0] * tiles,)](
            q,
            k,
            positions,
            frequencies,
            *(norm or (None, None)),
            write.v if write else None,
            *cache_tensors(write.key_cache if write else None),
            *cache_tensors(write.value_cache if write else None),
            write.slot_mapping if write else None,
            *q.stride()[:2],
            *k.stride()[:2],
            *(write.v.stride()[:2] if write else (0, 0)),
            positions.stride(0),
            positions.stride(-1),
            sections,
            shape,
            **launch_options,
        )

    return rope


KERNEL = triton_kernel(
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
        adjacent=ANY,
        norm_eps=ANY,
        norm_unit_offset=ANY,
        cache_block=ANY,
        cache_dtype=CACHE_DTYPES,
        static_scales=ANY,
        gated_q=ANY,
    ),
)
