"""The Gated DeltaNet op: its declaration, samples and cost.

`gated_delta(qkv, z, b, a, weights, state, sequences, out)` advances each sequence's state by its
tokens, and writes their outputs into `out`. `arguments.py` describes the arguments' types.

qkv is [tokens, channels], z and out are [tokens, value_heads * value_dim], and b and a are
[tokens, value_heads]. The rows of all but `out` may have any stride. For each token:

    q, k, v = silu(causal_conv(qkv))
    q, k = l2_norm(q) / sqrt(key_dim), l2_norm(k)
    S = S * exp(-exp(a_log) * softplus(a + dt_bias))
    S = S + outer(k, sigmoid(b) * (v - k @ S))
    out = rms_norm(q @ S) * norm * silu(z)

A sequence that starts at position 0 ignores what its slot holds, NaN included. So does every
sequence for the ring's rows that stand for positions before 0.

With an `output_format`, `out` is `QuantizedActivations`, as `quantize/output.py` describes.
"""

import itertools
import math
from typing import Any

import torch

from turnout.dispatch.op import Cost, Function, Op
from turnout.ops.gated_delta.arguments import (
    GatedDeltaSpec,
    GatedDeltaState,
    GatedDeltaWeights,
    StateSequences,
    check_arguments,
)
from turnout.ops.gated_delta.reference import build_reference
from turnout.ops.launch import ceil_div
from turnout.ops.quantize.format import Activations, expand_scales
from turnout.ops.quantize.output import first_tokens, full_output, write_output
from turnout.ops.samples import add_outliers, random_weight
from turnout.platforms.cpu_graph import find_tensors

__all__ = [
    "GATED_DELTA",
    "GatedDeltaSpec",
    "GatedDeltaState",
    "GatedDeltaWeights",
    "StateSequences",
    "check_arguments",
    "filled_output",
    "sample_batch",
]

_SAMPLE_CONTEXT = 1024  # tokens in each sequence of a decode sample
# A check keeps several copies of the state, which has megabytes for each sequence. So all but this
# many sequences of an awkward decode are padding.
_MAX_AWKWARD_DECODES = 20
_GATE_ALIGNMENT = 8  # a layer pads `b` and `a` to a multiple of this many heads
_SPARE_SLOTS = 2  # that no sequence has. Padding names the first.


def filled_output(
    spec: GatedDeltaSpec, tokens: int, value: float, device: torch.device
) -> Activations:
    """Returns an `out` in which every value, or every code and scale, is `value`."""
    return full_output((tokens, spec.output_size), value, spec.output_format, spec.dtype, device)


def _complete(spec: GatedDeltaSpec, plain: Function) -> Function:
    """Returns `plain`, followed by quantization in PyTorch."""

    def gated_delta(qkv: torch.Tensor, *arguments: Any) -> None:
        *others, seqs, out = arguments
        values = qkv.new_empty(len(qkv), spec.output_size)
        plain(qkv, *others, seqs, values)
        write_output(out, values, spec.output_format, seqs.seq_lens, seqs.cu_seqlens)

    return gated_delta


def sample_batch(
    spec: GatedDeltaSpec, query_lens: list[int], seq_lens: list[int], device: torch.device
) -> tuple[Any, ...]:
    """Returns random arguments for sequences of these lengths, in scattered slots of the state.

    The projections are views of one tensor, as in a model. Queries and keys have a positive mean,
    so that no output is nearly zero, which the norm would turn into noise.
    """
    tokens = sum(query_lens)
    gate_size = ceil_div(spec.value_heads, _GATE_ALIGNMENT) * _GATE_ALIGNMENT
    sizes = [spec.channels, spec.output_size, gate_size, gate_size]
    projected = torch.randn(tokens, sum(sizes), dtype=spec.dtype, device=device)
    qkv, z, *gates = projected.split(sizes, dim=1)
    b, a = (gate[:, : spec.value_heads] for gate in gates)
    qkv[:, : 2 * spec.key_size] += 1

    num_live = sum(seq_len > 0 for seq_len in seq_lens)
    spare_slot, *free_slots = torch.randperm(num_live + _SPARE_SLOTS).tolist()
    slots = [free_slots.pop() if seq_len else spare_slot for seq_len in seq_lens]
    as_int32: dict[str, Any] = dict(dtype=torch.int32, device=device)
    seqs = StateSequences(
        slots=torch.tensor(slots, **as_int32),
        seq_lens=torch.tensor(seq_lens, **as_int32),
        cu_seqlens=torch.tensor([0, *itertools.accumulate(query_lens)], **as_int32),
        host_seq_lens=seq_lens,
        host_query_lens=query_lens,
    )

    state = _sample_state(spec, num_live + _SPARE_SLOTS, device)
    out = filled_output(spec, tokens, torch.nan, device)
    return qkv, z, b, a, _sample_weights(spec, device), state, seqs, out


def _sample_weights(spec: GatedDeltaSpec, device: torch.device) -> GatedDeltaWeights:
    """Returns random weights. The first head remembers hundreds of tokens, and the last one."""
    conv = torch.empty(spec.channels, spec.conv_kernel_size, dtype=spec.dtype, device=device)
    return GatedDeltaWeights(
        conv=conv.normal_(0.3, 0.3),
        a_log=torch.linspace(-6, 1, spec.value_heads, device=device),
        dt_bias=torch.empty(spec.value_heads, device=device).uniform_(-1, 1),
        norm=torch.empty(spec.value_dim, device=device).uniform_(0.5, 1.5),
    )


def _sample_state(spec: GatedDeltaSpec, num_slots: int, device: torch.device) -> GatedDeltaState:
    conv = torch.empty(num_slots, *spec.conv_state_shape, dtype=spec.dtype, device=device)
    recurrent = torch.empty(num_slots, *spec.recurrent_state_shape, device=device)
    return GatedDeltaState(
        conv=random_weight(conv, lambda values: values.normal_(0.5, 1)),
        recurrent=random_weight(recurrent, lambda values: values.normal_(0, 0.1)),
    )


def _sample(spec: GatedDeltaSpec, tokens: int, device: torch.device) -> tuple[Any, ...]:
    if spec.decode:
        return sample_batch(spec, [1] * tokens, [_SAMPLE_CONTEXT] * tokens, device)
    return sample_batch(spec, [tokens], [tokens], device)


def _awkward(spec: GatedDeltaSpec, tokens: int, device: torch.device) -> tuple[Any, ...]:
    """Returns arguments with ragged lengths, a graph's padding and NaN where nothing may look."""
    if spec.decode:
        query_lens = [1] * tokens
        seq_lens = _awkward_decode_lengths(tokens)
    else:
        query_lens, seq_lens = _awkward_prefill_lengths(tokens)
    qkv, z, b, a, weights, state, seqs, out = sample_batch(spec, query_lens, seq_lens, device)
    add_outliers(qkv[:, 2 * spec.key_size :])
    if spec.dtype != torch.float16 and spec.value_heads > 1:  # a head whose values are tiny
        weights.conv[-spec.value_dim :] *= 1e-4
        state.recurrent[:, -1] *= 1e-4
        z[:, -spec.value_dim :] *= 128  # so that its errors show beside the other heads
    if spec.decode:  # A mixed step gives its decodes the first tokens of its output.
        out = first_tokens(filled_output(spec, tokens + 3, torch.nan, device), tokens)
    else:
        for tensor in find_tensors(first_tokens(out, query_lens[0])):
            tensor.fill_(1)  # the rows of padding, which must stay as they are
        # Equal keys with beta near 1 make the powers of a chunk's triangular system huge.
        repeated = slice(tokens - min(tokens // 3, 100), tokens)
        qkv[repeated, : 2 * spec.key_size] = qkv[-1, : 2 * spec.key_size].clone()
        b[repeated] += 6

    for slot, seq_len, query_len in zip(seqs.slots.tolist(), seq_lens, query_lens, strict=True):
        start = seq_len - query_len
        if seq_len and start < spec.conv_kernel_size:
            state.conv[slot, start:] = torch.nan
        if seq_len and start == 0:
            state.recurrent[slot] = torch.nan
    return qkv, z, b, a, weights, state, seqs, out


def _awkward_decode_lengths(tokens: int) -> list[int]:
    """Returns lengths that start a sequence, pad, and end in each row of the ring."""
    lengths = itertools.cycle((4099, 1, 0, 2, 130, 3, 16, 301))
    num_first = min(tokens, _MAX_AWKWARD_DECODES // 2)
    num_last = min(tokens - num_first, _MAX_AWKWARD_DECODES // 2)
    padding = [0] * (tokens - num_first - num_last)
    return [*itertools.islice(lengths, num_first), *padding, *itertools.islice(lengths, num_last)]


def _awkward_prefill_lengths(tokens: int) -> tuple[list[int], list[int]]:
    """Returns query and sequence lengths for some prompts, between two sequences of padding."""
    query_lens: list[int] = []
    cached_lens = []
    for query_len, cached_len in ((2, 0), (1, 302), (19, 1), (65, 0)):
        if sum(query_lens) + query_len < tokens:
            query_lens.append(query_len)
            cached_lens.append(cached_len)
    remaining = tokens - sum(query_lens)
    padding = min(remaining - 1, 3)
    query_lens.append(remaining - padding)
    cached_lens.append(37)
    seq_lens = [queries + cached for queries, cached in zip(query_lens, cached_lens, strict=True)]
    return [padding, *query_lens, 0], [0, *seq_lens, 0]


def _cost(spec: GatedDeltaSpec, tokens: int) -> Cost:
    matrix_size = math.prod(spec.recurrent_state_shape)
    ring_bytes = math.prod(spec.conv_state_shape) * spec.dtype.itemsize
    matrix_bytes = matrix_size * torch.float32.itemsize
    # A decode reads and writes each sequence's matrices. The prefill sample only writes its own.
    state_bytes = tokens * (2 * matrix_bytes + ring_bytes) if spec.decode else matrix_bytes
    input_bytes = (spec.channels + spec.output_size + 2 * spec.value_heads) * spec.dtype.itemsize
    output_bytes = spec.output_size * (1 if spec.output_format else spec.dtype.itemsize)
    flops = 6 * tokens * matrix_size  # a product each with the key, the delta and the query
    return Cost(state_bytes + tokens * (input_bytes + output_bytes), flops)


GATED_DELTA = Op(
    name="gated_delta",
    spec=GatedDeltaSpec,
    reference=build_reference,
    reference_capturable=False,
    sample=_sample,
    awkward=_awkward,
    cost=_cost,
    expand_scales=lambda spec, scales: expand_scales(scales, spec.output_format, spec.output_size),
    fusions=("output_format",),
    complete=_complete,
)
