"""The loop in which each thread runs a program.

A launch's tasks are divided among queues. A thread starts on its own queue, so that it reads one
stream of memory, and then takes what is left of the others. It waits for tasks and never for
threads, so one that is not running holds up nobody.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from turnout.ops.cpu.language_code import (
    ARM,
    I32,
    I64,
    INTEGER,
    call,
    entry,
    has,
    int64s,
    pointer,
    primitive,
    reader,
)
from turnout.ops.cpu.program import LINE, Header, Launch

# Nanoseconds of spinning, after which a thread naps: the one that it waits for may need this very
# core. A yield would give a busy process a whole time slice.
_SPIN_NS = 300_000
_header = reader(Header)
_launch = reader(Launch)
_HEADER_BYTES = 8 * len(Header._fields)
_LAUNCH_BYTES = 8 * len(Launch._fields)


@primitive(INTEGER(INTEGER, INTEGER))
def _atomic_add(builder: Any, counter: Any, amount: Any) -> Any:
    """Adds to a counter, and returns what it held before."""
    return builder.atomic_rmw("add", pointer(builder, counter, I64), amount, "acq_rel")


@primitive(INTEGER(INTEGER))
def _atomic_load(builder: Any, counter: Any) -> Any:
    return builder.load_atomic(pointer(builder, counter, I64), "acquire", 8)


@primitive(types.void(INTEGER, INTEGER, INTEGER, INTEGER))
def _run(builder: Any, worker: Any, *arguments: Any) -> None:
    """Calls the worker at this address."""
    builder.call(pointer(builder, worker, ir.FunctionType(ir.VoidType(), [I64] * 3)), arguments)


@primitive(types.void(INTEGER))
def _pause(builder: Any, waited: Any) -> None:
    """Pauses in a spin loop, and sleeps once it has `waited` for too long."""
    with builder.if_then(builder.icmp_signed(">", waited, I64(_SPIN_NS))):
        call(builder, "usleep", I32, I32(20))
    if ARM:
        call(builder, "llvm.aarch64.hint", ir.VoidType(), I32(1))
    elif has("sse2"):
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@primitive(INTEGER(INTEGER))
def _nanoseconds(builder: Any, clock: Any) -> Any:
    time = cgutils.alloca_once(builder, I64, size=2)
    call(builder, "clock_gettime", I32, builder.trunc(clock, I32), time)
    return builder.add(
        builder.mul(builder.load(time), I64(10**9)), builder.load(builder.gep(time, [I64(1)]))
    )


def worker() -> Any:
    """Compiles the loop."""

    @entry
    def run(program: int) -> None:
        header = _header(program)
        thread = _atomic_add(program, 1)
        scratch = header.scratch + thread * header.scratch_bytes
        launch_address = program + _HEADER_BYTES
        done = program + header.counters
        for number in range(header.launches):
            launch = _launch(launch_address)
            num_run = 0
            int64s(scratch)[0] = -1
            for turn in range(header.queues):
                queue = (thread + turn) % header.queues
                first = launch.tasks * queue // header.queues
                stop = launch.tasks * (queue + 1) // header.queues
                taken = done + LINE * (1 + queue)
                while first + _atomic_load(taken) < stop:
                    task = first + _atomic_add(taken, 1)
                    if task < stop:
                        _run(launch.worker, launch_address + _LAUNCH_BYTES, task, scratch)
                        num_run += 1
            last = num_run > 0 and _atomic_add(done, num_run) + num_run == launch.tasks
            since = _nanoseconds(header.clock)
            if last and number == header.launches - 1:
                int64s(program)[1] = since  # Header.ended_ns
            while _atomic_load(done) < launch.tasks:
                _pause(_nanoseconds(header.clock) - since)
            launch_address = launch_address + _LAUNCH_BYTES + launch.job_bytes
            done = done + LINE * (1 + header.queues)

    return run
