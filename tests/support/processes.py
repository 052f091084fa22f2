import os
import subprocess
import sys
from pathlib import Path

import psutil
import torch

ROOT = Path(__file__).parents[2]


def environment(**variables):
    """For a fresh Python that can import the project, and that has Triton's interpreter off."""
    paths = os.pathsep.join(
        [str(ROOT / "src"), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    )
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    return {**os.environ, "TRITON_INTERPRET": "0", **threads, "PYTHONPATH": paths, **variables}


def descendants(pid=None):
    """The oldest first, which their pids do not tell: those wrap around."""
    return sorted(
        psutil.Process(pid).children(recursive=True),
        key=lambda each: (each.create_time(), each.pid),
    )


def run_python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=environment(**variables), capture_output=True, text=True, timeout=600
    )
