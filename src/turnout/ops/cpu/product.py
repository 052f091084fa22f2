"""Launches the matrix product of `product_code.py`, cut into tasks for the threads."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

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
GROUP_FIELDS = 3  # in a row of `Groups.table`


class Product(NamedTuple):
    """A compiled product, and what it must be told of its weights' format."""

    launch: Callable[..., None]
    table_bytes: int = 0  # the size of the format's scale table, if it has one
    scale_dtype: int = 0  # these two are for the `Job`
    group_size: int = 0


class Job(NamedTuple):
    """The arguments of out = finish(x @ weight.T + bias).

    A slot is a row of x and of `out`: a token, or a token with one of its experts. Tensors are
    addresses, or 0 if they are absent. With experts, the weight and the bias are the first one's.
    """

    x: int  # [slots, inputs]
    weight: int  # [outputs, inputs], in the worker's format
    bias: int  # [outputs]
    out: int
    outputs: int
    inputs: int
    scales: int = 0  # uint8 [outputs, inputs / 32], or those of a `QuantizedWeight`
    residual: int = 0  # shaped like out
    # The weight and the bias have so many times the outputs, and `finish` gets the sums of each
    # part. Of two parts, the first has SwiGLU's gates.
    parts: int = 1
    interleaved: int = 0  # whether SwiGLU's gate and up rows alternate in one part
    swiglu_oai: int = 0  # float32 [2]: the limit and alpha, for gpt-oss's form of SwiGLU
    # These describe the rest of a `QuantizedWeight`, for the code that fills its scale table.
    zero_points: int = 0
    global_scales: int = 0
    scale_dtype: int = 0  # an index into SCALE_DTYPES
    group_size: int = 0


class ExpertStrides(NamedTuple):
    """The bytes from one expert to the next, in each of these tensors of a `Job`."""

    weight: int = 0
    scales: int = 0
    zero_points: int = 0
    global_scales: int = 0
    bias: int = 0


_ONE_EXPERT = ExpertStrides()


class Groups(NamedTuple):
    """Runs of slots that have the same expert, and whose activations fit in L2.

    The table is read as the product runs, so an earlier launch may write it.
    """

    table: int  # int64 [groups, 3]: the expert, the first slot and the number of slots, maybe 0
    num_groups: int
    max_slots: int  # in a group


class Schedule(NamedTuple):
    """How a product is cut into tasks.

    A task is some rows of an expert's weight, times a group of that expert's slots.
    """

    groups: int  # the address of `Groups.table`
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


def multiply(product: Product, job: Job, tokens: int) -> None:
    """Launches a product with one weight."""
    groups, table = _token_groups(tokens, job.inputs)
    multiply_groups(product, job, groups, _ONE_EXPERT, keep=table)


def multiply_groups(
    product: Product, job: Job, groups: Groups, strides: ExpertStrides, keep: object = None
) -> None:
    """Launches the product of each group with its expert's weight."""
    schedule, tasks, scratch = _schedule(
        groups, job.outputs, job.inputs, job.parts, product.table_bytes, torch.get_num_threads()
    )
    product.launch(tasks, job, schedule, strides, scratch=scratch, keep=keep)


def max_group_slots(inputs: int) -> int:
    """Returns the most slots that a group may have."""
    return min(max(_GROUP_VALUES // inputs // TILE, 2) * TILE, _MAX_SLOTS)


def even_group_slots(slots: int, max_slots: int) -> int:
    """Returns the size of the groups that divide an expert's slots evenly, in whole tiles.

    Kernels compile this function too.
    """
    num_groups = max((slots + max_slots - 1) // max_slots, 1)
    tiles = (slots + num_groups * TILE - 1) // (num_groups * TILE)
    return max(tiles, 1) * TILE


@functools.lru_cache(maxsize=256)
def _token_groups(tokens: int, inputs: int) -> tuple[Groups, NDArray[np.int64]]:
    """Returns the groups of a product with one weight, and the array that holds their table."""
    size = even_group_slots(tokens, max_group_slots(inputs))
    rows = [(0, first, min(size, tokens - first)) for first in range(0, tokens, size)]
    table = np.array(rows, np.int64)
    return Groups(table.ctypes.data, len(rows), min(size, tokens)), table


@functools.lru_cache(maxsize=256)
def _schedule(
    groups: Groups, outputs: int, inputs: int, parts: int, table_bytes: int, threads: int
) -> tuple[Schedule, int, int]:
    """Returns a schedule, its number of tasks and a thread's scratch bytes."""
    # Each thread gets many tasks, so that they all end together.
    row_steps = max(ceil_div(outputs * groups.num_groups, 32 * threads * ROW_STEP), 1)
    rows = ROW_STEP if table_bytes else min(row_steps * ROW_STEP, _MAX_ROWS)
    tasks = groups.num_groups * ceil_div(outputs, rows)

    # The pitch is an odd number of lines, so that rows fall in different cache sets.
    pitch = inputs // BLOCK * BLOCK * 4 + LINE
    activation_bytes = max(groups.max_slots, MIN_ROOM) * pitch
    tile_bytes = 4 * TILE * DEPTH
    sum_bytes = 4 * groups.max_slots * parts * rows
    # Interleaved sums are read two vectors at a time, and so up to a line past their end.
    scratch = LINE + activation_bytes + tile_bytes + sum_bytes + LINE
    if table_bytes:  # AMX reads such weights from a copy of some rows in bfloat16
        scratch += SQUARE_ROWS * pitch + table_bytes
    return Schedule(groups.table, groups.max_slots, rows, pitch), tasks, scratch
