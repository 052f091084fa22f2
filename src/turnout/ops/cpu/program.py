"""Launches that threads run one after another, without returning to Python. `program_code.py` is their loop."""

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
_MAX_SHARES = 8  # a thread with no task left looks at each


class Header(NamedTuple):
    """The launches follow it, and then each one's counters: of the tasks done, and of those taken from each share."""

    seats: int  # counts the threads that have come
    ended: int  # is set to the clock's nanoseconds when the last task is done
    clock: int
    launches: int
    counters: int  # bytes from here
    shares: int
    scratch: int
    scratch_bytes: int  # for each thread


class Launch(NamedTuple):
    """Its job follows it."""

    worker: int
    tasks: int
    job_bytes: int


_HEADER, _LAUNCH = (struct.Struct(f"{len(each._fields)}q") for each in (Header, Launch))


class _Scratch(threading.local):
    """Kept between calls, since fresh pages cost more than a small product. Each calling thread has its own."""

    held: tuple[NDArray[np.uint8], int] = (
        np.empty(0, np.uint8),
        0,
    )  # one value, so that Ctrl-C cannot part them

    def reserve(self, size: int) -> int:
        if len(self.held[0]) < size + LINE:
            memory = np.empty(size + LINE, np.uint8)
            self.held = memory, ceil_div(memory.ctypes.data, LINE) * LINE
        return self.held[1]


_scratch = _Scratch()


class Program:
    def __init__(self, runner: int) -> None:
        self._runner, self._launches = runner, bytearray()
        self._most_tasks, self._scratch_bytes = 1, LINE
        self._kept: list[object] = []  # by each launch

    def add(self, worker: int, tasks: int, job: bytes, scratch: int, keep: object) -> None:
        self._launches += _LAUNCH.pack(worker, tasks, len(job)) + job
        self._most_tasks = max(self._most_tasks, tasks)
        self._scratch_bytes = max(self._scratch_bytes, ceil_div(scratch, LINE) * LINE)
        self._kept.append(keep)

    def __call__(self) -> None:
        threads = team.size() if self._most_tasks > 1 else 1
        count, shares = len(self._kept), min(threads, _MAX_SHARES)
        counters, scratch = (
            _HEADER.size + len(self._launches) + LINE,
            _scratch.reserve(threads * self._scratch_bytes),
        )
        header = _HEADER.pack(
            0, 0, time.CLOCK_MONOTONIC, count, counters, shares, scratch, self._scratch_bytes
        )
        memory = bytearray().join(
            (header, self._launches, bytes(LINE * (1 + count * (1 + shares))))
        )
        run_on_threads(self._runner, ctypes.byref(ctypes.c_char.from_buffer(memory)), threads)
        if threads > 1 and (ended := _HEADER.unpack_from(memory)[1]):
            team.waited((time.clock_gettime_ns(time.CLOCK_MONOTONIC) - ended) / 1e9)
