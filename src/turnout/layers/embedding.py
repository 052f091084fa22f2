"""The embedding table and the output head. Ranks split both by token, so that they can be one tensor."""

from dataclasses import replace

import torch

from turnout.layers.builder import Builder
from turnout.layers.linear import Linear
from turnout.ops.embedding.op import EMBEDDING, EmbeddingSpec


class Embedding:
    """It is given its table at each call, since that may be the head's."""

    def __init__(self, builder: Builder, vocab_size: int, size: int) -> None:
        self.ranks, self.share = builder.tp, builder.tp.units(vocab_size)
        rows = self.share.width
        spec = EmbeddingSpec(
            dtype=builder.dtype, vocab_size=rows, size=size, weight_dtype=builder.weight_dtype
        )
        self.lookup = builder.op(EMBEDDING, spec, "tokens", captured=True)

    def __call__(self, token_ids: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
        if self.ranks.size == 1:
            whole: torch.Tensor = self.lookup(token_ids, table)
            return whole
        own = token_ids.clamp(self.share.start, self.share.stop - 1)
        rows = self.lookup(own - self.share.start, table)
        return self.ranks.all_reduce(rows.masked_fill_((own != token_ids)[:, None], 0))


class LMHead:
    """The first rank gets all of the logits. What the others get has no use."""

    def __init__(self, builder: Builder, name: str, vocab_size: int, size: int) -> None:
        self.linear = Linear(
            builder, "output head", {name: builder.tp.units(vocab_size)}, size, per_sequence=True
        )
        self.weight, self.gather = self.linear.weight, builder.tp.gather
        shares = (
            replace(builder.tp, rank=rank).units(vocab_size) for rank in range(builder.tp.size)
        )
        self.lengths = [share.stop - share.start for share in shares]

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        logits = self.linear(x)
        if len(parts := self.gather(logits)) < 2:
            return logits
        return torch.cat(
            [part[:, :length] for part, length in zip(parts, self.lengths, strict=True)], dim=1
        )
