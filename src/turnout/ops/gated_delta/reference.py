"""Gated DeltaNet in plain PyTorch: a recurrent step for decoding, and chunks for prefill.

It computes in float32, and rounds to the spec's dtype where transformers does.
"""

from typing import NamedTuple

import torch
from torch.nn.functional import pad, silu, softplus

from turnout.dispatch.op import Function
from turnout.ops.gated_delta.arguments import (
    L2_NORM_EPS,
    MIN_LOG_DECAY,
    GatedDeltaSpec,
    GatedDeltaState,
    GatedDeltaWeights,
    StateSequences,
)
from turnout.platforms.device import Device

_CHUNK_SIZE = 64
# These two bound the memory of the intermediate results.
_TOKENS_AT_ONCE = 1024
_DECODES_AT_ONCE = 32


class _Tokens(NamedTuple):
    """The delta rule's inputs in float32, each [tokens, value_heads, size]."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    beta: torch.Tensor  # of size 1
    log_decay: torch.Tensor  # of size 1


def build_reference(spec: GatedDeltaSpec, device: Device) -> Function:
    """Returns the op for `spec`. It reads the lengths on the host."""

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
        delta_rule = _recurrent_step if spec.decode else _chunked_scan
        for rows, slots, starts in (_decode_parts if spec.decode else _prefill_parts)(seqs):
            inputs = qkv[rows].unflatten(0, (len(slots), -1))
            convolved = _convolve(inputs, weights.conv, state.conv, slots, starts)
            tokens = _split_heads(spec, convolved.flatten(0, 1), b[rows], a[rows], weights)

            matrices = state.recurrent[slots].masked_fill_(starts[:, None, None, None] == 0, 0)
            result, state.recurrent[slots] = delta_rule(tokens, matrices)
            out[rows] = _gated_norm(spec, result, z[rows], weights.norm)

    return gated_delta


class _Part(NamedTuple):
    """Rows that are computed together: the same number of tokens from each of some sequences."""

    rows: torch.Tensor | slice
    slots: torch.Tensor  # [sequences]
    starts: torch.Tensor  # [sequences]: the position of each one's first row


def _decode_parts(seqs: StateSequences) -> list[_Part]:
    """Returns the sequences that are not padding, a few in each part."""
    live = [row for row, seq_len in enumerate(seqs.host_seq_lens) if seq_len]
    groups = torch.tensor(live, device=seqs.slots.device).split(_DECODES_AT_ONCE) if live else ()
    return [_Part(rows, seqs.slots[rows].long(), seqs.seq_lens[rows].long() - 1) for rows in groups]


def _prefill_parts(seqs: StateSequences) -> list[_Part]:
    """Returns each sequence that is not padding, in as many parts as its length needs."""
    parts = []
    end_row = 0
    lengths = zip(seqs.host_seq_lens, seqs.host_query_lens, strict=True)
    for index, (seq_len, query_len) in enumerate(lengths):
        end_row += query_len
        if not seq_len:
            continue
        slot = seqs.slots[index : index + 1].long()
        for row in range(end_row - query_len, end_row, _TOKENS_AT_ONCE):
            rows = slice(row, min(row + _TOKENS_AT_ONCE, end_row))
            parts.append(_Part(rows, slot, torch.full_like(slot, seq_len - end_row + row)))
    return parts


def _convolve(
    inputs: torch.Tensor,
    weight: torch.Tensor,
    ring: torch.Tensor,
    slots: torch.Tensor,
    starts: torch.Tensor,
) -> torch.Tensor:
    """Returns the causal convolution and SiLU of inputs [sequences, tokens, channels].

    The earlier inputs come from the ring, and the latest go into it.
    """
    count = inputs.shape[1]
    taps = weight.shape[1]
    earlier = starts[:, None] + torch.arange(1 - taps, 0, device=inputs.device)
    history = ring[slots[:, None], earlier % taps].masked_fill_(earlier[:, :, None] < 0, 0)
    first_kept = max(count - taps, 0)
    latest = starts[:, None] + torch.arange(first_kept, count, device=inputs.device)
    ring[slots[:, None], latest % taps] = inputs[:, first_kept:]

    window = torch.cat([history, inputs], dim=1).float()
    total = torch.zeros_like(inputs, dtype=torch.float32)
    for tap in range(taps):
        total.addcmul_(window[:, tap : tap + count], weight[:, tap].float())
    return silu(total.to(inputs.dtype))


def _split_heads(
    spec: GatedDeltaSpec,
    convolved: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
    weights: GatedDeltaWeights,
) -> _Tokens:
    """Returns each value head's normalized query and key, its value and its gates."""

    def normalized_heads(x: torch.Tensor) -> torch.Tensor:
        heads = x.unflatten(1, (spec.key_heads, spec.key_dim))
        heads = heads * (heads.square().sum(2, keepdim=True) + L2_NORM_EPS).rsqrt()
        return torch.repeat_interleave(heads, spec.value_heads // spec.key_heads, dim=1)

    q, k, v = convolved.float().split([spec.key_size, spec.key_size, spec.output_size], dim=1)
    log_decay = -weights.a_log.exp() * softplus(a.float() + weights.dt_bias)
    return _Tokens(
        q=normalized_heads(q) * spec.key_dim**-0.5,
        k=normalized_heads(k),
        v=v.unflatten(1, (spec.value_heads, spec.value_dim)),
        beta=b.sigmoid().float()[:, :, None],
        log_decay=log_decay[:, :, None],
    )


def _recurrent_step(tokens: _Tokens, matrices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the outputs and the new matrices of sequences that have one token each."""
    matrices = matrices * tokens.log_decay.exp()[:, :, None]
    recalled = (tokens.k[:, :, None] @ matrices).squeeze(2)
    delta = tokens.beta * (tokens.v - recalled)
    matrices.addcmul_(tokens.k[:, :, :, None], delta[:, :, None])
    return (tokens.q[:, :, None] @ matrices).squeeze(2), matrices


def _chunked_scan(tokens: _Tokens, matrices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the outputs and the new matrices of one sequence.

    Within a chunk, each token's delta depends linearly on the deltas before it. One triangular
    solve therefore gives them all, as a function of the matrix at the chunk's start.
    """
    count = len(tokens.q)
    chunk_size = min(count, _CHUNK_SIZE)

    def in_chunks(x: torch.Tensor) -> torch.Tensor:
        """Returns [chunks, heads, chunk_size, size]. Tokens of zeros leave the matrix as it is."""
        padded = pad(x, (0, 0, 0, 0, 0, -count % chunk_size))
        return torch.unflatten(padded, 0, (-1, chunk_size)).transpose(1, 2)

    q, k, v, beta, log_decay = map(in_chunks, tokens)
    log_decay = log_decay.clamp(min=MIN_LOG_DECAY).cumsum(2)  # since the chunk's start
    is_later = torch.ones(chunk_size, chunk_size, dtype=torch.bool, device=q.device).triu(1)
    pair_decay = (log_decay - log_decay.mT).masked_fill_(is_later, -torch.inf).exp_()
    decay = log_decay.exp()

    system = beta * (k @ k.mT) * pair_decay
    right_sides = beta * torch.cat([v, k * decay], dim=3)
    solved = torch.linalg.solve_triangular(system, right_sides, upper=False, unitriangular=True)
    u, w = solved.split([v.shape[3], k.shape[3]], dim=3)

    scores = (q @ k.mT) * pair_decay
    decayed_q = q * decay
    decayed_k = k.mT * pair_decay[:, :, -1:]
    matrix = matrices[0]
    outputs = []
    for chunk in range(len(q)):
        delta = torch.baddbmm(u[chunk], w[chunk], matrix, alpha=-1)
        outputs.append(torch.baddbmm(scores[chunk] @ delta, decayed_q[chunk], matrix))
        matrix = torch.baddbmm(matrix * decay[chunk, :, -1:], decayed_k[chunk], delta)
    return torch.cat(outputs, dim=1).transpose(0, 1)[:count], matrix[None]


def _gated_norm(
    spec: GatedDeltaSpec, x: torch.Tensor, z: torch.Tensor, weight: torch.Tensor
) -> torch.Tensor:
    """Returns the RMSNorm of each head of x [tokens, value_heads, value_dim], times SiLU(z)."""
    x = x.to(z.dtype).float()
    normalized = x * (x.square().mean(2, keepdim=True) + spec.norm_eps).rsqrt() * weight
    return (normalized.flatten(1) * silu(z.float())).to(z.dtype)
