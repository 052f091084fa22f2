"""The decoder's inputs for one step, as tensors on the device.

The tokens of all sequences are packed into one dimension: first those of the sequences that decode,
then those of the sequences that prefill.
"""

from typing import NamedTuple, TypeAlias

import torch

from turnout.ops.attention.cache import Cache
from turnout.ops.attention.op import PagedSequences
from turnout.ops.gated_delta.op import GatedDeltaState, StateSequences


class PagedKV(NamedTuple):
    """The cache that an attention layer asks for. The engine sizes and groups caches by this."""

    kv_heads: int  # on this rank
    head_dim: int
    dtype: torch.dtype
    window: int | None  # the layer reads only this many of the latest tokens


class RecurrentState(NamedTuple):
    """The state that a recurrent layer asks for: that of one sequence, on this rank."""

    conv_shape: tuple[int, ...]
    conv_dtype: torch.dtype
    recurrent_shape: tuple[int, ...]  # in float32


class KVCache(NamedTuple):
    """One layer's paged KV cache."""

    group: int  # An index into `Batch.attn_metadata`. A group's layers share their block tables.
    keys: Cache  # of [num_blocks, num_kv_heads, block_size, head_dim]
    values: Cache  # shaped like `keys`


DeclaredCache: TypeAlias = PagedKV | RecurrentState
LayerCache: TypeAlias = KVCache | GatedDeltaState  # what the engine allocates for each of those


class AttentionMetadata(NamedTuple):
    """Where the layers of one KV cache group write and read their keys and values in this step."""

    # [num_tokens]: each token's slot in the cache. The engine points padding into the null block.
    slot_mapping: torch.Tensor
    decode: PagedSequences | None  # the sequences with one token in this step
    # The other sequences. This spans all of the step's rows: those of the decodes come first, as
    # one padding sequence with no keys.
    prefill: PagedSequences | None


class StateMetadata(NamedTuple):
    """The sequences whose recurrent state this step advances, split as in `AttentionMetadata`."""

    decode: StateSequences | None
    prefill: StateSequences | None


class MediaFeatures(NamedTuple):
    """The towers' output for the tokens that stand for images, video or audio."""

    mask: torch.Tensor  # [num_tokens, 1]: true for those tokens. The features of the rest are zero.
    # [num_levels, num_tokens, hidden_size]. Level 0 replaces the tokens' embeddings. Level i is
    # added to the residual after the i-th decoder layer (Qwen3-VL's DeepStack).
    levels: torch.Tensor

    def rows(self, index: slice | torch.Tensor) -> "MediaFeatures":
        """Returns the features of some of the tokens. A slice gives views."""
        return MediaFeatures(self.mask[index], self.levels[:, index])

    def copy_from(self, source: "MediaFeatures | None") -> None:
        """Copies `source` into the first rows, in place, and marks all other rows as text."""
        self.mask.zero_()
        self.levels.zero_()
        if source is not None:
            first_rows = self.rows(slice(len(source.mask)))
            first_rows.mask.copy_(source.mask)
            first_rows.levels.copy_(source.levels)


class Batch(NamedTuple):
    """Everything about one step that the decoder's layers need."""

    token_ids: torch.Tensor  # [num_tokens]
    positions: torch.Tensor  # [num_tokens], or [num_axes, num_tokens] with MRoPE
    attn_metadata: list[AttentionMetadata]  # one for each KV cache group
    media: MediaFeatures | None = None
    logits_indices: torch.Tensor | None = None  # the rows that need logits; None for all
    state_metadata: StateMetadata | None = None  # None for a model with no recurrent state
