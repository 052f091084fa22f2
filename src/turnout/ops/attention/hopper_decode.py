"""Decode attention on Hopper, where each warp streams its own share of a part's keys."""

from functools import partial

from turnout.dispatch.kernel import ANY, ANY_COUNT
from turnout.dispatch.op import Function
from turnout.ops.attention.cache import CACHE_DTYPES
from turnout.ops.attention.op import ATTENTION, AttentionSpec
from turnout.ops.attention.triton import MAX_SPLITS, OUTPUT_FORMATS, shape_for, split_decode
from turnout.ops.launch import Next, hopper_kernel, next_power_of_two, options
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform

WARP_KEYS = 16  # of a tile, which lie in one block
# These were measured on an H100, like the splits.
WARPS = 4
STAGES = 3
TILE_KEYS = WARPS * WARP_KEYS
_STAGE_BYTES_PER_PROCESSOR = 64 << 10  # of its shared memory
_MAX_PROGRAMS_PER_PROCESSOR = 4  # that its registers hold


def choose_splits(spec: AttentionSpec, programs: int, platform: Platform) -> tuple[int, int]:
    """Returns the most parts that a sequence is split into, and the fewest keys in a part.

    A small batch is split into as many programs as can run at once. A large one splits only long
    sequences.
    """
    stage_bytes = 2 * TILE_KEYS * spec.head_dim * (spec.cache_dtype or spec.dtype).itemsize
    per_processor = min(_STAGE_BYTES_PER_PROCESSOR // stage_bytes, _MAX_PROGRAMS_PER_PROCESSOR)
    wanted = per_processor * platform.processors // programs
    return (min(wanted, MAX_SPLITS), TILE_KEYS) if wanted > 1 else (4, 2048)


def _fastest(spec: AttentionSpec, platform: Platform) -> range:
    """Returns the batch sizes at which it beats portable Triton.

    Triton is quicker on a few sequences, if their heads are small and need no widening.
    """
    short_window = spec.window is not None and spec.window <= 2 * TILE_KEYS
    if spec.head_dim == 256 or spec.cache_dtype or short_window:
        return ANY_COUNT
    return range(9, ANY_COUNT.stop)


def build(spec: AttentionSpec, device: Device) -> Function:
    from turnout.ops.attention.hopper_decode_code import decode_kernel

    heads = max(next_power_of_two(spec.heads // spec.kv_heads), 8)
    shape = shape_for(spec, heads, TILE_KEYS)
    launch_options = options(device.platform, Next.AT_ONCE, WARPS, STAGES=STAGES)
    splits_for = partial(choose_splits, spec)
    return split_decode(spec, device, decode_kernel, shape, splits_for, launch_options)


KERNEL = hopper_kernel(
    op=ATTENTION,
    build=build,
    fastest=_fastest,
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
