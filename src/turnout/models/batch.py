"""What the decoder is given for one step, on the device."""

from typing import NamedTuple

import torch

from turnout.ops.attention.op import PagedSequences


class LayerCache(NamedTuple):
    group: int  # the layers of a group share their block tables
    keys: torch.Tensor  # [blocks, kv_heads, block_size, head_dim]
    values: torch.Tensor


class GroupBatch(NamedTuple):
    slot_mapping: torch.Tensor  # [tokens]
    decode: PagedSequences | None  # the sequences with one token in this step, which come first
    prefill: PagedSequences | None


class MediaFeatures(NamedTuple):
    rows: torch.Tensor  # the tokens that stand for images, video or audio
    levels: torch.Tensor  # [levels, rows, hidden]: the first replaces embeddings, each other is added after a layer


class Batch(NamedTuple):
    token_ids: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens], or [axes, tokens]
    groups: list[GroupBatch]
    media: MediaFeatures | None = None
