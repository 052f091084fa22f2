"""Prefill attention on Hopper, whose tensor cores run while the threads compute the softmax."""

import torch

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.attention.cache import CACHE_DTYPES, Cache, unpack
from turnout.ops.attention.op import ATTENTION, AttentionSpec, PagedSequences, check_arguments
from turnout.ops.attention.triton import OUTPUT_FORMATS, shape_for
from turnout.ops.launch import Next, check_aligned, hopper_kernel, options
from turnout.ops.quantize.format import Activations
from turnout.ops.quantize.output import unpack_output
from turnout.platforms.device import Device

ROWS = 128  # 64 for each group of warps that computes


def build(spec: AttentionSpec, device: Device) -> Function:
    from turnout.ops.attention.hopper_code import prefill_kernel

    # These sizes were measured on an H100.
    short_window = bool(spec.window and spec.window <= 512)
    keys = 64 if short_window else 128
    stages = 4 if short_window else 2
    if spec.head_dim == 256:  # no more fits in the registers, or in shared memory
        keys = 64
        stages = 2
    shape = shape_for(spec, ROWS, keys)
    launch_options = options(device.platform, Next.AT_ONCE)

    def prefill(
        q: torch.Tensor,
        key_cache: Cache,
        value_cache: Cache,
        seqs: PagedSequences,
        out: Activations,
        sinks: torch.Tensor | None = None,
    ) -> None:
        num_seqs = check_arguments(spec, q, key_cache, value_cache, seqs, out, sinks)
        key_data, key_scales = unpack(key_cache)
        value_data, value_scales = unpack(value_cache)
        out_data, out_scales, scale_stride = unpack_output(out)
        check_aligned(q=q, key_cache=key_data, value_cache=value_data, out=out_data)
        tiles = (q.shape[0] * shape.group // ROWS + num_seqs) * spec.kv_heads
        prefill_kernel[(min(tiles, device.platform.processors),)](
            q, key_data, key_scales, value_data, value_scales,
            seqs.block_table, seqs.seq_lens, seqs.cu_seqlens, sinks,
            out_data, out_scales, scale_stride,
            q.stride(0), seqs.block_table.stride(0), num_seqs, tiles, shape, stages,
            **launch_options,
        )  # fmt: skip

    return prefill


KERNEL = hopper_kernel(
    op=ATTENTION,
    build=build,
    variants=lambda spec, platform: (2,),
    handles=dict(
        heads=ANY,
        kv_heads=ANY,
        head_dim=(64, 128, 256),
        block_size=range(16, 1 << 20, 16),
        window=ANY,
        sinks=ANY,
        cache_dtype=CACHE_DTYPES,
        output_format=OUTPUT_FORMATS,
        output_gate=ANY,
    ),
)
