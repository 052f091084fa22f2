"""How the KV cache is cut into blocks, and how many of them a sequence needs."""

import bisect
import math
from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True)
class KVCacheSpec:
    """Layers of one type form groups of equal size, so that any block can serve any group.

    A sequence has a block table for each group. That lets sliding-window layers give old blocks back.
    """

    block_size: int
    max_step_tokens: int
    windows: tuple[int | None, ...]  # of each group
    places: tuple[tuple[int, int], ...]  # each layer's group, and its place in that group

    @classmethod
    def for_layers(
        cls, windows: tuple[int | None, ...], block_size: int, max_step_tokens: int
    ) -> "KVCacheSpec":
        size = math.gcd(*Counter(windows).values())
        order = sorted(range(len(windows)), key=lambda layer: windows[layer] or 0)
        places = tuple(divmod(order.index(layer), size) for layer in range(len(windows)))
        return cls(
            block_size, max_step_tokens, tuple(windows[layer] for layer in order[::size]), places
        )

    @property
    def group_size(self) -> int:
        return len(self.places) // len(self.windows)

    def blocks(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def first_block(self, window: int | None, position: int) -> int:
        """The first block that the token at `position` sees."""
        return max(position + 1 - window, 0) // self.block_size if window else 0

    def peak_blocks(self, length: int) -> int:
        """The most blocks that a sequence holds at once on its way to `length` tokens."""
        whole = self.blocks(length)
        return sum(
            min(whole, self.blocks(w + self.max_step_tokens) + 1) if w else whole
            for w in self.windows
        )

    def longest(self, blocks: int, limit: int) -> int:
        """The length, up to `limit`, of the longest sequence that `blocks` can serve."""
        return bisect.bisect_right(range(1, limit + 1), blocks, key=self.peak_blocks)
