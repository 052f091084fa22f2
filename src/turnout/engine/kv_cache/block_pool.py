"""The KV cache's blocks: their reference counts, and the prefix cache's index of their contents."""

from collections import OrderedDict
from collections.abc import Hashable

NULL_BLOCK = 0  # never allocated: it stands for padding, and for blocks that a window has passed


class BlockPool:
    """Allocates blocks, and evicts cached ones in least-recently-used order.

    A hybrid model has a second pool, whose blocks are its slots of recurrent state.
    """

    def __init__(self, num_blocks: int) -> None:
        """Makes a pool of `num_blocks`, of which one is the null block."""
        self.num_usable_blocks = num_blocks - 1
        self.num_blocks_ever_cached = 0
        self._ref_counts = [0] * num_blocks
        self._empty_blocks = list(range(num_blocks - 1, NULL_BLOCK, -1))
        # Cached blocks that no sequence uses, the least recently used first.
        self._evictable_blocks: OrderedDict[int, None] = OrderedDict()
        self._key_to_block: dict[Hashable, int] = {}
        self._block_to_key: dict[int, Hashable] = {}

    @property
    def num_free_blocks(self) -> int:
        return len(self._empty_blocks) + len(self._evictable_blocks)

    def allocate(self) -> int:
        """Returns a free block. A cached one is evicted only when no empty one is left."""
        if self._empty_blocks:
            block = self._empty_blocks.pop()
        else:
            block, _ = self._evictable_blocks.popitem(last=False)
            key = self._block_to_key.pop(block)
            del self._key_to_block[key]
        self._ref_counts[block] = 1
        return block

    def incref(self, block: int) -> None:
        """Adds a reference to a cached block."""
        self._evictable_blocks.pop(block, None)
        self._ref_counts[block] += 1

    def free(self, block: int) -> None:
        """Drops a reference. A cached block keeps its contents until it is evicted."""
        self._ref_counts[block] -= 1
        if self._ref_counts[block]:
            return
        if block in self._block_to_key:
            self._evictable_blocks[block] = None
        else:
            self._empty_blocks.append(block)

    def touch(self, block: int) -> None:
        """Makes a block the last to be evicted, if it is cached and no sequence uses it."""
        if block in self._evictable_blocks:
            self._evictable_blocks.move_to_end(block)

    def cache_block(self, block: int, key: Hashable) -> None:
        """Enters a full block in the prefix cache, unless another block has the same contents."""
        if key in self._key_to_block:
            return
        self._key_to_block[key] = block
        self._block_to_key[block] = key
        self.num_blocks_ever_cached += 1

    def replace_cached_block(self, block: int, key: Hashable) -> None:
        """Enters a block that is in use in the prefix cache, in place of any unused duplicate."""
        duplicate = self.get_cached_block(key)
        if duplicate in self._evictable_blocks:
            del self._evictable_blocks[duplicate]
            del self._block_to_key[duplicate]
            del self._key_to_block[key]
            self._empty_blocks.append(duplicate)
        self.cache_block(block, key)

    def get_cached_block(self, key: Hashable) -> int:
        """Returns the block with these contents, or the null block."""
        return self._key_to_block.get(key, NULL_BLOCK)

    def is_in_use(self, block: int) -> bool:
        return self._ref_counts[block] > 0
