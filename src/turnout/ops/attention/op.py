"""The paged attention op: its spec, reference and samples.

`attention(q, key_cache, value_cache, sequences, out, sinks=None)` writes each query's attention
into `out`.

q and out are [tokens, heads, head_dim], and `cache.py` describes the caches. The queries are the
last tokens of their sequences, whose keys and values are all in the cache already. Slots that no
query may see can hold anything, NaN included, and so can their scales. A head's sink is one more
score in each softmax, with no value.

With an `output_gate`, q is [tokens, heads, 2 * head_dim]. The second half of each head is its gate,
whose sigmoid multiplies the head's result.

With an `output_format`, `out` is `QuantizedActivations` of [tokens, heads * head_dim]. They may be
the first tokens of a larger batch, so the groups of their scales may have any stride.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from turnout.dispatch.op import Cost, Function, Op
from turnout.ops.attention.cache import (
    FP8,
    Cache,
    QuantizedCache,
    check_caches,
    head_bytes,
    read_blocks,
    unpack,
)
from turnout.ops.launch import ceil_div, check_optional, check_tensor
from turnout.ops.quantize.format import (
    FP8_GROUP_SIZE,
    FP8_GROUPS,
    ActivationFormat,
    Activations,
    expand_scales,
)
from turnout.ops.quantize.output import check_output, first_tokens, full_output, write_output
from turnout.ops.samples import add_outliers, random_weight
from turnout.platforms.cpu_graph import find_tensors
from turnout.platforms.device import Device

SAMPLE_CONTEXT = 1024  # tokens in each sequence of a decode sample
_SCORES_AT_ONCE = 1 << 25
_CODE_DEVIATION = 112  # in a sample of an FP8 cache
_NAN_CODE = 0x7F


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """The shapes and features of one attention layer, in one phase."""

    dtype: torch.dtype
    heads: int
    kv_heads: int
    head_dim: int
    block_size: int
    decode: bool = False  # every sequence has one query
    window: int | None = None  # a query sees this many tokens, itself included
    sinks: bool = False
    cache_dtype: torch.dtype | None = None  # if it is not `dtype`
    output_format: ActivationFormat | None = None  # fusion: `out` is quantized to it
    output_gate: bool = False  # fusion: a gate follows each head of q

    def __post_init__(self) -> None:
        if self.output_format and not self.can_quantize_to(self.output_format):
            raise ValueError(
                f"attention with {self.heads} heads of {self.head_dim} over {self.kv_heads} KV "
                f"heads cannot quantize its output to {self.output_format}"
            )

    @property
    def q_width(self) -> int:
        """The size of a head of q, with its gate if it has one."""
        return 2 * self.head_dim if self.output_gate else self.head_dim

    @property
    def output_size(self) -> int:
        """The number of values that attention gives for each token."""
        return self.heads * self.head_dim

    def can_quantize_to(self, output_format: ActivationFormat | None) -> bool:
        """Returns whether attention with these heads can quantize its output to a format.

        Each group must be one head, or two that share a KV head, because no tile of a kernel has
        more of a token than the heads of one KV head.
        """
        has_pairs = self.heads // self.kv_heads % 2 == 0
        head_dims = (FP8_GROUP_SIZE, FP8_GROUP_SIZE // 2) if has_pairs else (FP8_GROUP_SIZE,)
        return output_format == FP8_GROUPS and self.head_dim in head_dims


class PagedSequences(NamedTuple):
    """The sequences of a batch, and their blocks in the KV cache.

    All tensors are int32. A sequence of length 0 is padding, whose rows of `out` only a decode may
    change.
    """

    block_table: torch.Tensor  # [sequences, width]
    seq_lens: torch.Tensor  # [sequences], the queries included
    cu_seqlens: torch.Tensor  # [sequences + 1]: where each sequence's queries begin
    # The same lengths on the host. A kernel that reads them cannot be captured in a graph.
    host_seq_lens: Sequence[int] = ()
    host_query_lens: Sequence[int] = ()


def check_arguments(
    spec: AttentionSpec,
    q: torch.Tensor,
    key_cache: Cache,
    value_cache: Cache,
    seqs: PagedSequences,
    out: Activations,
    sinks: torch.Tensor | None,
) -> int:
    """Checks the tensors for a kernel that reads by address. Returns the number of sequences."""
    num_seqs, max_blocks = seqs.block_table.shape
    tokens = num_seqs if spec.decode else q.shape[0]
    check_tensor("q", q, spec.dtype, tokens, spec.heads, spec.q_width, contiguous_dims=2)
    check_output(out, spec.output_format, spec.dtype, tokens, spec.heads, spec.head_dim)
    block_shape = (spec.kv_heads, spec.block_size, spec.head_dim)
    check_caches(key_cache, value_cache, spec.cache_dtype or spec.dtype, block_shape)
    check_tensor("block_table", seqs.block_table, torch.int32, num_seqs, max_blocks)
    check_tensor("seq_lens", seqs.seq_lens, torch.int32, num_seqs)
    check_tensor("cu_seqlens", seqs.cu_seqlens, torch.int32, num_seqs + 1)
    check_optional(spec.sinks, "sinks", sinks, spec.dtype, spec.heads)
    return num_seqs


def filled_output(
    spec: AttentionSpec, tokens: int, value: float, device: torch.device
) -> Activations:
    """Returns an `out` in which every value, or every code and scale, is `value`."""
    shape = (tokens, spec.heads, spec.head_dim)
    return full_output(shape, value, spec.output_format, spec.dtype, device)


# Attention over one sequence's gathered keys. It takes q [kv_heads, group, queries, head_dim];
# k and v [kv_heads, keys, head_dim]; visible [queries, keys], or None for all; and sinks
# [kv_heads, group, 1, 1] or None.
Dense = Callable[
    [torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor | None],
    torch.Tensor,
]


def by_sequence(spec: AttentionSpec, dense: Dense) -> Function:
    """Returns paged attention that gathers each sequence's blocks and calls `dense` on them.

    Queries go in chunks, which bounds the memory of the scores.
    """

    def first_key(query: int) -> int:
        return max(query + 1 - spec.window, 0) if spec.window else 0

    def attention(
        q: torch.Tensor,
        key_cache: Cache,
        value_cache: Cache,
        seqs: PagedSequences,
        out: torch.Tensor,
        sinks: torch.Tensor | None = None,
    ) -> None:
        grouped_sinks = None if sinks is None else sinks.view(spec.kv_heads, -1, 1, 1)
        sequences = zip(seqs.block_table, seqs.host_seq_lens, seqs.host_query_lens, strict=True)
        end_row = 0
        for table, seq_len, query_len in sequences:
            end_row += query_len
            if not seq_len:
                continue
            first_query = seq_len - query_len
            first_block = first_key(first_query) // spec.block_size
            blocks = table[first_block : ceil_div(seq_len, spec.block_size)]
            k = read_blocks(key_cache, blocks, spec.dtype)
            v = read_blocks(value_cache, blocks, spec.dtype)
            first_gathered = first_block * spec.block_size

            chunk_size = max(_SCORES_AT_ONCE // (spec.heads * k.shape[1]), 1)
            for start in range(first_query, seq_len, chunk_size):
                stop = min(start + chunk_size, seq_len)
                rows = slice(end_row - seq_len + start, end_row - seq_len + stop)
                keys = range(first_key(start), stop)
                visible = None
                if stop - start > 1:
                    visible = _visible(range(start, stop), keys, spec.window, q.device)
                seen = slice(keys.start - first_gathered, keys.stop - first_gathered)
                grouped_q = q[rows].transpose(0, 1).unflatten(0, (spec.kv_heads, -1))
                result = dense(grouped_q, k[:, seen], v[:, seen], visible, grouped_sinks)
                out[rows] = result.flatten(0, 1).transpose(0, 1)

    return attention


def _visible(queries: range, keys: range, window: int | None, device: torch.device) -> torch.Tensor:
    """Returns the causal mask [queries, keys] for these positions, within the window."""
    query_positions = torch.arange(queries.start, queries.stop, device=device)
    key_positions = torch.arange(keys.start, keys.stop, device=device)
    distance = query_positions[:, None] - key_positions
    return (distance >= 0) & (distance < window) if window else distance >= 0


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


def _complete(spec: AttentionSpec, plain: Function) -> Function:
    """Returns `plain`, followed by the gate and the quantization in PyTorch.

    Rows of padding stay as they are.
    """

    def attention(
        q: torch.Tensor,
        key_cache: Cache,
        value_cache: Cache,
        seqs: PagedSequences,
        out: Activations,
        sinks: torch.Tensor | None = None,
    ) -> None:
        queries = q[..., : spec.head_dim].contiguous() if spec.output_gate else q
        values = q.new_empty(queries.shape)
        plain(queries, key_cache, value_cache, seqs, values, sinks)
        if spec.output_gate:
            values *= q[..., spec.head_dim :].float().sigmoid()
        write_output(out, values, spec.output_format, seqs.seq_lens, seqs.cu_seqlens)

    return attention


def sample_batch(
    spec: AttentionSpec, query_lens: list[int], seq_lens: list[int], device: torch.device
) -> tuple[Any, ...]:
    """Returns random arguments for sequences of these lengths, in scattered blocks of the cache."""
    q_size = spec.heads * spec.q_width
    qkv_shape = (sum(query_lens), q_size + 2 * spec.kv_heads * spec.head_dim)
    qkv = torch.randn(qkv_shape, dtype=spec.dtype, device=device)
    q = qkv[:, :q_size].unflatten(1, (spec.heads, spec.q_width))

    block_counts = [ceil_div(seq_len, spec.block_size) for seq_len in seq_lens]
    blocks = 1 + torch.randperm(sum(block_counts), dtype=torch.int32, device=device)
    tables = list(blocks.split(block_counts))
    seqs = PagedSequences(
        block_table=torch.nn.utils.rnn.pad_sequence(tables, batch_first=True),
        seq_lens=blocks.new_tensor(seq_lens),
        cu_seqlens=blocks.new_tensor([0, *itertools.accumulate(query_lens)]),
        host_seq_lens=seq_lens,
        host_query_lens=query_lens,
    )

    key_cache = _sample_cache(spec, 1 + sum(block_counts), device)
    value_cache = _sample_cache(spec, 1 + sum(block_counts), device)
    out = filled_output(spec, len(q), torch.nan, device)
    sinks = [q.new_empty(spec.heads).normal_(2, 2)] if spec.sinks else []
    return q, key_cache, value_cache, seqs, out, *sinks


def _sample_cache(spec: AttentionSpec, num_blocks: int, device: torch.device) -> Cache:
    """Returns a cache of random values. If they are quantized, all their scales differ."""
    shape = (num_blocks, spec.kv_heads, spec.block_size, spec.head_dim)
    if spec.cache_dtype is None:
        return torch.empty(shape, dtype=spec.dtype, device=device).normal_()

    def draw(codes: torch.Tensor) -> None:
        values = torch.randn(codes.shape, device=device).clamp(-4, 4) * _CODE_DEVIATION
        codes.copy_(values.to(FP8).view(torch.uint8))

    codes = random_weight(torch.empty(shape, dtype=torch.uint8, device=device), draw)
    scales = torch.empty(shape[:3], device=device).uniform_(0.3, 1.5) / _CODE_DEVIATION
    return QuantizedCache(codes.view(FP8), scales)


def _sample(spec: AttentionSpec, tokens: int, device: torch.device) -> tuple[Any, ...]:
    if spec.decode:
        return sample_batch(spec, [1] * tokens, [SAMPLE_CONTEXT] * tokens, device)
    return sample_batch(spec, [tokens], [tokens], device)


def _awkward(spec: AttentionSpec, tokens: int, device: torch.device) -> tuple[Any, ...]:
    """Returns arguments with ragged lengths, a graph's padding and NaN where no query looks."""
    if spec.decode:
        query_lens = [1] * tokens
        short_lens = itertools.cycle((1, 17, 0, 131, 16, 67, 300))
        seq_lens = [4099, *itertools.islice(short_lens, tokens - 1)]  # kernels split the first
    else:
        query_lens, seq_lens = _awkward_prefill_lengths(tokens)
    arguments = sample_batch(spec, query_lens, seq_lens, device)
    q, key_cache, value_cache, seqs, out, *sinks = arguments
    if spec.decode:  # A mixed step gives its decodes the first tokens of its output.
        out = first_tokens(filled_output(spec, tokens + 3, torch.nan, device), tokens)
    else:
        for tensor in find_tensors(first_tokens(out, query_lens[0])):
            tensor.fill_(1)  # the rows of padding, which must stay as they are
    add_outliers(q)

    positions = torch.arange(seqs.block_table.shape[1] * spec.block_size, device=device)
    oldest_seen = seqs.seq_lens - seqs.cu_seqlens.diff() + 1 - (spec.window or len(positions))
    unseen = (positions >= seqs.seq_lens[:, None]) | (positions < oldest_seen[:, None])
    sequence, position = torch.where(unseen)
    blocks = seqs.block_table[sequence, position // spec.block_size]
    for cache in (key_cache, value_cache):
        data, scales = unpack(cache)
        data[blocks, :, position % spec.block_size] = torch.nan if scales is None else _NAN_CODE
        if scales is not None:
            scales[blocks, :, position % spec.block_size] = torch.nan
    return q, key_cache, value_cache, seqs, out, *sinks


def _awkward_prefill_lengths(tokens: int) -> tuple[list[int], list[int]]:
    """Returns query and sequence lengths for some prompts, between two sequences of padding."""
    query_lens = []
    if tokens > 20:
        query_lens += [1, 19]
    if tokens > 85:
        query_lens.append(65)  # which leaves one query in its last tile
    remaining = tokens - sum(query_lens)
    padding = min(remaining - 1, 3)
    query_lens.append(remaining - padding)
    cached_lens = (301, 37, 0, 0)
    seq_lens = [queries + cached for queries, cached in zip(query_lens, cached_lens, strict=False)]
    return [padding, *query_lens, 0], [0, *seq_lens, 0]


def _cost(spec: AttentionSpec, tokens: int) -> Cost:
    lengths = [SAMPLE_CONTEXT] * tokens if spec.decode else range(1, tokens + 1)
    scores = sum(min(length, spec.window or length) for length in lengths)
    keys_read = scores if spec.decode else tokens
    query_bytes = tokens * spec.heads * spec.q_width * spec.dtype.itemsize
    key_bytes = (
        keys_read * spec.kv_heads * head_bytes(spec.head_dim, spec.cache_dtype or spec.dtype)
    )
    output_bytes = tokens * spec.output_size * (1 if spec.output_format else spec.dtype.itemsize)
    bytes_moved = query_bytes + 2 * key_bytes + output_bytes  # the values are as large as the keys
    flops = 4 * scores * spec.heads * spec.head_dim
    return Cost(bytes_moved, flops)


ATTENTION = Op(
    name="attention",
    spec=AttentionSpec,
    reference=_reference,
    reference_capturable=False,
    sample=_sample,
    awkward=_awkward,
    cost=_cost,
    expand_scales=lambda spec, scales: expand_scales(scales, spec.output_format, spec.output_size),
    fusions=("output_format", "output_gate"),
    complete=_complete,
)
