"""Launches the product in `product_code.py`: cuts it into tasks, and describes them to the threads."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from turnout.ops.cpu.program import LINE
from turnout.ops.launch import ceil_div

BLOCK = 32  # weights of a row that are widened together
TILE = 12  # a multiple of the rows and of the tokens in a tile, on every processor
# These were measured on Ice Lake, whose cores each have 48 KiB of L1 and 1.25 MiB of L2 cache.
DEPTH = 1024  # the most inputs in a widened tile, which stays in L1
_GROUP_VALUES = 3 << 16  # the most activations in a group, which stay in L2
_MAX_SLOTS, _MAX_ROWS = 22 * TILE, 32 * TILE  # in a task
MIN_ROOM = 8  # slots whose float32 activations have room; a square of AMX takes as much
_ROW_STEP = 48  # whole tiles, whole panels, and whole vectors of results


class Job(NamedTuple):
    """out[slot] = finish(x[sources[slot]] @ weight[expert].T + bias[expert]). Tensors are addresses, or 0 if absent."""

    x: int  # [tokens, inputs]
    weight: int  # [experts, outputs, inputs], in the worker's format
    bias: int  # [experts, outputs]
    out: int  # with a row for each slot
    outputs: int
    inputs: int
    scales: int = 0  # uint8 [experts, outputs, inputs / 32]
    sources: int = 0  # int64 [slots]; without it, a slot reads its own row of x
    swiglu: int = 0  # float32 [2]: the limit and alpha
    residual: int = 0  # shaped like out
    parts: int = 1  # the weight and the bias have so many times the outputs, and `finish` gets the sums of each part


class Schedule(NamedTuple):
    """A task is some rows of an expert's weight, times a group of that expert's slots."""

    groups: int  # int64 [groups, 3]: the expert, the first slot and the number of slots
    most_slots: int  # in a group
    rows: int  # in a task
    pitch: int  # bytes between the rows of a thread's copy of a group's activations


def multiply(launch: Callable[..., None], job: Job, slots: tuple[int, ...]) -> None:
    """`slots` is how many each expert has. Slots are in the order of their experts."""
    schedule, tasks, scratch, groups = _schedule(
        slots, job.outputs, job.inputs, job.parts, torch.get_num_threads()
    )
    launch(tasks, job, schedule, scratch=scratch, keep=groups)


@functools.lru_cache(maxsize=256)
def _schedule(
    slots: tuple[int, ...], outputs: int, inputs: int, parts: int, threads: int
) -> tuple[Schedule, int, int, object]:
    """Also returns the number of tasks, a thread's scratch bytes, and the array that the schedule points to."""
    limit = min(max(_GROUP_VALUES // inputs // TILE, 2) * TILE, _MAX_SLOTS)
    groups, first = [], 0
    for expert, count in enumerate(slots):
        if count:
            size = ceil_div(count, ceil_div(count, limit) * TILE) * TILE
            groups += [
                (expert, first + start, min(size, count - start)) for start in range(0, count, size)
            ]
            first += count
    table, most = np.array(groups, np.int64), max((size for _, _, size in groups), default=0)
    # Many tasks for each thread, so that they all end together.
    rows = (
        min(ceil_div(outputs * len(groups), 32 * threads * _ROW_STEP) * _ROW_STEP, _MAX_ROWS)
        or _ROW_STEP
    )
    pitch = (
        inputs // BLOCK * BLOCK * 4 + LINE
    )  # an odd number of lines, so that rows fall in different cache sets
    # That copy, a widened tile, and a task's sums.
    scratch = LINE + max(most, MIN_ROOM) * pitch + 4 * TILE * DEPTH + most * 4 * parts * rows
    return (
        Schedule(table.ctypes.data, most, rows, pitch),
        len(groups) * ceil_div(outputs, rows),
        scratch,
        table,
    )
