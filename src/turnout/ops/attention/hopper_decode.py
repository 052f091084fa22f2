"""Decode attention over an FP8 cache on Hopper, where each warp streams a part of the keys."""

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.attention.cache import FP8
from turnout.ops.attention.op import ATTENTION, AttentionSpec
from turnout.ops.attention.triton import MAX_SPLITS, OUTPUT_FORMATS, shape_for, split_decode
from turnout.ops.launch import Next, hopper_kernel, next_power_of_two, options
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform

KEYS = 16  # in a tile, which lies in one block
STAGES = 4  # measured on an H200, like the splits
PROGRAMS_PER_PROCESSOR = 12  # as many as fit, so that all processors get the same number


def choose_splits(programs: int, platform: Platform) -> tuple[int, int]:
    """Returns the most parts that a sequence is split into, and the fewest keys in a part.

    The larger the batch, the more its merge costs, so the longer a part must be to pay for it.
    """
    wanted = PROGRAMS_PER_PROCESSOR * platform.processors // programs
    if wanted <= 1:
        return 8, 1024
    return min(wanted, MAX_SPLITS), 2 * max(programs, KEYS)


def build(spec: AttentionSpec, device: Device) -> Function:
    from turnout.ops.attention.hopper_decode_code import decode_kernel

    rows = max(next_power_of_two(spec.heads // spec.kv_heads), 16)
    shape = shape_for(spec, rows, KEYS)
    launch_options = options(device.platform, Next.AT_ONCE, warps=1, STAGES=STAGES)
    return split_decode(spec, device, decode_kernel, shape, choose_splits, launch_options)


KERNEL = hopper_kernel(
    op=ATTENTION,
    build=build,
    variants=lambda spec, platform: (2,),
    handles=dict(
        heads=ANY,
        kv_heads=ANY,
        head_dim=(64, 128),
        block_size=range(KEYS, 1 << 20, KEYS),
        decode=(True,),
        window=ANY,
        sinks=ANY,
        cache_dtype=(FP8,),
        output_format=OUTPUT_FORMATS,
    ),
)
