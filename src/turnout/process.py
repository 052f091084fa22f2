"""Starting one of Turnout's modules in a process of its own, and what the system allows a process."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from turnout.platforms.host import host_memory, usable_cores

_PARENT = "_TURNOUT_PARENT"  # it may die before its child can ask who it is
_OTHER_FILES = 256
_COMPILER_BYTES = 4 << 30  # for one job of nvcc on CUTLASS


def start_module(
    module: str,
    descriptor: int,
    output: IO[bytes] | int = 2,
    defaults: Mapping[str, str] | None = None,
) -> "subprocess.Popen[bytes]":
    """Its one argument is `descriptor`, its end of a connection. `defaults` are variables that the user's override."""
    # It must find what this process found, even on paths that were added at run time.
    paths = [each for each in sys.path if isinstance(each, str) and each]
    paths += [str(Path(__file__).parents[1]), *([os.curdir] if "" in sys.path else [])]
    defaults = {**_pool_sizes(), **(defaults or {})}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, str(descriptor)],
        env={
            **defaults,
            **os.environ,
            "PYTHONPATH": os.pathsep.join(paths),
            _PARENT: str(os.getpid()),
        },
        pass_fds=[descriptor],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,  # Ctrl-C is for the parent, which ends it
    )


def _pool_sizes() -> dict[str, str]:
    """Returns the variables that size other libraries' pools, which would go by the host's cores."""
    cores = usable_cores()
    jobs = max(min(cores, host_memory().available // _COMPILER_BYTES), 1)
    sizes = {"MAX_JOBS": str(jobs)}  # of the builds of FlashInfer, AITER and PyTorch's extensions
    if "OMP_NUM_THREADS" not in os.environ:
        sizes["OPENBLAS_NUM_THREADS"] = str(cores)  # NumPy's
    return sizes


def end_with_parent() -> None:
    """In a child. A parent that is killed cannot end this process, nor the compilers that it has started."""

    def wait(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=wait, args=[int(os.environ[_PARENT])], daemon=True).start()


def kill(process: "subprocess.Popen[bytes]") -> None:
    """With all that it has started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def end(process: "subprocess.Popen[bytes]") -> None:
    """Once this returns, its memory on the device is free."""
    kill(process)
    with suppress(subprocess.TimeoutExpired):  # one that is stuck in a driver cannot be ended
        process.wait(10)


def cause_of_death(process: "subprocess.Popen[bytes]") -> str:
    """The signal or the exit status of a process that has closed its connection."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(10)
    code = process.returncode or 0
    return next((each.name for each in signal.Signals if each == -code), f"exit status {code}")


def allow_connections(count: int) -> None:
    """As far as the system lets it. Each takes an open file, of which a process usually gets only 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = count + _OTHER_FILES if hard == resource.RLIM_INFINITY else hard
        if 0 <= soft < wanted:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
