"""Keeps PyTorch's threads within the container's cores, which PyTorch does not do by itself."""

import ctypes
import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from turnout.platforms.host import container_cores, usable_cores

_COUNT_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def usable_threads() -> int:
    """Returns the number of threads to compute on. A number that the user has set always wins."""
    threads = torch.get_num_threads()
    # With these variables, OpenMP narrows the calling thread's affinity mask to its own core.
    bound = any(map(os.environ.get, _BINDING_VARIABLES))
    cores = container_cores() if bound else usable_cores()
    if cores is None or threads <= cores or _set_by_user():
        return threads
    return cores


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Runs the calling thread's PyTorch operations on `count` threads.

    Unlike `torch.set_num_threads`, this leaves no trace in the program's other threads.
    """
    before = torch.get_num_threads()
    if count == before:
        yield
        return
    library = _torch_library()
    set_openmp = getattr(library, "omp_set_num_threads", torch.set_num_threads)
    set_mkl = getattr(library, "MKL_Set_Num_Threads_Local", lambda count: 0)
    mkl_before = set_mkl(count)
    set_openmp(count)
    try:
        yield
    finally:
        set_openmp(before)
        set_mkl(mkl_before)


def _set_by_user() -> bool:
    """Returns whether the number of threads comes from a variable or `torch.set_num_threads`."""
    if any(map(os.environ.get, _COUNT_VARIABLES)):
        return True
    set_openmp = getattr(_torch_library(), "omp_set_num_threads", None)
    if set_openmp is None or not torch.backends.mkl.is_available():
        return torch.get_num_threads() != torch.get_num_interop_threads()  # they share a default

    # PyTorch does not say, but a new thread shows it. On first use there, PyTorch takes the number
    # that the program has set, or else MKL's, which follows OpenMP's.
    in_new_thread = []

    def probe() -> None:
        set_openmp(1)
        in_new_thread.append(torch.get_num_threads())

    thread = threading.Thread(target=probe)
    thread.start()
    thread.join()
    return in_new_thread != [1]


@functools.cache
def _torch_library() -> ctypes.CDLL:
    """Returns a handle to the symbols of PyTorch, and of its OpenMP and MKL."""
    return ctypes.CDLL(torch._C.__file__)
