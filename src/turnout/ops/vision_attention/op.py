"""The attention op of the towers: its spec, reference and samples.

`vision_attention(q, k, v, lengths)` returns attention within each run of `lengths` rows, with no
mask.

q, k, v and the result are [patches, heads, head_dim]. `lengths` is on the host, and adds up to the
patches.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from turnout.dispatch.op import Cost, Function, Op
from turnout.ops.samples import add_outliers
from turnout.platforms.device import Device

_SCORES_AT_ONCE = 1 << 25
_CUTS = (12, 0, 1, 28)  # rows that awkward arguments split off each run in turn


@dataclass(frozen=True, kw_only=True)
class VisionAttentionSpec:
    """The shapes of one attention layer of a tower."""

    dtype: torch.dtype
    heads: int
    head_dim: int
    window: int | None = None  # the longest run; None for any


def _reference(spec: VisionAttentionSpec, device: Device) -> Function:
    def attention(
        q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, lengths: Sequence[int]
    ) -> torch.Tensor:
        split_qkv = [tensor.float().split(list(lengths)) for tensor in (q, k, v)]
        results = []
        for queries, keys, values in zip(*split_qkv, strict=True):
            chunk_size = max(_SCORES_AT_ONCE // (spec.heads * len(keys)), 1)
            for chunk in queries.split(chunk_size):
                scores = torch.einsum("qhd,khd->hqk", chunk, keys) * spec.head_dim**-0.5
                results.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).to(q.dtype))
        return torch.cat(results)

    return attention


def _runs(spec: VisionAttentionSpec, tokens: int) -> list[int]:
    """Returns the lengths of the fewest runs that hold the tokens."""
    longest = spec.window or max(tokens, 1)
    return [min(longest, tokens - start) for start in range(0, tokens, longest)]


def _sample(spec: VisionAttentionSpec, tokens: int, device: torch.device) -> tuple[Any, ...]:
    qkv = torch.randn(tokens, 3, spec.heads, spec.head_dim, dtype=spec.dtype, device=device)
    return *qkv.unbind(1), _runs(spec, tokens)


def _awkward(spec: VisionAttentionSpec, tokens: int, device: torch.device) -> tuple[Any, ...]:
    """Returns arguments with outliers, and with runs of uneven lengths."""
    q, k, v, runs = _sample(spec, tokens, device)
    add_outliers(q)
    lengths = []
    for run, cut in zip(runs, itertools.cycle(_CUTS)):
        lengths += [run - cut, cut] if 0 < cut < run else [run]
    return q, k, v, lengths


def _cost(spec: VisionAttentionSpec, tokens: int) -> Cost:
    width = spec.heads * spec.head_dim
    pairs = sum(run * run for run in _runs(spec, tokens))
    return Cost(4 * tokens * width * spec.dtype.itemsize, 4 * pairs * width)


VISION_ATTENTION = Op(
    name="vision_attention",
    spec=VisionAttentionSpec,
    reference=_reference,
    sample=_sample,
    awkward=_awkward,
    cost=_cost,
)
