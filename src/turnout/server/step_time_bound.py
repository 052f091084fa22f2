"""Bounds the processor time that an engine on a CPU may spend between two signs of progress.

The server's watchdog uses it to tell a slow step from one that hangs.
"""

from collections.abc import Collection

from turnout.engine.sequence import Sequence
from turnout.ops.attention.op import ATTENTION
from turnout.ops.vision_attention.op import VISION_ATTENTION
from turnout.platforms.activity import KernelActivity

_SLOWEST_CORE_FLOPS = 1e9  # a second


def max_cpu_seconds(
    activity: KernelActivity, running: Collection[Sequence], weight_bytes: int
) -> float:
    """Returns a bound for the latest kernel, or for a decode step, whose graph is one call."""
    flops = len(running) * weight_bytes  # two for each 16-bit weight
    if activity.latest is not None:
        op, spec, num_tokens = activity.latest
        if op in (ATTENTION, VISION_ATTENTION):  # whose cost depends on the context too
            context = max((seq.num_computed_tokens for seq in running), default=0)
            flops += 4 * num_tokens * max(num_tokens, context) * spec.heads * spec.head_dim
        else:
            flops += op.cost(spec, num_tokens).flops
    return flops / _SLOWEST_CORE_FLOPS
