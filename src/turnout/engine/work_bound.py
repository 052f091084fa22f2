"""Bounds the processor time that an engine on a CPU can rightly spend between two signs of progress."""

from collections.abc import Collection

from turnout.engine.sequence import Sequence
from turnout.ops.attention.op import ATTENTION
from turnout.ops.vision_attention.op import VISION_ATTENTION
from turnout.platforms.activity import KernelActivity

_SLOWEST_CORE = 1e9  # FLOPs a second


def max_cpu_seconds(
    activity: KernelActivity, running: Collection[Sequence], weight_bytes: int
) -> float:
    """Returns a bound for the latest kernel, or for a decode step, whose graph runs all its kernels as one call."""
    flops = len(running) * weight_bytes  # two for each 16-bit weight
    if activity.latest is not None:
        op, spec, tokens = activity.latest
        if op in (ATTENTION, VISION_ATTENTION):  # whose cost depends on more than its own tokens
            context = max((seq.computed for seq in running), default=0)
            flops += 4 * tokens * max(tokens, context) * spec.heads * spec.head_dim
        else:
            flops += op.cost(spec, tokens).flops
    return flops / _SLOWEST_CORE
