"""The loop in which each thread runs a program.

A launch's tasks are cut into shares. A thread starts on its own share, so that it reads one stream of memory, and then
takes what is left of the others. It waits for tasks and never for threads, so one that is not running holds up nobody.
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

# Nanoseconds of spinning, after which a thread naps: the one that it waits for may need this very core. A yield
# would give a busy process a whole time slice.
_PATIENCE = 300_000
_header, _launch = reader(Header), reader(Launch)
_HEADER_BYTES, _LAUNCH_BYTES = 8 * len(Header._fields), 8 * len(Launch._fields)


@primitive(INTEGER(INTEGER, INTEGER))
def _add(builder: Any, counter: Any, amount: Any) -> Any:
    """Returns what the counter held."""
    return builder.atomic_rmw("add", pointer(builder, counter, I64), amount, "acq_rel")


@primitive(INTEGER(INTEGER))
def _peek(builder: Any, counter: Any) -> Any:
    return builder.load_atomic(pointer(builder, counter, I64), "acquire", 8)


@primitive(types.void(INTEGER, INTEGER, INTEGER, INTEGER))
def _run(builder: Any, worker: Any, *arguments: Any) -> None:
    builder.call(pointer(builder, worker, ir.FunctionType(ir.VoidType(), [I64] * 3)), arguments)


@primitive(types.void(INTEGER))
def _rest(builder: Any, waited: Any) -> None:
    with builder.if_then(builder.icmp_signed(">", waited, I64(_PATIENCE))):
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
    @entry
    def run(program: int) -> None:
        header, seat = _header(program), _add(program, 1)
        scratch = header.scratch + seat * header.scratch_bytes
        place, done = program + _HEADER_BYTES, program + header.counters
        for number in range(header.launches):
            launch, own = _launch(place), 0
            int64s(scratch)[0] = -1
            for turn in range(header.shares):
                share = (seat + turn) % header.shares
                first, stop = (
                    launch.tasks * share // header.shares,
                    launch.tasks * (share + 1) // header.shares,
                )
                taken = done + LINE * (1 + share)
                while first + _peek(taken) < stop:
                    task = first + _add(taken, 1)
                    if task < stop:
                        _run(launch.worker, place + _LAUNCH_BYTES, task, scratch)
                        own += 1
            last = own > 0 and _add(done, own) + own == launch.tasks
            since = _nanoseconds(header.clock)
            if last and number == header.launches - 1:
                int64s(program)[1] = since
            while _peek(done) < launch.tasks:
                _rest(_nanoseconds(header.clock) - since)
            place, done = (
                place + _LAUNCH_BYTES + launch.job_bytes,
                done + LINE * (1 + header.shares),
            )

    return run
