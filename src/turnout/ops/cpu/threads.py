"""Runs a C function on PyTorch's own threads.

Numba's threading layers are not used. Each is a second pool, whose idle threads spin on the cores
that PyTorch's need, and its fallback, workqueue, aborts the process when two threads call it at
once.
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
_TOLERATED_FRACTION = 0.15  # of the time, which may be lost in waiting for threads
_MAX_LOST_SECONDS = 0.015  # beyond that fraction, before a thread is left out
_RETRY_SECONDS = 0.5  # before a thread that was left out is used again


class Team:
    """Decides how many of PyTorch's threads to use.

    OpenMP ends a call only when every thread has come, and one that shares its core may take
    milliseconds to. While much time is lost that way, one thread fewer is used.
    """

    def __init__(self) -> None:
        self._num_left_out = 0
        self._lost_seconds = 0.0
        self._resized_at = 0.0
        self._last_wait_at = time.monotonic()

    def size(self) -> int:
        """Returns the number of threads for the next call."""
        if monitoring.is_set():  # or a burst of load would slow the timings after it, unseen
            return torch.get_num_threads()
        if self._num_left_out and time.monotonic() > self._resized_at + _RETRY_SECONDS:
            self._num_left_out -= 1
            self._resized_at = time.monotonic()
        return max(torch.get_num_threads() - self._num_left_out, 1)

    def waited(self, seconds: float) -> None:
        """Records how long a call waited for its threads after its work was done."""
        now = time.monotonic()
        tolerated = _TOLERATED_FRACTION * (now - self._last_wait_at)
        self._last_wait_at = now
        self._lost_seconds = max(self._lost_seconds - tolerated, 0)
        # One long wait, as when the process is stopped, must not be enough.
        self._lost_seconds += min(seconds, _MAX_LOST_SECONDS / 3)
        if self._lost_seconds > _MAX_LOST_SECONDS:
            self._num_left_out = min(self._num_left_out + 1, torch.get_num_threads() - 1)
            self._lost_seconds = 0.0
            self._resized_at = now


team = Team()


def run_on_threads(worker: int, argument: Any, threads: int) -> None:
    """Calls `void worker(void *argument)` on at most `threads` threads, and waits for them all.

    The GIL is released meanwhile.
    """
    if threads == 1:
        _Worker(worker)(argument)
        return
    run_parallel = _openmp()
    if run_parallel:
        run_parallel(worker, argument, threads, 0)
    else:
        _run_on_pool(_Worker(worker), argument, threads)


def _run_on_pool(worker: Callable[[Any], None], argument: Any, threads: int) -> None:
    """Calls the worker on Python's threads, where PyTorch has no OpenMP.

    Ctrl-C waits for the threads, which write to memory that the caller would free.
    """
    running: list[Future[None]] = []
    try:
        running.extend(_pool(threads).submit(worker, argument) for _ in range(threads))
        wait(running)
    except BaseException:
        while not all(future.done() for future in running):
            with contextlib.suppress(KeyboardInterrupt):
                wait(running)
        raise


@functools.cache
def _openmp() -> Any:
    """Returns what `#pragma omp parallel` calls in PyTorch's OpenMP library, or None."""
    with contextlib.suppress(OSError, AttributeError):
        signature = ctypes.CFUNCTYPE(
            None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
        )
        return signature(("GOMP_parallel", ctypes.CDLL(torch._C.__file__)))
    return None


@functools.lru_cache(maxsize=1)
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "turnout-cpu")
