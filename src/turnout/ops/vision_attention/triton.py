"""Attention within runs in Triton: one launch for all of them, led by a table of tiles."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.launch import FLOATS, Next, expect, options, power_of_two, triton_kernel
from turnout.ops.vision_attention.op import VISION_ATTENTION, VisionAttentionSpec
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform

_LEAST = 16  # that a side of a matrix product may be
_TABLES_KEPT = 4


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


def split_head(head_dim: int) -> tuple[int, int]:
    """Two powers of two that cover a head. The second is 0 where one does as well."""
    whole = max(power_of_two(head_dim), _LEAST)
    tail = max(power_of_two(head_dim - whole // 2), _LEAST)
    return (whole // 2, tail) if tail < whole // 2 else (whole, 0)


def choose_tiles(spec: VisionAttentionSpec, platform: Platform) -> Tiles:
    """Measured on an H100, and shrunk until they fit this device's shared memory."""
    if (
        spec.dtype == torch.float32
    ):  # uses no tensor cores, and large tiles of it take long to compile
        tiles = Tiles(32, 32, 4, 2)
    elif (
        spec.window and spec.window <= 128
    ):  # one tile of keys holds a run, which leaves no loop to pipeline
        side = max(power_of_two(spec.window), _LEAST)
        tiles = Tiles(min(side, 64), side, 4, 1)
    else:  # the smaller tile is 7% faster with heads of 64, and 14% slower with heads of 80
        tiles = Tiles(64, 64, 4, 3) if spec.head_dim <= 64 else Tiles(128, 64, 8, 3)
    while _shared_bytes(spec, tiles) > platform.shared_memory > 0:
        if tiles.stages > 2:
            tiles = tiles._replace(stages=tiles.stages - 1)
        elif tiles.rows > tiles.keys:
            tiles = tiles._replace(rows=tiles.rows // 2, warps=4)
        elif tiles.keys > _LEAST:
            tiles = tiles._replace(keys=tiles.keys // 2)
        else:
            return tiles._replace(stages=1)
    return tiles


def _shared_bytes(spec: VisionAttentionSpec, tiles: Tiles) -> int:
    """An upper bound. A chip whose tensor cores go unused widens the operands, and keeps the weights there too."""
    rows = 2 * tiles.rows + 2 * tiles.keys * tiles.stages
    return rows * sum(split_head(spec.head_dim)) * spec.dtype.itemsize + 4 * tiles.rows * tiles.keys


def tile_table(lengths: Sequence[int], rows: int) -> NDArray[np.int32]:
    """For each tile of that many queries: the first row of its run, the run's length, and its offset in the run."""
    sizes = np.array(lengths, np.int64)
    counts = -(-sizes // rows)
    run = np.repeat(np.arange(len(sizes)), counts)
    offsets = (np.arange(len(run)) - (counts.cumsum() - counts)[run]) * rows
    return np.stack([(sizes.cumsum() - sizes)[run], sizes[run], offsets], axis=1).astype(np.int32)


def build(spec: VisionAttentionSpec, device: Device) -> Function:
    from turnout.ops.vision_attention import triton_code

    tiles, (body, tail) = choose_tiles(spec, device.platform), split_head(spec.head_dim)
    shape = triton_code.Shape(
        heads=spec.heads,
        head_dim=spec.head_dim,
        body=body,
        tail=tail,
        scale=spec.head_dim**-0.5 * math.log2(math.e),
        rows=tiles.rows,
        keys=tiles.keys,
        short=spec.window is not None and spec.window <= tiles.keys,
    )
    launch = options(device.platform, Next.LATE, tiles.warps, num_stages=tiles.stages)

    # Every block of a pass has the same lengths. A graph can be replayed for as long as its table is kept, which is
    # enough for timing: the engine never captures lengths, since they are on the host.
    @functools.lru_cache(_TABLES_KEPT)
    def table_for(lengths: tuple[int, ...], count: int) -> torch.Tensor:
        _check_lengths(spec, lengths, count)
        return device.upload({"table": tile_table(lengths, tiles.rows)})["table"]

    def attention(
        q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, lengths: Sequence[int]
    ) -> torch.Tensor:
        size = (q.shape[0], spec.heads, spec.head_dim)
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            expect(name, tensor, spec.dtype, *size, dense=2)
        table, out = table_for(tuple(lengths), size[0]), q.new_empty(size)
        triton_code.attention_kernel[(table.shape[0], spec.heads)](
            q, k, v, table, out, q.stride(0), k.stride(0), v.stride(0), shape, **launch
        )
        return out

    return attention


def _check_lengths(spec: VisionAttentionSpec, lengths: Sequence[int], count: int) -> None:
    if sum(lengths) != count:
        raise ValueError(f"lengths must add up to the {count} rows of q, not to {sum(lengths)}")
    longest = spec.window or count
    if wrong := [length for length in lengths if not 1 <= length <= longest]:
        raise ValueError(f"lengths must each be from 1 to {longest}, not {wrong[0]}")


KERNEL = triton_kernel(
    op=VISION_ATTENTION,
    build=build,
    handles=dict(dtype=FLOATS, heads=ANY, head_dim=range(1, 257), window=ANY),
    variants=lambda spec, platform: (
        128,
    ),  # any count will do: none is an argument of the device code
)
