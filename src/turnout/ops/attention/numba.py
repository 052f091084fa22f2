"""Paged attention on a CPU. A task is one KV head, for a decode sequence or for some of a prompt's queries."""

from typing import NamedTuple

import torch

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.attention.op import ATTENTION, AttentionSpec, PagedSequences, check_arguments
from turnout.ops.cpu.launch import address, launcher, numba_kernel, padded
from turnout.ops.launch import FLOATS
from turnout.platforms.device import Device

KEYS = 64  # that are widened together, and stay in the L1 cache
ROWS = 96  # in a task of a prompt; a row is one head of one query


class Job(NamedTuple):
    q: int
    key_cache: int
    value_cache: int
    block_table: int
    seq_lens: int
    cu_seqlens: int
    out: int
    sinks: int
    q_stride: int
    table_stride: int
    sequences: int
    tiles: int  # tasks for each KV head of a batch of prompts, or of each decode sequence
    kv_heads: int
    group: int
    head_dim: int
    width: int  # head_dim, in whole vectors
    block_size: int
    window: int
    scale: float


def build(spec: AttentionSpec, device: Device) -> Function:
    launch = launcher("attention", spec.dtype, "decode" if spec.decode else "prefill")
    group, width = spec.heads // spec.kv_heads, padded(spec.head_dim)
    constants = (
        spec.kv_heads,
        group,
        spec.head_dim,
        width,
        spec.block_size,
        spec.window or 1 << 31,
        spec.head_dim**-0.5,
    )
    rows = group if spec.decode else ROWS
    scratch = 4 * (2 * KEYS * width + rows * (2 * width + KEYS + 2 * padded(1)))

    def attention(
        q: torch.Tensor,
        key_cache: torch.Tensor,
        value_cache: torch.Tensor,
        seqs: PagedSequences,
        out: torch.Tensor,
        sinks: torch.Tensor | None = None,
    ) -> None:
        count = check_arguments(spec, q, key_cache, value_cache, seqs, out, sinks)
        tiles = q.shape[0] * group // ROWS + count  # enough, wherever the sequences end
        if spec.decode:  # threads that would be idle share out a group's heads, though each must then widen its keys
            tiles = min(max(torch.get_num_threads() // (count * spec.kv_heads or 1), 1), group)
        tensors = map(address, Job._fields, (q, key_cache, value_cache, *seqs[:3], out, sinks))
        job = Job._make(
            (*tensors, q.stride(0), seqs.block_table.stride(0), count, tiles, *constants)
        )
        launch(tiles * spec.kv_heads * (count if spec.decode else 1), job, scratch=scratch)

    return attention


KERNEL = numba_kernel(
    op=ATTENTION,
    build=build,
    handles=dict(
        dtype=FLOATS,
        heads=ANY,
        kv_heads=ANY,
        head_dim=ANY,
        block_size=ANY,
        decode=ANY,
        window=ANY,
        sinks=ANY,
    ),
)
