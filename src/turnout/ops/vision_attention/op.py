"""`vision_attention(q, k, v, lengths)` returns attention within each run of `lengths` rows, with no mask.

q, k, v and the result are [patches, heads, head_dim].
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from turnout.dispatch.device import Device
from turnout.dispatch.op import Cost, Function, Op
from turnout.ops.samples import add_outliers

_SCORES_AT_ONCE = 1 << 25


@dataclass(frozen=True, kw_only=True)
class VisionAttentionSpec:
    dtype: torch.dtype
    heads: int
    head_dim: int


def _reference(spec: VisionAttentionSpec, device: Device) -> Function:
    def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, lengths: Sequence[int]) -> torch.Tensor:
        pieces = []
        for queries, keys, values in zip(*(each.float().split(list(lengths)) for each in (q, k, v)), strict=True):
            for piece in queries.split(max(_SCORES_AT_ONCE // (spec.heads * len(keys)), 1)):
                scores = torch.einsum("qhd,khd->hqk", piece, keys) * spec.head_dim**-0.5
                pieces.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).to(q.dtype))
        return torch.cat(pieces)

    return attention


def _sample(spec: VisionAttentionSpec, tokens: int, device: torch.device) -> tuple[Any, ...]:
    return *torch.randn(tokens, 3, spec.heads, spec.head_dim, dtype=spec.dtype, device=device).unbind(1), [tokens]


def _awkward(spec: VisionAttentionSpec, tokens: int, device: torch.device) -> tuple[Any, ...]:
    q, k, v, lengths = _sample(spec, tokens, device)
    add_outliers(q)
    return q, k, v, [tokens - 12, 12] if tokens > 12 else lengths


def _cost(spec: VisionAttentionSpec, tokens: int) -> Cost:
    values = tokens * spec.heads * spec.head_dim
    return Cost(4 * values * spec.dtype.itemsize, 4 * values * tokens)


VISION_ATTENTION = Op(
    name="vision_attention",
    spec=VisionAttentionSpec,
    reference=_reference,
    sample=_sample,
    awkward=_awkward,
    cost=_cost,
)
