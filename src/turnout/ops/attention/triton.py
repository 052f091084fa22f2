"""Paged attention in Triton: tiled for prompts, and split along the keys for decode."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.attention.cache import CACHE_DTYPES, Cache, unpack
from turnout.ops.attention.op import ATTENTION, AttentionSpec, PagedSequences, check_arguments
from turnout.ops.launch import (
    FLOATS,
    Next,
    ceil_div,
    next_power_of_two,
    options,
    pipeline_stages,
    shrink_to_fit,
    triton_kernel,
)
from turnout.ops.quantize.format import (
    FP8_GROUP_SIZE,
    FP8_GROUPS,
    Activations,
)
from turnout.ops.quantize.output import unpack_output
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform

MAX_SPLITS = 64  # the merge always has room for this many, so that no batch size compiles it again
FEW_SPLITS = 8  # up to which one program merges several heads
OUTPUT_FORMATS = (None, FP8_GROUPS)


class Tiles(NamedTuple):
    """The tile sizes and launch settings of an attention kernel."""

    rows: int  # (query, head) pairs
    keys: int
    warps: int
    stages: int


def choose_tiles(spec: AttentionSpec, platform: Platform) -> Tiles:
    """Returns the fastest tiles on an H100, shrunk to fit this device's shared memory."""
    if spec.decode:
        rows = max(next_power_of_two(spec.heads // spec.kv_heads), 16)
        tiles = Tiles(rows=rows, keys=64, warps=2 if spec.cache_dtype else 4, stages=3)
    else:
        tiles = Tiles(rows=128, keys=64, warps=8, stages=5)
    if spec.head_dim > 128:  # the sums take twice the registers
        tiles = tiles._replace(keys=32, warps=max(tiles.warps, 4))
    if spec.dtype == torch.float32:
        # float32 uses no tensor cores, and large tiles of it take long to compile.
        tiles = Tiles(rows=tiles.rows if spec.decode else 32, keys=32, warps=4, stages=2)
    tiles = tiles._replace(stages=pipeline_stages(tiles.stages, platform))
    halve = partial(halve_tiles, keep_rows=spec.decode)  # a decode tile holds a whole group
    return shrink_to_fit(tiles, platform, partial(_shared_bytes, spec), halve)


def halve_tiles(tiles: Tiles, keep_rows: bool = False) -> Tiles | None:
    """Returns the tiles with half the rows or half the keys, or None if they cannot shrink."""
    if tiles.rows > tiles.keys and not keep_rows:
        return tiles._replace(rows=tiles.rows // 2, warps=4)
    if tiles.keys > 16:
        return tiles._replace(keys=tiles.keys // 2)
    return None


def _shared_bytes(spec: AttentionSpec, tiles: Tiles) -> int:
    """Returns an upper bound of the shared memory that the tiles take.

    Half of the pipeline's stages fetch block numbers, and the other half hold keys and values.
    """
    rows = 2 * tiles.rows + 2 * tiles.keys * (tiles.stages // 2 + 1)
    return rows * next_power_of_two(spec.head_dim) * spec.dtype.itemsize


def choose_splits(programs: int, platform: Platform) -> tuple[int, int]:
    """Returns the most parts that a sequence is split into, and the fewest keys in a part.

    A small batch is split to fill the device. A large one fills it already, and splits only a
    sequence that is so long that the others would wait for it. Neither number depends on a length,
    so a graph can hold them.
    """
    wanted = 4 * platform.processors // programs
    return (min(wanted, MAX_SPLITS), 64) if wanted > 1 else (4, 2048)


def shape_for(spec: AttentionSpec, rows: int, keys: int) -> Any:
    """Returns the compile-time constants of the kernels, as a `triton_code.Shape`."""
    from turnout.ops.attention.triton_code import Shape

    return Shape(
        kv_heads=spec.kv_heads,
        group=spec.heads // spec.kv_heads,
        head_dim=spec.head_dim,
        width=max(next_power_of_two(spec.head_dim), 16),
        q_width=spec.q_width,
        block_size=spec.block_size,
        window=spec.window or 0,
        scale=spec.head_dim**-0.5 * math.log2(math.e),
        rows=rows,
        keys=keys,
        gated=spec.output_gate,
        quantized=spec.cache_dtype is not None,
        heads_per_scale=FP8_GROUP_SIZE // spec.head_dim if spec.output_format else 1,
    )


def build(spec: AttentionSpec, device: Device) -> Function:
    from turnout.ops.attention.triton_code import prefill_kernel
    from turnout.ops.attention.triton_decode_code import decode_kernel

    tiles = choose_tiles(spec, device.platform)
    shape = shape_for(spec, tiles.rows, tiles.keys)
    launch_options = options(device.platform, Next.AT_ONCE, tiles.warps, num_stages=tiles.stages)
    if spec.decode:
        return split_decode(spec, device, decode_kernel, shape, choose_splits, launch_options)

    def prefill(
        q: torch.Tensor,
        key_cache: Cache,
        value_cache: Cache,
        seqs: PagedSequences,
        out: Activations,
        sinks: torch.Tensor | None = None,
    ) -> None:
        num_seqs = check_arguments(spec, q, key_cache, value_cache, seqs, out, sinks)
        programs = (q.shape[0] * shape.group // tiles.rows + num_seqs) * spec.kv_heads
        prefill_kernel[(programs,)](
            q, *unpack(key_cache), *unpack(value_cache),
            seqs.block_table, seqs.seq_lens, seqs.cu_seqlens, sinks, *unpack_output(out),
            q.stride(0), seqs.block_table.stride(0), num_seqs, shape, **launch_options,
        )  # fmt: skip

    return prefill


def split_decode(
    spec: AttentionSpec,
    device: Device,
    kernel: Any,
    shape: Any,
    splits_for: Callable[[int, Platform], tuple[int, int]],
    launch_options: dict[str, Any],
) -> Function:
    """Returns decode attention that runs `kernel` on parts of each sequence, and merges them.

    `splits_for` is the kernel's `choose_splits`.
    """
    from turnout.ops.attention.triton_decode_code import merge_kernel

    merge_options = options(device.platform, Next.AT_ONCE)
    # Splitting a short window would save less than the merge takes.
    short_window = spec.window is not None and spec.window <= 2 * shape.keys

    def decode(
        q: torch.Tensor,
        key_cache: Cache,
        value_cache: Cache,
        seqs: PagedSequences,
        out: Activations,
        sinks: torch.Tensor | None = None,
    ) -> None:
        num_seqs = check_arguments(spec, q, key_cache, value_cache, seqs, out, sinks)
        if short_window:
            splits = min_keys = 1
        else:
            splits, min_keys = splits_for(num_seqs * spec.kv_heads, device.platform)
        parts = q.new_empty(num_seqs, spec.heads, splits, spec.head_dim, dtype=torch.float32)
        log_sums = parts.new_empty(num_seqs, spec.heads, splits)
        outputs = unpack_output(out)
        kernel[(num_seqs * spec.kv_heads, splits)](
            q, *unpack(key_cache), *unpack(value_cache),
            seqs.block_table, seqs.seq_lens, sinks, parts, log_sums, *outputs,
            q.stride(0), seqs.block_table.stride(0), splits, min_keys, shape, **launch_options,
        )  # fmt: skip
        if splits > 1:
            heads_per_program = shape.heads_per_scale
            if splits <= FEW_SPLITS:
                heads_per_program = MAX_SPLITS // FEW_SPLITS
            merge_kernel[(ceil_div(num_seqs * spec.heads, heads_per_program),)](
                parts, log_sums, seqs.seq_lens, *outputs, num_seqs, splits, min_keys,
                shape, MAX_SPLITS, FEW_SPLITS, **merge_options,
            )  # fmt: skip

    return decode


KERNEL = triton_kernel(
    op=ATTENTION,
    build=build,
    handles=dict(
        dtype=FLOATS,
        heads=ANY,
        kv_heads=ANY,
        head_dim=range(1, 257),
        block_size=ANY,
        decode=ANY,
        window=ANY,
        sinks=ANY,
        cache_dtype=CACHE_DTYPES,
        output_format=OUTPUT_FORMATS,
        output_gate=ANY,
    ),
    variants=lambda spec, platform: (2,),
)
