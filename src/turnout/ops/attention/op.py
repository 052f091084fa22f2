"""`attention(q, key_cache, value_cache, sequences, out, sinks=None)` writes each query's attention into `out`.

q and out are [tokens, heads, head_dim], and the caches are [blocks, kv_heads, block_size, head_dim]. The queries
are the last tokens of their sequences, whose keys and values are all in the cache already. Slots that no query
may see can hold anything, NaN included. A head's sink is one more score in each softmax, with no value.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from turnout.dispatch.op import Cost, Function, Op
from turnout.ops.launch import ceil_div, expect, expect_if
from turnout.ops.samples import add_outliers
from turnout.platforms.device import Device

SAMPLE_CONTEXT = 1024  # tokens in each sequence of a decode sample
_SCORES_AT_ONCE = 1 << 25


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    dtype: torch.dtype
    heads: int
    kv_heads: int
    head_dim: int
    block_size: int
    decode: bool = False  # every sequence has one query
    window: int | None = None  # a query sees this many tokens, itself included
    sinks: bool = False


class PagedSequences(NamedTuple):
    """All tensors are int32. A sequence of length 0 is padding, whose rows of `out` only a decode may change."""

    block_table: torch.Tensor  # [sequences, width]
    seq_lens: torch.Tensor  # [sequences], the queries included
    cu_seqlens: torch.Tensor  # [sequences + 1]: where each sequence's queries begin
    # The same lengths on the host. A kernel that reads them cannot be captured in a graph.
    host_seq_lens: Sequence[int] = ()
    host_query_lens: Sequence[int] = ()


def check_arguments(
    spec: AttentionSpec,
    q: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    seqs: PagedSequences,
    out: torch.Tensor,
    sinks: torch.Tensor | None,
) -> int:
    """For kernels that read the lengths on the device. Returns the number of sequences."""
    count, width = seqs.block_table.shape
    tokens = count if spec.decode else q.shape[0]
    expect("q", q, spec.dtype, tokens, spec.heads, spec.head_dim, dense=2)
    expect("out", out, spec.dtype, tokens, spec.heads, spec.head_dim, dense=3)
    shape = (key_cache.shape[0], spec.kv_heads, spec.block_size, spec.head_dim)
    expect("key_cache", key_cache, spec.dtype, *shape, dense=4)
    expect("value_cache", value_cache, spec.dtype, *shape, dense=4)
    expect("block_table", seqs.block_table, torch.int32, count, width)
    expect("seq_lens", seqs.seq_lens, torch.int32, count)
    expect("cu_seqlens", seqs.cu_seqlens, torch.int32, count + 1)
    expect_if(spec.sinks, "sinks", sinks, spec.dtype, spec.heads)
    return count


# q [kv_heads, group, queries, head_dim]; k and v [kv_heads, keys, head_dim]; visible [queries, keys], None for all;
# sinks [kv_heads, group, 1, 1] or None.
Dense = Callable[
    [torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor | None],
    torch.Tensor,
]


def by_sequence(spec: AttentionSpec, dense: Dense) -> Function:
    """Paged attention out of dense attention: gather each sequence, and take its queries a bounded piece at a time."""

    def first_key(query: int) -> int:
        return max(query + 1 - spec.window, 0) if spec.window else 0

    def attention(
        q: torch.Tensor,
        key_cache: torch.Tensor,
        value_cache: torch.Tensor,
        seqs: PagedSequences,
        out: torch.Tensor,
        sinks: torch.Tensor | None = None,
    ) -> None:
        end, by_group = 0, None if sinks is None else sinks.view(spec.kv_heads, -1, 1, 1)
        for table, length, count in zip(
            seqs.block_table, seqs.host_seq_lens, seqs.host_query_lens, strict=True
        ):
            end += count
            if not length:
                continue
            skipped = first_key(length - count) // spec.block_size
            blocks, origin = (
                table[skipped : ceil_div(length, spec.block_size)],
                skipped * spec.block_size,
            )
            k, v = (
                cache.transpose(0, 1)[:, blocks].flatten(1, 2) for cache in (key_cache, value_cache)
            )
            piece = max(_SCORES_AT_ONCE // (spec.heads * k.shape[1]), 1)
            for start in range(length - count, length, piece):
                stop = min(start + piece, length)
                rows, keys = (
                    slice(end - length + start, end - length + stop),
                    range(first_key(start), stop),
                )
                visible = (
                    _visible(range(start, stop), keys, spec.window, q.device)
                    if stop - start > 1
                    else None
                )
                seen = slice(keys.start - origin, keys.stop - origin)
                grouped = q[rows].transpose(0, 1).unflatten(0, (spec.kv_heads, -1))
                out[rows] = (
                    dense(grouped, k[:, seen], v[:, seen], visible, by_group)
                    .flatten(0, 1)
                    .transpose(0, 1)
                )

    return attention


def _visible(queries: range, keys: range, window: int | None, device: torch.device) -> torch.Tensor:
    query, key = (torch.arange(each.start, each.stop, device=device) for each in (queries, keys))
    age = query[:, None] - key
    return (age >= 0) & (age < window) if window else age >= 0


def _reference(spec: AttentionSpec, device: Device) -> Function:
    def dense(
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        visible: torch.Tensor | None,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        scores = torch.einsum("hgqd,hkd->hgqk", q.float(), k.float()) * spec.head_dim**-0.5
        if visible is not None:
            scores.masked_fill_(~visible, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float().expand(*scores.shape[:3], 1)], dim=-1)
        return torch.einsum("hgqk,hkd->hgqd", scores.softmax(-1)[..., : k.shape[1]], v.float())

    return by_sequence(spec, dense)


def sample_batch(
    spec: AttentionSpec, query_lens: list[int], seq_lens: list[int], device: torch.device
) -> tuple[Any, ...]:
    """Random arguments for sequences of the given lengths, with their blocks scattered over the cache."""
    qkv = torch.randn(
        sum(query_lens),
        spec.heads + 2 * spec.kv_heads,
        spec.head_dim,
        dtype=spec.dtype,
        device=device,
    )
    widths = [ceil_div(length, spec.block_size) for length in seq_lens]
    shape = (1 + sum(widths), spec.kv_heads, spec.block_size, spec.head_dim)
    blocks = 1 + torch.randperm(sum(widths), dtype=torch.int32, device=device)
    sequences = PagedSequences(
        torch.nn.utils.rnn.pad_sequence(list(blocks.split(widths)), batch_first=True),
        blocks.new_tensor(seq_lens),
        blocks.new_tensor([0, *itertools.accumulate(query_lens)]),
        seq_lens,
        query_lens,
    )
    q = qkv[:, : spec.heads]
    arguments = (
        q,
        q.new_empty(shape).normal_(),
        q.new_empty(shape).normal_(),
        sequences,
        q.new_full(q.shape, torch.nan),
    )
    return (*arguments, q.new_empty(spec.heads).normal_(2, 2)) if spec.sinks else arguments


def _sample(spec: AttentionSpec, tokens: int, device: torch.device) -> tuple[Any, ...]:
    if spec.decode:
        return sample_batch(spec, [1] * tokens, [SAMPLE_CONTEXT] * tokens, device)
    return sample_batch(spec, [tokens], [tokens], device)


def _awkward(spec: AttentionSpec, tokens: int, device: torch.device) -> tuple[Any, ...]:
    """Ragged lengths, one sequence that is split, a graph's padding, and NaN in the slots that no query sees."""
    if spec.decode:
        query_lens = [1] * tokens
        seq_lens = [
            4099,
            *itertools.islice(itertools.cycle((1, 17, 0, 131, 16, 67, 300)), tokens - 1),
        ]
    else:
        short = (
            [1, 19, 65] if tokens > 85 else [1, 19] if tokens > 20 else []
        )  # 65 leaves one query in its last tile
        padding = min(tokens - sum(short) - 1, 3)
        real = [*short, tokens - sum(short) - padding]
        query_lens = [padding, *real, 0]
        seq_lens = [
            0,
            *(count + cached for count, cached in zip(real, (301, 37, 0, 0), strict=False)),
            0,
        ]
    q, key_cache, value_cache, seqs, *rest = sample_batch(spec, query_lens, seq_lens, device)
    if not spec.decode:
        rest[0][:padding] = 1
    add_outliers(q)
    places = torch.arange(seqs.block_table.shape[1] * spec.block_size, device=device)
    oldest = seqs.seq_lens - seqs.cu_seqlens.diff() + 1 - (spec.window or len(places))
    sequence, place = torch.where((places >= seqs.seq_lens[:, None]) | (places < oldest[:, None]))
    for cache in (key_cache, value_cache):
        cache[seqs.block_table[sequence, place // spec.block_size], :, place % spec.block_size] = (
            torch.nan
        )
    return q, key_cache, value_cache, seqs, *rest


def _cost(spec: AttentionSpec, tokens: int) -> Cost:
    lengths = [SAMPLE_CONTEXT] * tokens if spec.decode else range(1, tokens + 1)
    scores = sum(min(length, spec.window or length) for length in lengths)
    vectors = 2 * tokens * spec.heads + 2 * (scores if spec.decode else tokens) * spec.kv_heads
    return Cost(
        vectors * spec.head_dim * spec.dtype.itemsize, 4 * scores * spec.heads * spec.head_dim
    )


ATTENTION = Op(
    name="attention",
    spec=AttentionSpec,
    reference=_reference,
    reference_capturable=False,
    sample=_sample,
    awkward=_awkward,
    cost=_cost,
)
