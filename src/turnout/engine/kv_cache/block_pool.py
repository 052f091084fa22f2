"""Which blocks of the KV cache are in use, and what the idle ones still hold."""

from collections import OrderedDict
from collections.abc import Hashable

NULL_BLOCK = 0  # never handed out: it stands for padding and for blocks that were given back


class BlockPool:
    def __init__(self, blocks: int) -> None:
        self.size = blocks - 1
        self.published = 0  # blocks, ever
        self._users = [0] * blocks
        self._empty = list(range(blocks - 1, NULL_BLOCK, -1))
        self._idle: OrderedDict[int, None] = (
            OrderedDict()
        )  # unused but cached, the least recently used first
        self._block_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def take(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        self._users[block] = 1
        return block

    def share(self, block: int) -> None:
        self._idle.pop(block, None)
        self._users[block] += 1

    def release(self, block: int) -> None:
        self._users[block] -= 1
        if self._users[block]:
            return
        if block in self._key_of:
            self._idle[block] = None
        else:
            self._empty.append(block)

    def publish(self, block: int, key: Hashable) -> None:
        """Let a full block be found by its content, unless another holds the same."""
        if self._block_of.setdefault(key, block) == block:
            self._key_of[block] = key
            self.published += 1

    def find(self, key: Hashable) -> int | None:
        return self._block_of.get(key)

    def is_idle(self, block: int) -> bool:
        return block in self._idle
