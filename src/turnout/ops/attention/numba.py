"""Paged attention on a CPU.

A task is one KV head, for a decode sequence or for some of a prompt's queries.
"""

from typing import NamedTuple

import torch

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.attention.cache import CACHE_DTYPES, Cache, unpack
from turnout.ops.attention.op import ATTENTION, AttentionSpec, PagedSequences, check_arguments
from turnout.ops.cpu.launch import address, launcher, numba_kernel, padded
from turnout.ops.launch import FLOATS
from turnout.platforms.device import Device

KEYS = 64  # that are widened together, and stay in the L1 cache
ROWS = 96  # in a task of a prompt; a row is one head of one query


class Job(NamedTuple):
    """The arguments of a launch. Tensors are addresses, and strides are in values."""

    q: int
    key_cache: int
    key_scales: int  # or 0
    value_cache: int
    value_scales: int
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
    q_width: int  # head_dim, or twice that where a gate follows each head of q
    block_size: int
    window: int
    scale: float


def build(spec: AttentionSpec, device: Device) -> Function:
    kind = "decode" if spec.decode else "prefill"
    launch = launcher("attention", spec.dtype, spec.cache_dtype or spec.dtype, kind)
    group = spec.heads // spec.kv_heads
    width = padded(spec.head_dim)
    window = spec.window or 1 << 31
    scale = spec.head_dim**-0.5
    head_sizes = (spec.head_dim, width, spec.q_width)
    constants = (spec.kv_heads, group, *head_sizes, spec.block_size, window, scale)
    rows = group if spec.decode else ROWS
    scratch = 4 * (2 * KEYS * width + rows * (2 * width + KEYS + 2 * padded(1)))

    def attention(
        q: torch.Tensor,
        key_cache: Cache,
        value_cache: Cache,
        seqs: PagedSequences,
        out: torch.Tensor,
        sinks: torch.Tensor | None = None,
    ) -> None:
        num_seqs = check_arguments(spec, q, key_cache, value_cache, seqs, out, sinks)
        if spec.decode:
            # Threads that would be idle divide a group's heads, though each must then widen the
            # keys.
            num_groups = num_seqs * spec.kv_heads
            tiles = min(max(torch.get_num_threads() // (num_groups or 1), 1), group)
            tasks = tiles * num_groups
        else:
            tiles = q.shape[0] * group // ROWS + num_seqs  # enough, wherever the sequences end
            tasks = tiles * spec.kv_heads
        tensors = (q, *unpack(key_cache), *unpack(value_cache), *seqs[:3], out, sinks)
        addresses = map(address, Job._fields, tensors)
        strides = (q.stride(0), seqs.block_table.stride(0))
        launch(
            tasks, Job._make((*addresses, *strides, num_seqs, tiles, *constants)), scratch=scratch
        )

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
        cache_dtype=CACHE_DTYPES,
        output_gate=ANY,
    ),
)
