"""CPU code for `moe`: the routing before the products, and the weighted sum after them."""

import math
from typing import Any

from turnout.ops.cpu.language_code import entry, floats, inlined, int32s, int64s, reader
from turnout.ops.cpu.product import GROUP_FIELDS, even_group_slots
from turnout.ops.cpu.storage_code import storage
from turnout.ops.cpu.vectors_code import LANES, broadcast, fma, put, reduce_sum, sigmoid
from turnout.ops.moe.numba import RoutingJob
from turnout.ops.moe.numba_mxfp4_code import mxfp4_product

_job = reader(RoutingJob)
_even_group_slots = inlined(even_group_slots)


@inlined
def _outranks(logit: float, other: float) -> bool:
    """Returns whether a logit is higher than another. NaN is the highest, as in PyTorch's sort."""
    return not (logit <= other) and other == other


def _route(dtype: str) -> Any:
    """Compiles the worker that chooses and weights the experts of `job.rows` tokens."""
    size, _, _, read, _ = storage(dtype)

    @entry
    def route(job_address: int, task: int, scratch: int) -> None:
        job = _job(job_address)
        logits = floats(scratch)
        for token in range(task * job.rows, min((task + 1) * job.rows, job.tokens)):
            stored_logits = job.logits + size * token * job.num_logits
            for at in range(0, job.experts, LANES):
                put(scratch + 4 * at, read(stored_logits, at, job.experts))

            # Insert each expert among the best so far, which are kept in order.
            chosen = int32s(job.topk_ids + 4 * token * job.top_k)
            for expert in range(job.experts):
                rank = min(expert, job.top_k)
                while rank > 0 and _outranks(logits[expert], logits[chosen[rank - 1]]):
                    if rank < job.top_k:
                        chosen[rank] = chosen[rank - 1]
                    rank -= 1
                if rank < job.top_k:
                    chosen[rank] = expert

            # Take the softmax, over the chosen experts or over all.
            highest = logits[chosen[0]]
            total = 0.0
            for index in range(job.top_k if job.renormalize else job.experts):
                total += math.exp(logits[chosen[index] if job.renormalize else index] - highest)
            weights = floats(job.topk_weights + 4 * token * job.top_k)
            for rank in range(job.top_k):
                weights[rank] = math.exp(logits[chosen[rank]] - highest) / total

    return route


def _sort() -> Any:
    """Compiles the worker whose one task sorts the slots by expert, and lists their groups."""

    @entry
    def sort(job_address: int, task: int, scratch: int) -> None:
        job = _job(job_address)
        topk_ids = int32s(job.topk_ids)
        counts = int32s(scratch)
        next_slots = int32s(scratch + 4 * job.experts)
        for expert in range(job.experts):
            counts[expert] = 0
        for choice in range(job.tokens * job.top_k):
            counts[topk_ids[choice]] += 1

        num_slots = 0
        groups_used = 0
        for expert in range(job.experts):
            next_slots[expert] = num_slots
            num_slots += counts[expert]
            groups_used += (counts[expert] + job.max_group_slots - 1) // job.max_group_slots

        # Each thread starts on its own part of the table, so the unused rows are spread over it.
        for index in range(job.num_groups * GROUP_FIELDS):
            int64s(job.groups)[index] = 0
        index = 0
        for expert in range(job.experts):
            group_slots = _even_group_slots(counts[expert], job.max_group_slots)
            for first in range(0, counts[expert], group_slots):
                row = index * job.num_groups // groups_used
                group = int64s(job.groups + 8 * GROUP_FIELDS * row)
                group[0] = expert
                group[1] = next_slots[expert] + first
                group[2] = min(group_slots, counts[expert] - first)
                index += 1

        for choice in range(job.tokens * job.top_k):
            int32s(job.topk_slots)[choice] = next_slots[topk_ids[choice]]
            next_slots[topk_ids[choice]] += 1

    return sort


def _permute(dtype: str, slot_dtype: str) -> Any:
    """Compiles the worker that copies each of `job.rows` tokens to its slots."""
    size, _, _, read, _ = storage(dtype)
    slot_size, _, _, _, write_slot = storage(slot_dtype)

    @entry
    def permute(job_address: int, task: int, scratch: int) -> None:
        job = _job(job_address)
        for token in range(task * job.rows, min((task + 1) * job.rows, job.tokens)):
            x = job.x + size * token * job.hidden
            for choice in range(token * job.top_k, (token + 1) * job.top_k):
                row = job.permuted + slot_size * job.hidden * int32s(job.topk_slots)[choice]
                for at in range(0, job.hidden, LANES):
                    write_slot(row, at, job.hidden, read(x, at, job.hidden))

    return permute


def _combine(dtype: str, slot_dtype: str) -> Any:
    """Compiles the worker that sums the experts' outputs for `job.rows` tokens."""
    size, _, _, read, write = storage(dtype)
    slot_size, _, _, read_slot, _ = storage(slot_dtype)

    @entry
    def combine(job_address: int, task: int, scratch: int) -> None:
        job = _job(job_address)
        for token in range(task * job.rows, min((task + 1) * job.rows, job.tokens)):
            start = size * token * job.hidden
            shared_gate = broadcast(0)
            if job.shared:
                logits = job.logits + size * token * job.num_logits
                gate_logit = reduce_sum(read(logits, job.experts, job.experts + 1))
                shared_gate = sigmoid(broadcast(gate_logit))
            for at in range(0, job.hidden, LANES):
                total = broadcast(0)
                if job.shared:
                    total = shared_gate * read(job.shared + start, at, job.hidden)
                for choice in range(token * job.top_k, (token + 1) * job.top_k):
                    row = job.permuted + slot_size * job.hidden * int32s(job.topk_slots)[choice]
                    weight = broadcast(floats(job.topk_weights)[choice])
                    total = fma(weight, read_slot(row, at, job.hidden), total)
                write(job.out + start, at, job.hidden, total)

    return combine


_WORKERS: dict[str, Any] = dict(
    route=_route, sort=_sort, permute=_permute, combine=_combine, mxfp4_product=mxfp4_product
)


def worker(name: str, *dtypes: str) -> Any:
    """Compiles the worker of this name, for the op's dtype and that of the slots."""
    return _WORKERS[name](*dtypes)
