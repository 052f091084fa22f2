"""Helpers for declaring and launching CPU kernels.

A launch is a number of tasks, which threads may take in any order.
"""

import functools
import struct
from collections.abc import Callable
from typing import Any

import torch

from turnout.dispatch.kernel import Kernel
from turnout.ops.cpu.cache import load_worker
from turnout.ops.cpu.program import Program
from turnout.ops.launch import ceil_div
from turnout.platforms.cpu_graph import recording

MAX_LANES = 16  # in a vector, on any processor
_TASK_VALUES = 4096  # fewer are done before another thread could fetch them


def numba_kernel(**declared: Any) -> Kernel:
    """Declares a Numba kernel by the fields of `Kernel`."""
    return Kernel(
        provider="numba", platforms=("cpu",), requires=("numba>=0.61",), priority=10, **declared
    )


def launcher(op: str, *variant: object) -> Callable[..., None]:
    """Returns a function that launches `worker(*variant)` of the op's `numba_code.py`.

    A dtype in `variant` reaches `worker` as its name.
    """
    variant_names = [str(part).removeprefix("torch.") for part in variant]
    worker = load_worker(f"{op}.numba_code", *variant_names)
    runner = load_worker("cpu.program_code")

    def launch(tasks: int, *job: tuple[Any, ...], scratch: int = 0, keep: object = None) -> None:
        """Runs the tasks, or adds them to the graph that is being recorded.

        The NamedTuples of `job` are packed one after another. Each thread gets `scratch` bytes,
        whose first int64 is -1 before its first task. `keep` is held while the launch may run.
        """
        packed_job = b"".join([_packer(type(record))(*record) for record in job])
        recorder = recording.recorder
        if recorder:
            if not (recorder.steps and isinstance(recorder.steps[-1], Program)):
                recorder.steps.append(Program(runner))
            recorder.steps[-1].add(worker, tasks, packed_job, scratch, keep)
        if not recorder or recorder.live:
            program = Program(runner)
            program.add(worker, tasks, packed_job, scratch, keep)
            program()

    return launch


@functools.cache
def _packer(record: type) -> Callable[..., bytes]:
    """Returns a function that packs a NamedTuple's fields as float64 and int64."""
    codes = ["d" if kind is float else "q" for kind in record.__annotations__.values()]
    return struct.Struct("".join(codes)).pack


def address(name: str, tensor: torch.Tensor | None) -> int:
    """Returns a tensor's address in the host's memory, or 0 for None."""
    if tensor is None:
        return 0
    if not tensor.is_cpu:
        raise ValueError(f"{name} must be on the CPU, not on {tensor.device}")
    return recording.recorder.address(tensor) if recording.recorder else tensor.data_ptr()


def by_rows(rows: int, width: int) -> tuple[int, int]:
    """Returns the number of tasks and the rows in each, for light work on rows of this width."""
    rows_per_task = ceil_div(_TASK_VALUES, width)
    return ceil_div(rows, rows_per_task), rows_per_task


def padded(values: int) -> int:
    """Returns `values` rounded up to whole vectors."""
    return ceil_div(values, MAX_LANES) * MAX_LANES
