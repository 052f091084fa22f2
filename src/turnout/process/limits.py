"""Fits a process to what the system allows it: open files, threads and compiler jobs."""

import os
import sys
from contextlib import suppress

from turnout.platforms.host import host_memory, usable_cores

_RESERVED_FILES = 256  # for everything but connections
_BYTES_PER_COMPILER_JOB = 4 << 30  # nvcc on CUTLASS


def pool_size_variables() -> dict[str, str]:
    """Returns the environment variables that size other libraries' pools for this container.

    Those libraries would otherwise go by the host's number of cores.
    """
    cores = usable_cores()
    jobs_by_memory = host_memory().available // _BYTES_PER_COMPILER_JOB
    # The builds of FlashInfer, AITER and PyTorch's extensions read MAX_JOBS.
    variables = {"MAX_JOBS": str(max(min(cores, jobs_by_memory), 1))}
    if "OMP_NUM_THREADS" not in os.environ:
        variables["OPENBLAS_NUM_THREADS"] = str(cores)  # for NumPy
    return variables


def allow_connections(count: int) -> None:
    """Raises the limit on open files for `count` connections, as far as the system permits.

    Each connection takes an open file, and a process usually gets only 1,024 of those.
    """
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count + _RESERVED_FILES if hard == resource.RLIM_INFINITY else hard
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
