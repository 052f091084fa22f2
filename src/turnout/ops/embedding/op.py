"""The embedding op: its spec, reference and samples.

`embedding(token_ids, weight)` returns the rows of weight [vocab_size, size] that the ids name.
"""

from dataclasses import dataclass
from typing import Any

import torch

from turnout.dispatch.op import Cost, Function, Op
from turnout.ops.samples import random_weight
from turnout.platforms.device import Device


@dataclass(frozen=True, kw_only=True)
class EmbeddingSpec:
    """The shape and dtypes of an embedding table."""

    dtype: torch.dtype
    vocab_size: int
    size: int
    weight_dtype: torch.dtype | None = None  # None if it is the dtype


def _reference(spec: EmbeddingSpec, device: Device) -> Function:
    def embedding(token_ids: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.embedding(token_ids, weight).to(spec.dtype)

    return embedding


def _sample(spec: EmbeddingSpec, tokens: int, device: torch.device) -> tuple[Any, ...]:
    token_ids = torch.randint(spec.vocab_size, (tokens,), dtype=torch.int32, device=device)
    table = torch.empty(
        spec.vocab_size, spec.size, dtype=spec.weight_dtype or spec.dtype, device=device
    )
    return token_ids, random_weight(table, torch.Tensor.normal_)


def _cost(spec: EmbeddingSpec, tokens: int) -> Cost:
    return Cost(2 * tokens * spec.size * spec.dtype.itemsize)


EMBEDDING = Op(
    name="embedding",
    spec=EmbeddingSpec,
    reference=_reference,
    sample=_sample,
    awkward=_sample,
    cost=_cost,
    weight_arguments=(1,),
)
