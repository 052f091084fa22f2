"""Gated DeltaNet on a CPU: one kernel for decodes and prefills.

A task is one key head of one sequence, with that head's value heads. It alone touches their
channels and matrices, so it does the convolution, the recurrence and the gated norm in one go.
"""

from typing import NamedTuple

import torch

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.cpu.launch import address, launcher, numba_kernel
from turnout.ops.gated_delta.op import (
    GATED_DELTA,
    GatedDeltaSpec,
    GatedDeltaState,
    GatedDeltaWeights,
    StateSequences,
    check_arguments,
)
from turnout.ops.launch import FLOATS, ceil_div
from turnout.platforms.device import Device

CHUNK_SIZE = 64  # tokens
# Columns of a matrix that are advanced together. With 128 rows, they take half of the L1 cache.
TILE_COLUMNS = 32


class Job(NamedTuple):
    """The arguments of a launch. Tensors are addresses, and strides are in bytes."""

    qkv: int
    z: int
    b: int
    a: int
    conv_weight: int
    a_log: int
    dt_bias: int
    norm_weight: int
    conv_state: int
    recurrent_state: int
    slots: int
    seq_lens: int
    cu_seqlens: int
    out: int
    qkv_stride: int
    z_stride: int
    b_stride: int
    a_stride: int
    conv_state_stride: int
    recurrent_state_stride: int
    decode: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution
    pitch: int  # between the tokens of a chunk, in a thread's float32 copy of one head
    norm_eps: float


def build(spec: GatedDeltaSpec, device: Device) -> Function:
    launch = launcher("gated_delta", spec.dtype)
    taps = spec.conv_kernel_size
    pitch = 4 * ceil_div(max(spec.key_dim, spec.value_dim), TILE_COLUMNS) * TILE_COLUMNS
    sizes = (spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim, taps)
    constants = (spec.decode, *sizes, pitch, spec.norm_eps)
    # A thread has a chunk's queries, keys, values and two gates, the convolution's weights, and a
    # tile with one more row.
    chunk_bytes = 3 * (CHUNK_SIZE + taps) * pitch + 2 * 4 * CHUNK_SIZE
    scratch = chunk_bytes + taps * pitch + 4 * TILE_COLUMNS * (spec.key_dim + 1)

    def gated_delta(
        qkv: torch.Tensor,
        z: torch.Tensor,
        b: torch.Tensor,
        a: torch.Tensor,
        weights: GatedDeltaWeights,
        state: GatedDeltaState,
        seqs: StateSequences,
        out: torch.Tensor,
    ) -> None:
        num_seqs = check_arguments(spec, qkv, z, b, a, weights, state, seqs, out)
        tensors = (qkv, z, b, a, *weights, *state, seqs.slots, seqs.seq_lens, seqs.cu_seqlens, out)
        addresses = map(address, Job._fields, tensors)
        strides = [tensor.stride(0) * tensor.itemsize for tensor in (qkv, z, b, a, *state)]
        job = Job._make((*addresses, *strides, *constants))
        launch(num_seqs * spec.key_heads, job, scratch=scratch)

    return gated_delta


KERNEL = numba_kernel(
    op=GATED_DELTA,
    build=build,
    handles=dict(
        dtype=FLOATS,
        key_heads=ANY,
        value_heads=ANY,
        key_dim=ANY,
        value_dim=ANY,
        conv_kernel_size=ANY,
        norm_eps=ANY,
        decode=ANY,
    ),
)
