"""Paged attention in Triton: tiled for prompts, and split along the keys for decode."""

import math
from typing import Any, NamedTuple

import torch

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.attention.op import ATTENTION, AttentionSpec, PagedSequences, check_arguments
from turnout.ops.launch import FLOATS, Next, options, pipeline_stages, power_of_two, triton_kernel
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform

MAX_SPLITS = 64  # the merge always has room for this many, so that no batch size compiles it again


class Tiles(NamedTuple):
    rows: int  # (query, head) pairs
    keys: int
    warps: int
    stages: int


def choose_tiles(spec: AttentionSpec, platform: Platform) -> Tiles:
    """The fastest on an H100, shrunk until they fit this device's shared memory."""
    tiles = (
        Tiles(max(power_of_two(spec.heads // spec.kv_heads), 16), 64, 4, 3)
        if spec.decode
        else Tiles(128, 64, 8, 5)
    )
    if (
        spec.dtype == torch.float32
    ):  # uses no tensor cores, and large tiles of it take long to compile
        tiles = Tiles(tiles.rows if spec.decode else 32, 32, 4, 2)
    tiles = tiles._replace(stages=pipeline_stages(tiles.stages, platform))
    while _shared_bytes(spec, tiles) > platform.shared_memory > 0:
        if tiles.stages > 2:
            tiles = tiles._replace(stages=tiles.stages - 1)
        elif tiles.rows > tiles.keys and not spec.decode:
            tiles = tiles._replace(rows=tiles.rows // 2, warps=4)
        elif tiles.keys > 16:
            tiles = tiles._replace(keys=tiles.keys // 2)
        else:
            return tiles._replace(stages=1)
    return tiles


def _shared_bytes(spec: AttentionSpec, tiles: Tiles) -> int:
    """An upper bound. Half of the pipeline's stages fetch block numbers, and the other half hold keys and values."""
    rows = 2 * tiles.rows + 2 * tiles.keys * (tiles.stages // 2 + 1)
    return rows * power_of_two(spec.head_dim) * spec.dtype.itemsize


def choose_splits(programs: int, platform: Platform) -> tuple[int, int]:
    """The most parts that a sequence is split into, and the fewest keys in a part.

    A small batch is split to fill the device. A large one fills it already, and splits only a sequence that is so
    long that the others would wait for it. Neither number depends on a length, so a graph can hold them.
    """
    wanted = 4 * platform.processors // programs
    return (min(wanted, MAX_SPLITS), 64) if wanted > 1 else (4, 2048)


def shape_for(spec: AttentionSpec, rows: int, keys: int) -> Any:
    from turnout.ops.attention.triton_code import Shape

    return Shape(
        kv_heads=spec.kv_heads,
        group=spec.heads // spec.kv_heads,
        head_dim=spec.head_dim,
        width=max(power_of_two(spec.head_dim), 16),
        block_size=spec.block_size,
        window=spec.window or 0,
        scale=spec.head_dim**-0.5 * math.log2(math.e),
        rows=rows,
        keys=keys,
    )


def build(spec: AttentionSpec, device: Device) -> Function:
    from turnout.ops.attention import triton_code

    tiles, group = choose_tiles(spec, device.platform), spec.heads // spec.kv_heads
    shape = shape_for(spec, tiles.rows, tiles.keys)
    launch = options(device.platform, Next.AT_ONCE, tiles.warps, num_stages=tiles.stages)
    merging = options(device.platform, Next.AT_ONCE)
    short = (
        spec.window is not None and spec.window <= 2 * tiles.keys
    )  # splitting would save less than a merge takes

    def prefill(
        q: torch.Tensor,
        key_cache: torch.Tensor,
        value_cache: torch.Tensor,
        seqs: PagedSequences,
        out: torch.Tensor,
        sinks: torch.Tensor | None = None,
    ) -> None:
        count = check_arguments(spec, q, key_cache, value_cache, seqs, out, sinks)
        programs = (q.shape[0] * group // tiles.rows + count) * spec.kv_heads
        triton_code.prefill_kernel[(programs,)](
            q, key_cache, value_cache, seqs.block_table, seqs.seq_lens, seqs.cu_seqlens, sinks, out,
            q.stride(0), seqs.block_table.stride(0), count, shape, **launch,
        )  # fmt: skip

    def decode(
        q: torch.Tensor,
        key_cache: torch.Tensor,
        value_cache: torch.Tensor,
        seqs: PagedSequences,
        out: torch.Tensor,
        sinks: torch.Tensor | None = None,
    ) -> None:
        count = check_arguments(spec, q, key_cache, value_cache, seqs, out, sinks)
        splits, least = (1, 1) if short else choose_splits(count * spec.kv_heads, device.platform)
        parts = q.new_empty(count, spec.heads, splits, spec.head_dim, dtype=torch.float32)
        log_sums = parts.new_empty(count, spec.heads, splits)
        triton_code.decode_kernel[(count * spec.kv_heads, splits)](
            q, key_cache, value_cache, seqs.block_table, seqs.seq_lens, sinks, parts, log_sums, out,
            q.stride(0), seqs.block_table.stride(0), splits, least, shape, **launch,
        )  # fmt: skip
        if splits > 1:
            triton_code.merge_kernel[(count * spec.heads,)](
                parts, log_sums, seqs.seq_lens, out, splits, least, shape, MAX_SPLITS, **merging
            )

    return decode if spec.decode else prefill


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
    ),
    variants=lambda spec, platform: (2,),
)
