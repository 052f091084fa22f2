"""Launches that threads run one after another, without returning to Python.

`program_code.py` has the threads' loop.
"""

import ctypes
import struct
import threading
import time
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from turnout.ops.cpu.threads import run_on_threads, team
from turnout.ops.launch import ceil_div

LINE = 64  # bytes in a cache line
_MAX_QUEUES = 8  # of tasks; a thread with none left in its own looks at every other


class Header(NamedTuple):
    """The start of a program's memory.

    The launches follow it, and then each one's counters: of the tasks done, and of those taken
    from each queue.
    """

    threads_started: int  # counted up by the threads
    ended_ns: int  # set to the clock's time when the last task is done
    clock: int
    launches: int
    counters: int  # bytes from here
    queues: int
    scratch: int
    scratch_bytes: int  # for each thread


class Launch(NamedTuple):
    """One launch in a program's memory. Its job follows it."""

    worker: int
    tasks: int
    job_bytes: int


_HEADER = struct.Struct(f"{len(Header._fields)}q")
_LAUNCH = struct.Struct(f"{len(Launch._fields)}q")
_ENDED_NS = Header._fields.index("ended_ns")


class _Scratch(threading.local):
    """The scratch memory of one calling thread.

    It is kept between calls, since fresh pages cost more than a small product.
    """

    # The memory and its aligned address are one value, so that Ctrl-C cannot part them.
    held: tuple[NDArray[np.uint8], int] = (np.empty(0, np.uint8), 0)

    def reserve(self, size: int) -> int:
        """Returns the address of at least `size` bytes that start on a cache line."""
        memory, start = self.held
        if len(memory) < size + LINE:
            memory = np.empty(size + LINE, np.uint8)
            start = ceil_div(memory.ctypes.data, LINE) * LINE
            self.held = memory, start
        return start


_scratch = _Scratch()


class Program:
    """A list of launches that one call runs in order. `runner` is the address of the loop."""

    def __init__(self, runner: int) -> None:
        self._runner = runner
        self._launches = bytearray()
        self._max_tasks = 1
        self._scratch_bytes = LINE
        self._kept: list[object] = []  # by each launch

    def add(self, worker: int, tasks: int, job: bytes, scratch: int, keep: object) -> None:
        """Appends a launch, and holds on to `keep` for it."""
        self._launches += _LAUNCH.pack(worker, tasks, len(job)) + job
        self._max_tasks = max(self._max_tasks, tasks)
        self._scratch_bytes = max(self._scratch_bytes, ceil_div(scratch, LINE) * LINE)
        self._kept.append(keep)

    def __call__(self) -> None:
        threads = team.size() if self._max_tasks > 1 else 1
        num_launches = len(self._kept)
        queues = min(threads, _MAX_QUEUES)
        counters = _HEADER.size + len(self._launches) + LINE
        scratch = _scratch.reserve(threads * self._scratch_bytes)
        header = _HEADER.pack(
            0, 0, time.CLOCK_MONOTONIC, num_launches, counters, queues, scratch, self._scratch_bytes
        )
        # Each counter has a cache line to itself.
        zeroed_counters = bytes(LINE * (1 + num_launches * (1 + queues)))
        memory = bytearray().join((header, self._launches, zeroed_counters))
        run_on_threads(self._runner, ctypes.byref(ctypes.c_char.from_buffer(memory)), threads)
        if threads > 1:
            ended_ns = _HEADER.unpack_from(memory)[_ENDED_NS]
            if ended_ns:
                team.waited((time.clock_gettime_ns(time.CLOCK_MONOTONIC) - ended_ns) / 1e9)
