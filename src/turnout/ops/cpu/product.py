"""Launches the matrix product of `product_code.py`, cut into tasks for the threads."""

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
_MAX_SLOTS = 22 * TILE  # in a task
_MAX_ROWS = 32 * TILE  # in a task
MIN_ROOM = 8  # slots whose float32 activations have room; a square of AMX takes as much
ROW_STEP = 48  # whole tiles, whole panels, and whole vectors of results
SQUARE_ROWS = 16  # that AMX multiplies together


class Job(NamedTuple):
    """The arguments of out[slot] = finish(x[sources[slot]] @ weight[expert].T + bias[expert]).

    A slot is a row of `out`: one token with one of its experts. Tensors are addresses, or 0 if they
    are absent.
    """

    x: int  # [tokens, inputs]
    weight: int  # [experts, outputs, inputs], in the worker's format
    bias: int  # [experts, outputs]
    out: int  # with a row for each slot
    outputs: int
    inputs: int
    scales: int = 0  # uint8 [experts, outputs, inputs / 32], or those of a `QuantizedWeight`
    sources: int = 0  # int64 [slots]; without it, a slot reads its own row of x
    swiglu: int = 0  # float32 [2]: the limit and alpha
    residual: int = 0  # shaped like out
    # The weight and the bias have so many times the outputs, and `finish` gets the sums of each
    # part.
    parts: int = 1
    # These describe the rest of a `QuantizedWeight`, for the code that fills its scale table.
    zero_points: int = 0
    global_scales: int = 0
    scale_dtype: int = 0  # an index into SCALE_DTYPES
    group_size: int = 0


class Schedule(NamedTuple):
    """How a product is cut into tasks.

    A task is some rows of an expert's weight, times a group of that expert's slots.
    """

    groups: int  # int64 [groups, 3]: the expert, the first slot and the number of slots
    max_slots: int  # in a group
    rows: int  # in a task
    pitch: int  # bytes between the rows of a thread's copy of a group's activations


def choose_unit(dtype: torch.dtype) -> str:
    """Returns "amx" if the product may use Intel's matrix unit, and otherwise "vectors".

    It asks the system for the unit. Linux kills a process that has not asked, and it may refuse.
    """
    ask_for_amx = getattr(torch.cpu, "_init_amx", None)
    granted = dtype == torch.bfloat16 and ask_for_amx is not None and ask_for_amx()
    return "amx" if granted else "vectors"


def multiply(
    launch: Callable[..., None], job: Job, slots: tuple[int, ...], table_bytes: int = 0
) -> None:
    """Launches a product. `slots` says how many each expert has, in the order of the experts.

    `table_bytes` is the size of the format's scale table, if it has one.
    """
    schedule, tasks, scratch, groups = _schedule(
        slots, job.outputs, job.inputs, job.parts, table_bytes, torch.get_num_threads()
    )
    launch(tasks, job, schedule, scratch=scratch, keep=groups)


@functools.lru_cache(maxsize=256)
def _schedule(
    slots: tuple[int, ...], outputs: int, inputs: int, parts: int, table_bytes: int, threads: int
) -> tuple[Schedule, int, int, object]:
    """Returns a schedule, its number of tasks, a thread's scratch bytes and its array of groups."""
    groups = _group_slots(slots, inputs)
    table = np.array(groups, np.int64)
    max_slots = max((size for _, _, size in groups), default=0)

    # Each thread gets many tasks, so that they all end together.
    row_steps = max(ceil_div(outputs * len(groups), 32 * threads * ROW_STEP), 1)
    rows = ROW_STEP if table_bytes else min(row_steps * ROW_STEP, _MAX_ROWS)
    tasks = len(groups) * ceil_div(outputs, rows)

    # The pitch is an odd number of lines, so that rows fall in different cache sets.
    pitch = inputs // BLOCK * BLOCK * 4 + LINE
    activation_bytes = max(max_slots, MIN_ROOM) * pitch
    tile_bytes = 4 * TILE * DEPTH
    sum_bytes = 4 * max_slots * parts * rows
    scratch = LINE + activation_bytes + tile_bytes + sum_bytes
    if table_bytes:  # AMX reads such weights from a copy of some rows in bfloat16
        scratch += SQUARE_ROWS * pitch + table_bytes
    return Schedule(table.ctypes.data, max_slots, rows, pitch), tasks, scratch, table


def _group_slots(slots: tuple[int, ...], inputs: int) -> list[tuple[int, int, int]]:
    """Returns (expert, first slot, number of slots) for groups whose activations fit in L2."""
    limit = min(max(_GROUP_VALUES // inputs // TILE, 2) * TILE, _MAX_SLOTS)
    groups = []
    first_slot = 0
    for expert, count in enumerate(slots):
        if count:
            num_groups = ceil_div(count, limit)
            size = ceil_div(count, num_groups * TILE) * TILE
            for start in range(0, count, size):
                groups.append((expert, first_slot + start, min(size, count - start)))
            first_slot += count
    return groups
