"""Attention within runs in Triton: one launch for all of them, led by a table of tiles."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.attention.triton import Tiles, halve_tiles
from turnout.ops.launch import (
    FLOATS,
    Next,
    check_tensor,
    next_power_of_two,
    options,
    shrink_to_fit,
    triton_kernel,
)
from turnout.ops.vision_attention.op import VISION_ATTENTION, VisionAttentionSpec
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform

_MIN_SIDE = 16  # of a matrix product
_TABLES_KEPT = 4


def split_head(head_dim: int) -> tuple[int, int]:
    """Returns two powers of two that cover a head. The second is 0 where one does as well."""
    padded = max(next_power_of_two(head_dim), _MIN_SIDE)
    tail = max(next_power_of_two(head_dim - padded // 2), _MIN_SIDE)
    return (padded // 2, tail) if tail < padded // 2 else (padded, 0)


def choose_tiles(spec: VisionAttentionSpec, platform: Platform) -> Tiles:
    """Returns the fastest tiles on an H100, shrunk to fit this device's shared memory."""
    if spec.dtype == torch.float32:
        # float32 uses no tensor cores, and large tiles of it take long to compile.
        tiles = Tiles(rows=32, keys=32, warps=4, stages=2)
    elif spec.window and spec.window <= 128:
        # One tile of keys holds a run, which leaves no loop to pipeline.
        side = max(next_power_of_two(spec.window), _MIN_SIDE)
        tiles = Tiles(rows=min(side, 64), keys=side, warps=4, stages=1)
    elif spec.head_dim <= 64:
        # The smaller tile is 7% faster with heads of 64, and 14% slower with heads of 80.
        tiles = Tiles(rows=64, keys=64, warps=4, stages=3)
    else:
        tiles = Tiles(rows=128, keys=64, warps=8, stages=3)
    return shrink_to_fit(tiles, platform, functools.partial(_shared_bytes, spec), halve_tiles)


def _shared_bytes(spec: VisionAttentionSpec, tiles: Tiles) -> int:
    """Returns an upper bound of the shared memory that the tiles take.

    A chip whose tensor cores go unused widens the operands, and keeps the softmax's weights there
    too.
    """
    rows = 2 * tiles.rows + 2 * tiles.keys * tiles.stages
    return rows * sum(split_head(spec.head_dim)) * spec.dtype.itemsize + 4 * tiles.rows * tiles.keys


def tile_table(lengths: Sequence[int], rows: int) -> NDArray[np.int32]:
    """Returns a table with a row for each tile of `rows` queries.

    Its columns are the first row of the tile's run, the run's length, and the tile's offset in it.
    """
    run_lengths = np.array(lengths, np.int64)
    run_starts = run_lengths.cumsum() - run_lengths
    tile_counts = -(-run_lengths // rows)
    first_tiles = tile_counts.cumsum() - tile_counts
    run_of_tile = np.repeat(np.arange(len(run_lengths)), tile_counts)
    offsets = (np.arange(len(run_of_tile)) - first_tiles[run_of_tile]) * rows
    columns = [run_starts[run_of_tile], run_lengths[run_of_tile], offsets]
    return np.stack(columns, axis=1).astype(np.int32)


def build(spec: VisionAttentionSpec, device: Device) -> Function:
    from turnout.ops.vision_attention import triton_code

    tiles = choose_tiles(spec, device.platform)
    body, tail = split_head(spec.head_dim)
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
    launch_options = options(device.platform, Next.LATE, tiles.warps, num_stages=tiles.stages)

    # Every block of a pass has the same lengths. A graph can be replayed for as long as its table
    # is kept, which is enough for timing: the engine never captures lengths, since they are on the
    # host.
    @functools.lru_cache(_TABLES_KEPT)
    def table_for(lengths: tuple[int, ...], num_rows: int) -> torch.Tensor:
        _check_lengths(spec, lengths, num_rows)
        return device.upload({"table": tile_table(lengths, tiles.rows)})["table"]

    def attention(
        q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, lengths: Sequence[int]
    ) -> torch.Tensor:
        size = (q.shape[0], spec.heads, spec.head_dim)
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            check_tensor(name, tensor, spec.dtype, *size, contiguous_dims=2)
        table = table_for(tuple(lengths), size[0])
        out = q.new_empty(size)
        triton_code.attention_kernel[(table.shape[0], spec.heads)](
            q, k, v, table, out, q.stride(0), k.stride(0), v.stride(0), shape, **launch_options
        )
        return out

    return attention


def _check_lengths(spec: VisionAttentionSpec, lengths: Sequence[int], num_rows: int) -> None:
    if sum(lengths) != num_rows:
        raise ValueError(f"lengths must add up to the {num_rows} rows of q, not to {sum(lengths)}")
    longest = spec.window or num_rows
    for length in lengths:
        if not 1 <= length <= longest:
            raise ValueError(f"lengths must each be from 1 to {longest}, not {length}")


KERNEL = triton_kernel(
    op=VISION_ATTENTION,
    build=build,
    handles=dict(dtype=FLOATS, heads=ANY, head_dim=range(1, 257), window=ANY),
    # Any count will do: none is an argument of the device code.
    variants=lambda spec, platform: (128,),
)
