"""What the decoder is given for one step, on the device."""

from typing import NamedTuple

import torch

from turnout.ops.attention.op import PagedSequences


class KVCache(NamedTuple):
    group: int  # the layers of a group share their block tables
    keys: torch.Tensor  # [blocks, kv_heads, block_size, head_dim]
    values: torch.Tensor


class AttentionMetadata(NamedTuple):
    slot_mapping: torch.Tensor  # [tokens]
    decode: PagedSequences | None  # the sequences with one token in this step, which come first
    prefill: PagedSequences | None
    prefill_from: int = (
        0  # the row at which its sequences begin. In a graph, the first of them is padding.
    )


class MediaFeatures(NamedTuple):
    mask: (
        torch.Tensor
    )  # [tokens, 1]: those that stand for images, video or audio. The others' features are zero.
    levels: (
        torch.Tensor
    )  # [levels, tokens, hidden]: the first replaces embeddings, each other is added after a layer

    def rows(self, index: slice | torch.Tensor) -> "MediaFeatures":
        return MediaFeatures(self.mask[index], self.levels[:, index])

    def become(self, other: "MediaFeatures | None") -> None:
        """In place. Any rows beyond the other's are text."""
        self.mask.zero_()
        self.levels.zero_()
        if other:
            for own, given in zip(self.rows(slice(len(other.mask))), other, strict=True):
                own.copy_(given)


class Batch(NamedTuple):
    token_ids: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens], or [axes, tokens]
    groups: list[AttentionMetadata]
    media: MediaFeatures | None = None
    logits_indices: torch.Tensor | None = (
        None  # the tokens whose hidden states are wanted; None for all
    )
