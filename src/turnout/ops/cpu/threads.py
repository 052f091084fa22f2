"""Runs a C function on PyTorch's own threads.

Numba's threading layers are not used. Each is a second pool, whose idle threads spin on the cores that PyTorch's need,
and its fallback, workqueue, aborts the process when two threads call it at once.
"""

import contextlib
import ctypes
import functools
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch

from turnout.dispatch.disturbance import monitoring

_Worker = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_BEARABLE, _MAX_LOST = (
    0.15,
    0.015,
)  # a share of the time, and the seconds that may be lost beyond it
_BENCHED_SECONDS = 0.5


class Team:
    """How many of PyTorch's threads to use.

    OpenMP ends a call only when every thread has come, and one that shares its core may take milliseconds to. While
    much time is lost that way, one thread fewer is used.
    """

    def __init__(self) -> None:
        self._benched, self._lost, self._changed = 0, 0.0, 0.0
        self._counted = time.monotonic()

    def size(self) -> int:
        if monitoring.is_set():  # or a burst of load would slow the timings after it, unseen
            return torch.get_num_threads()
        if self._benched and time.monotonic() > self._changed + _BENCHED_SECONDS:
            self._benched, self._changed = self._benched - 1, time.monotonic()
        return max(torch.get_num_threads() - self._benched, 1)

    def waited(self, seconds: float) -> None:
        """For so long, after a call's work was done."""
        now = time.monotonic()
        self._lost = max(self._lost - _BEARABLE * (now - self._counted), 0) + min(
            seconds, _MAX_LOST / 3
        )
        self._counted = now
        if self._lost > _MAX_LOST:
            self._benched, self._lost, self._changed = (
                min(self._benched + 1, torch.get_num_threads() - 1),
                0.0,
                now,
            )


team = Team()


def run_on_threads(worker: int, argument: Any, threads: int) -> None:
    """Call `void worker(void *argument)` on at most `threads` threads, without the GIL, and wait for them all."""
    if threads == 1:
        _Worker(worker)(argument)
    elif parallel := _openmp():
        parallel(worker, argument, threads, 0)
    else:
        _run_on_pool(_Worker(worker), argument, threads)


def _run_on_pool(worker: Callable[[Any], None], argument: Any, threads: int) -> None:
    """Ctrl-C waits for the threads, which write to memory that the caller would free."""
    running: list[Future[None]] = []
    try:
        running.extend(_pool(threads).submit(worker, argument) for _ in range(threads))
        wait(running)
    except BaseException:
        while not all(each.done() for each in running):
            with contextlib.suppress(KeyboardInterrupt):
                wait(running)
        raise


@functools.cache
def _openmp() -> Any:
    """What `#pragma omp parallel` calls in the OpenMP library that PyTorch is linked to, or None if there is none."""
    with contextlib.suppress(OSError, AttributeError):
        signature = ctypes.CFUNCTYPE(
            None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
        )
        return signature(("GOMP_parallel", ctypes.CDLL(torch._C.__file__)))
    return None


@functools.lru_cache(maxsize=1)
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "turnout-cpu")
