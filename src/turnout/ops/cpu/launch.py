"""What the launchers of CPU kernels share. A launch is some tasks, which threads may take in any order."""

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
    """Declare a kernel in Numba, by the fields of `Kernel`."""
    return Kernel(
        provider="numba", platforms=("cpu",), requires=("numba>=0.61",), priority=10, **declared
    )


def launcher(op: str, *variant: object) -> Callable[..., None]:
    """Launches `worker(*variant)` of the op's `numba_code.py`. A dtype reaches that by its name."""
    worker = load_worker(
        f"{op}.numba_code", *(str(each).removeprefix("torch.") for each in variant)
    )
    runner = load_worker("cpu.program_code")

    def launch(tasks: int, *job: tuple[Any, ...], scratch: int = 0, keep: object = None) -> None:
        """The NamedTuples of `job` are packed one after another. Each thread gets `scratch` bytes, whose first int64
        is -1 before its first task. `keep` is held for as long as the launch may run."""
        arguments = (
            worker,
            tasks,
            b"".join([_packer(type(each))(*each) for each in job]),
            scratch,
            keep,
        )
        if recorder := recording.recorder:
            if not (recorder.steps and isinstance(recorder.steps[-1], Program)):
                recorder.steps.append(Program(runner))
            recorder.steps[-1].add(*arguments)
        if not recorder or recorder.live:
            program = Program(runner)
            program.add(*arguments)
            program()

    return launch


@functools.cache
def _packer(record: type) -> Callable[..., bytes]:
    return struct.Struct(
        "".join("d" if each is float else "q" for each in record.__annotations__.values())
    ).pack


def address(name: str, tensor: torch.Tensor | None) -> int:
    """Where a tensor is in the host's memory, or 0 for None."""
    if tensor is None:
        return 0
    if not tensor.is_cpu:
        raise ValueError(f"{name} must be on the CPU, not on {tensor.device}")
    return recording.recorder.address(tensor) if recording.recorder else tensor.data_ptr()


def by_rows(rows: int, width: int) -> tuple[int, int]:
    """The tasks, and the rows in each, for light work on rows of `width` values."""
    each = ceil_div(_TASK_VALUES, width)
    return ceil_div(rows, each), each


def padded(values: int) -> int:
    return ceil_div(values, MAX_LANES) * MAX_LANES
