"""Gives sequences their blocks, reusing those of any prefix that was seen before."""

import hashlib
import operator
from array import array

from turnout.engine.kv_cache.block_pool import NULL_BLOCK, BlockPool
from turnout.engine.kv_cache.spec import KVCacheSpec
from turnout.engine.sequence import BlockTable, Sequence


class KVCacheManager:
    """A block counts as written once its step is scheduled, because the device runs steps in order, and within a
    step each layer writes all its keys before it reads any. So `n` completions share their prompt from the start.
    """

    def __init__(self, layout: KVCacheSpec, blocks: int, prefix_caching: bool) -> None:
        self.layout, self.pool, self.prefix_caching = layout, BlockPool(blocks), prefix_caching

    def admit(self, seq: Sequence, spare: int) -> bool:
        """Start `seq` on its longest cached prefix, if its known tokens fit with `spare` blocks left over."""
        # One that does not fit is asked about at every step, and looking up a long prompt takes a millisecond. Its
        # need falls by about one for each block that is published, so it waits until that could be enough.
        if seq.needed_blocks - (self.pool.published - seq.needed_since) + spare > self.pool.free:
            return False
        tables = self._cached_prefix(seq)
        found = [block for table in tables for block in table if block != NULL_BLOCK]
        needed = self.layout.peak_blocks(seq.length) - sum(
            not self.pool.is_idle(block) for block in found
        )
        if needed + spare > self.pool.free:
            seq.needed_blocks, seq.needed_since = needed, self.pool.published
            return False
        for block in found:
            self.pool.share(block)
        seq.block_tables, seq.published_blocks, seq.needed_blocks = tables, len(tables[0]), 0
        seq.computed = len(tables[0]) * self.layout.block_size
        return True

    def extend(self, seq: Sequence, count: int) -> bool:
        """Make room for `count` more tokens, if there is any."""
        for window, table in zip(self.layout.windows, seq.block_tables, strict=True):
            if (
                window
                and (first := self.layout.first_block(window, seq.computed))
                and table[first - 1] != NULL_BLOCK
            ):
                self.publish(seq)
                self._give_back(table, first)
        missing = self.layout.blocks(seq.computed + count) - len(seq.block_tables[0])
        if missing > 0:
            if missing * len(seq.block_tables) > self.pool.free:
                return False
            for table in seq.block_tables:
                table.extend(self.pool.take() for _ in range(missing))
        return True

    def publish(self, seq: Sequence) -> None:
        """Offer the blocks that have filled up to the prefix cache."""
        full = (
            min(seq.computed, len(seq.tokens)) // self.layout.block_size
            if self.prefix_caching
            else 0
        )
        if full <= seq.published_blocks:
            return
        hashes = self._hashes(seq, full)
        for group, table in enumerate(seq.block_tables):
            for index in range(seq.published_blocks, full):
                self.pool.publish(table[index], (group, hashes[index]))
        seq.published_blocks = full

    def release(self, seq: Sequence) -> None:
        self.publish(seq)
        for table in seq.block_tables:
            self._give_back(table, len(table))
        seq.block_tables, seq.computed = [], 0

    def _give_back(self, table: BlockTable, stop: int) -> None:
        """Last first, so that a prefix is evicted from its end."""
        for index in reversed(range(stop)):
            if table[index] == NULL_BLOCK:
                break
            self.pool.release(table[index])
            table[index] = NULL_BLOCK

    def _cached_prefix(self, seq: Sequence) -> list[BlockTable]:
        # The cache holds no logits, so a token whose logits are wanted must be computed again.
        usable = (
            (seq.unscored.start if seq.unscored else seq.length) - 1 if self.prefix_caching else 0
        )
        size, windows = self.layout.block_size, self.layout.windows
        tables, last_gaps, count = [array("i") for _ in windows], [-1] * len(windows), 0
        for index in range(usable // size):
            key = self._hashes(seq, index + 1)[index]
            for group, table in enumerate(tables):
                table.append(self.pool.find((group, key)) or NULL_BLOCK)
                if table[-1] == NULL_BLOCK:
                    last_gaps[group] = index
            # Each group needs every block that the next token sees. Only a window can move past a gap.
            firsts = [self.layout.first_block(window, (index + 1) * size) for window in windows]
            if all(map(operator.lt, last_gaps, firsts)):
                count = index + 1
            elif any(
                gap >= 0 and not window for gap, window in zip(last_gaps, windows, strict=True)
            ):
                break
        firsts = [self.layout.first_block(window, count * size) for window in windows]
        return [
            array("i", [NULL_BLOCK] * first) + each[first:count]
            for each, first in zip(tables, firsts, strict=True)
        ]

    def _hashes(self, seq: Sequence, count: int) -> list[bytes]:
        """At least `count` hashes, each of a block's tokens, media and positions, and of all that came before."""
        hashes, size = seq.block_hashes, self.layout.block_size
        for start in range(len(hashes) * size, count * size, size):
            parent = hashes[-1] if hashes else _root_hash(seq)
            digest = hashlib.sha256(parent)
            digest.update(array("i", seq.tokens[start : start + size]))
            if seq.prompt.placeholders:
                for piece, *place in seq.prompt.placeholders_within(start, start + size):
                    digest.update(piece.digest + array("i", place).tobytes())
                # The same frames at another rate differ only in this. Text before any media hashes as plain text does.
                if (shifts := seq.prompt.position_shifts(start, start + size)).any():
                    digest.update(shifts.data)
            hashes.append(digest.digest())
        return hashes


def _root_hash(seq: Sequence) -> bytes:
    """Returns the hash that precedes a sequence's first block, which keeps cache scopes apart."""
    return hashlib.sha256(b"root" + seq.prompt.cache_scope).digest()
