"""The token embedding and the LM head.

Both are split over the ranks by vocabulary, in the same way, so that they can share one weight.
"""

from typing import Any

import torch

from turnout.layers.builder import Builder
from turnout.layers.linear import ColumnParallelLinear
from turnout.layers.sharding import TPInfo
from turnout.ops.embedding.op import EMBEDDING, EmbeddingSpec


class VocabParallelEmbedding:
    """Looks up each token's embedding. Every rank returns all of them."""

    # [shard.padded_size, hidden_size]. The decoder assigns it, because it may be the LM head's.
    weight: torch.Tensor

    def __init__(self, builder: Builder, vocab_size: int, hidden_size: int) -> None:
        self.tp = builder.tp
        self.shard = builder.tp.aligned_shard(vocab_size)
        spec = EmbeddingSpec(
            dtype=builder.dtype,
            vocab_size=self.shard.padded_size,
            size=hidden_size,
            weight_dtype=builder.weight_dtype,
        )
        self.kernel = builder.op(EMBEDDING, spec, "tokens", in_decode_graph=True)

    def __call__(self, token_ids: torch.Tensor) -> torch.Tensor:
        if self.tp.size == 1:
            embeddings: torch.Tensor = self.kernel(token_ids, self.weight)
            return embeddings
        # A rank gives zeros for the tokens outside its shard, so the sum is the embedding.
        clamped_ids = token_ids.clamp(self.shard.start, self.shard.stop - 1)
        embeddings = self.kernel(clamped_ids - self.shard.start, self.weight)
        outside_shard = clamped_ids != token_ids
        embeddings.masked_fill_(outside_shard[:, None], 0)
        return self.tp.all_reduce(embeddings)


class LMHead:
    """Turns hidden states into logits. It is column-parallel, and gathers its output on rank 0."""

    def __init__(self, builder: Builder, name: str, vocab_size: int, hidden_size: int) -> None:
        tp = builder.tp
        self.linear = ColumnParallelLinear(
            builder,
            input_size=hidden_size,
            output_shards={name: tp.aligned_shard(vocab_size)},
            role="output head",
            per_sequence=True,
        )
        self.gather = tp.gather
        # The number of tokens in each rank's shard, without its padding.
        self.shard_lengths = [
            TPInfo(rank, tp.size).aligned_shard(vocab_size).length for rank in range(tp.size)
        ]

    @property
    def weight(self) -> Any:
        """The weight, which is a plain tensor in a head that is tied."""
        return self.linear.product.weight

    def __call__(self, hidden_states: torch.Tensor) -> torch.Tensor:
        """Returns the logits [num_rows, vocab_size] on rank 0, and only a shard on other ranks."""
        local_logits = self.linear(hidden_states)
        shards = self.gather(local_logits)
        if len(shards) <= 1:  # There is only one rank, or this is not rank 0.
            return local_logits
        unpadded = [
            shard[:, :length] for shard, length in zip(shards, self.shard_lengths, strict=True)
        ]
        return torch.cat(unpadded, dim=1)
