"""Programmatic dependent launch: a kernel starts while the last still runs, and waits for it.

Before `wait`, a kernel writes nothing, and reads only what no kernel of the model writes: weights,
and the batch's positions, slots, lengths and block tables. The engine writes those just before the
model runs, and the model begins with ordinary launches, which wait for them. At least one of a
kernel's programs waits, so its own end shows that all before it have ended.

There is one exception: the experts' down projection reads the routing before it waits. It may,
because gate_up lets it start only after gate_up itself has waited for the routing.

The first kernel of a step that uses a layer's recurrent state may read that early too. It was last
written before the step began.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from turnout.ops.launch import Next

_AT_ONCE = tl.constexpr(Next.AT_ONCE.value)
_LATE = tl.constexpr(Next.LATE.value)


@triton.jit
def wait(NEXT: tl.constexpr) -> None:
    """Waits for the kernel before. NEXT is a `Next`, or 0 where there is no dependent launch."""
    if NEXT == _AT_ONCE:
        gdc_launch_dependents()
    if NEXT:
        gdc_wait()


@triton.jit
def nearly_done(NEXT: tl.constexpr) -> None:
    """Lets the next kernel start, if NEXT is `Next.LATE`."""
    if NEXT == _LATE:
        gdc_launch_dependents()
