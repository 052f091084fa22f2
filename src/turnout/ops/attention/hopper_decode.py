"""Decode attention on Hopper, where each warp streams its own share of a part's keys."""

from functools import partial
from typing import Any

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.attention.cache import CACHE_DTYPES
from turnout.ops.attention.op import ATTENTION, AttentionSpec
from turnout.ops.attention.triton import MAX_SPLITS, OUTPUT_FORMATS, Tiles, shape_for, split_decode
from turnout.ops.launch import Next, hopper_kernel, next_power_of_two, options
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform

WARP_KEYS = 16  # of a tile, which lie in one block
PREFETCH = 1


def choose_tiles(spec: AttentionSpec) -> Tiles:
    """Returns the fastest tiles on an H100."""
    rows = max(next_power_of_two(spec.heads // spec.kv_heads), 8)
    return Tiles(rows=rows, keys=4 * WARP_KEYS, warps=4, stages=3)


def choose_splits(programs: int, platform: Platform, tile_bytes: int) -> tuple[int, int]:
    """Returns the most parts that a sequence is split into, and the fewest keys in a part."""
    wanted = max((1 << 16) // tile_bytes, 1) * platform.processors // programs
    if wanted <= 1:
        return 4, 2048
    return min(wanted, MAX_SPLITS), 64


def build(spec: AttentionSpec, device: Device) -> Function:
    from turnout.ops.attention.hopper_decode_code import decode_kernel

    tiles = choose_tiles(spec)
    shape = shape_for(spec, tiles.rows, tiles.keys)
    constants: dict[str, Any] = dict(STAGES=tiles.stages, PREFETCH=PREFETCH)
    launch_options = options(device.platform, Next.AT_ONCE, tiles.warps, **constants)
    tile_bytes = 2 * tiles.keys * spec.head_dim * (spec.cache_dtype or spec.dtype).itemsize
    splits_for = partial(choose_splits, tile_bytes=tile_bytes)
    return split_decode(spec, device, decode_kernel, shape, splits_for, launch_options)


KERNEL = hopper_kernel(
    op=ATTENTION,
    build=build,
    variants=lambda spec, platform: (2,),
    handles=dict(
        heads=ANY,
        kv_heads=ANY,
        head_dim=(64, 128, 256),
        block_size=range(WARP_KEYS, 1 << 20, WARP_KEYS),
        decode=(True,),
        window=ANY,
        sinks=ANY,
        cache_dtype=CACHE_DTYPES,
        output_format=OUTPUT_FORMATS,
        output_gate=ANY,
    ),
)
