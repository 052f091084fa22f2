"""Runs fresh Python processes on this checkout, and finds the processes that they start."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import torch

ROOT = Path(__file__).parents[2]


def environment(**variables):
    """Returns the environment of a Python that finds the project, with Triton's interpreter off."""
    paths = [str(ROOT / "src"), str(ROOT)]
    if os.environ.get("PYTHONPATH"):
        paths.append(os.environ["PYTHONPATH"])
    return {
        **os.environ,
        "TRITON_INTERPRET": "0",
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
        "PYTHONPATH": os.pathsep.join(paths),
        **variables,
    }


def descendants(pid=None):
    """Returns all that a process has started, oldest first. Pids wrap around, so ages decide."""
    processes = psutil.Process(pid).children(recursive=True)
    return sorted(processes, key=lambda process: (process.create_time(), process.pid))


def run_python(*arguments, **variables):
    """Runs Python to its end, and returns the result with its output as text."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=environment(**variables), capture_output=True, text=True, timeout=600
    )
