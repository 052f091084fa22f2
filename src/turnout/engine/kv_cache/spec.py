"""The shape of the paged KV cache, and how many of its blocks a sequence needs."""

import bisect
import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple


class LayerLocation(NamedTuple):
    """Where a layer keeps its keys and values."""

    group: int  # whose block tables it uses
    tensor_index: int  # its place within its group


@dataclass(frozen=True)
class KVCacheSpec:
    """How layers are grouped and tokens are cut into blocks.

    Layers with the same attention window form groups of equal size, so any block can serve any
    group. A sequence has a block table for each group, which lets sliding-window layers free their
    old blocks while full-attention layers keep theirs.
    """

    block_size: int
    max_num_batched_tokens: int
    windows: tuple[int | None, ...]  # of each group; None for full attention
    layers: tuple[LayerLocation, ...]

    @classmethod
    def for_layers(
        cls, layer_windows: tuple[int | None, ...], block_size: int, max_num_batched_tokens: int
    ) -> "KVCacheSpec":
        """Groups layers by their attention windows, with the full-attention groups first.

        gpt-oss-20b's 12 full and 12 sliding layers make two groups of 12. One full and three
        sliding layers would make four groups of one.
        """
        group_size = math.gcd(*Counter(layer_windows).values())
        layer_ids = range(len(layer_windows))
        by_window = sorted(layer_ids, key=lambda layer: layer_windows[layer] or 0)
        windows = tuple(layer_windows[layer] for layer in by_window[::group_size])
        layers = tuple(
            LayerLocation(*divmod(by_window.index(layer), group_size)) for layer in layer_ids
        )
        return cls(block_size, max_num_batched_tokens, windows, layers)

    @property
    def num_groups(self) -> int:
        return len(self.windows)

    def num_blocks(self, num_tokens: int) -> int:
        """Returns how many blocks of one group hold this many tokens."""
        return -(-num_tokens // self.block_size)

    def first_visible_block(self, window: int | None, position: int) -> int:
        """Returns the index of the first block that the token at `position` attends to."""
        if window is None:
            return 0
        return max(position + 1 - window, 0) // self.block_size

    def peak_blocks(self, num_tokens: int) -> int:
        """Returns the most blocks, of all groups, that a sequence holds on its way to a length."""
        full_length = self.num_blocks(num_tokens)
        total = 0
        for window in self.windows:
            if window is None:
                total += full_length
            else:
                # One step's tokens and the window before them, which may begin inside a block.
                total += min(full_length, self.num_blocks(window + self.max_num_batched_tokens) + 1)
        return total

    def max_sequence_length(self, num_blocks: int, limit: int) -> int:
        """Returns the length, up to `limit`, of the longest sequence that the blocks can hold."""
        # `peak_blocks` grows with the length, so a binary search counts the lengths that fit.
        return bisect.bisect_right(range(1, limit + 1), num_blocks, key=self.peak_blocks)
