"""Gluon code for a ring of stages in shared memory, which one warp fills and others read.

A turn counts a program's steps across all of its tiles. Each stage has two barriers: `filled`
completes when its copies have arrived, and `free` when its readers have released it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


@gluon.jit
def allocate_barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    """Returns a barrier for each stage, whose phase completes after this many arrivals."""
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(STAGES):
        mbarrier.init(barriers.index(slot), ARRIVALS)
    return barriers


@gluon.jit
def slot_of(turn: gl.tensor, STAGES: gl.constexpr) -> gl.tensor:
    """Returns the stage of a turn. Unsigned division takes fewer instructions."""
    return (turn.to(gl.uint32) % STAGES).to(gl.int32)


@gluon.jit
def wait_filled(
    filled: gl.shared_memory_descriptor, turn: gl.tensor, needed: gl.tensor = True
) -> None:
    """Waits until this turn's stage is filled."""
    STAGES: gl.constexpr = filled.shape[0]
    phase = (turn.to(gl.uint32) // STAGES & 1).to(gl.int32)
    mbarrier.wait(filled.index(slot_of(turn, STAGES)), phase, needed)


@gluon.jit
def wait_free(free: gl.shared_memory_descriptor, turn: gl.tensor) -> None:
    """Waits until this turn's stage is free, as every stage is in the first round."""
    wait_filled(free, turn + free.shape[0])


@gluon.jit
def release(free: gl.shared_memory_descriptor, turn: gl.tensor, needed: gl.tensor = True) -> None:
    """Tells the copying warp that these warps have read this turn's stage."""
    mbarrier.arrive(free.index(slot_of(turn, free.shape[0])), pred=needed)
