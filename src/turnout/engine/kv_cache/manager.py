"""Allocates KV-cache blocks to sequences, with prefix caching and sliding windows."""

import hashlib
from array import array
from typing import NamedTuple

from turnout.engine.kv_cache.block_pool import NULL_BLOCK, BlockPool
from turnout.engine.kv_cache.spec import KVCacheSpec
from turnout.engine.sequence import BlockTable, Sequence


class StateCopy(NamedTuple):
    """A copy between two slots of recurrent state, which saves or restores a snapshot."""

    source: int
    destination: int


class KVCacheManager:
    """Keeps each sequence's block tables, one for each group of layers.

    A block counts as written once its step is scheduled: the device runs steps in order, and within
    a step each layer writes all its keys before it reads any. So the `n` completions of a request
    share their prompt from the start.
    """

    def __init__(self, spec: KVCacheSpec, num_blocks: int, enable_prefix_caching: bool) -> None:
        self.spec = spec
        self.enable_prefix_caching = enable_prefix_caching
        self._num_blocks = num_blocks
        self.reset()

    def reset(self) -> None:
        """Frees every block, and empties the prefix cache."""
        self.pool = BlockPool(self._num_blocks)

    @property
    def usage(self) -> float:
        """The fraction of the blocks that sequences hold."""
        return 1 - self.pool.num_free_blocks / self.pool.num_usable_blocks

    def admit(self, seq: Sequence, num_spare_blocks: int) -> bool:
        """Starts a waiting sequence on its longest cached prefix, and returns whether it did.

        It does so only if all the sequence's tokens fit, with `num_spare_blocks` left over.
        """
        pool = self.pool
        num_available = pool.num_free_blocks - num_spare_blocks

        # A sequence that does not fit is tried again at every step, and looking up a long prompt
        # takes a millisecond. Each newly cached block lowers its need by about one, so the lookup
        # is skipped until enough blocks have been cached or freed.
        num_newly_cached = pool.num_blocks_ever_cached - seq.num_cached_at_refusal
        if seq.num_needed_at_refusal - num_newly_cached > num_available:
            return False

        block_tables = self._find_cached_prefix(seq, self._max_cached_tokens(seq))
        hits = [block for table in block_tables for block in table if block != NULL_BLOCK]
        num_shared = sum(map(pool.is_in_use, hits))
        num_needed = self.spec.peak_blocks(seq.num_tokens) - num_shared
        if num_needed > num_available:
            seq.num_needed_at_refusal = num_needed
            seq.num_cached_at_refusal = pool.num_blocks_ever_cached
            return False

        for block in hits:
            pool.incref(block)
        seq.block_tables = block_tables
        seq.num_blocks_in_prefix_cache = seq.num_blocks
        seq.num_computed_tokens = seq.num_blocks * self.spec.block_size
        seq.num_needed_at_refusal = 0
        return True

    def allocate_slots(self, seq: Sequence, num_new_tokens: int) -> bool:
        """Extends a sequence's block tables for more tokens, and returns whether there was room."""
        self._free_blocks_outside_windows(seq)
        num_blocks = self.spec.num_blocks(seq.num_computed_tokens + num_new_tokens)
        num_new_blocks = num_blocks - seq.num_blocks
        if num_new_blocks <= 0:
            return True
        if num_new_blocks * self.spec.num_groups > self.pool.num_free_blocks:
            return False
        for table in seq.block_tables:
            table.extend(self.pool.allocate() for _ in range(num_new_blocks))
        return True

    def cache_full_blocks(self, seq: Sequence) -> None:
        """Enters the blocks that a sequence has filled in the prefix cache."""
        if not self.enable_prefix_caching:
            return
        # A token that has not reached the host cannot be hashed yet.
        num_known_tokens = min(seq.num_computed_tokens, len(seq.token_ids))
        num_full_blocks = num_known_tokens // self.spec.block_size
        for index in range(seq.num_blocks_in_prefix_cache, num_full_blocks):
            block_hash = self.block_hash(seq, index)
            for group, table in enumerate(seq.block_tables):
                self.pool.cache_block(table[index], (group, block_hash))
            seq.num_blocks_in_prefix_cache = index + 1

    def free(self, seq: Sequence) -> None:
        """Frees all of a sequence's blocks. The full ones stay in the prefix cache."""
        self.cache_full_blocks(seq)
        for table in seq.block_tables:
            self._free_blocks_before(table, len(table))
        seq.block_tables = []
        seq.num_computed_tokens = 0

    def block_hash(self, seq: Sequence, index: int) -> bytes:
        """Returns the hash of a sequence's block number `index`, and of all that precedes it."""
        while len(seq.block_hashes) <= index:
            seq.block_hashes.append(_hash_next_block(seq, self.spec.block_size))
        return seq.block_hashes[index]

    # The next four are for recurrent state, which only a HybridCacheManager has.

    def awaits_snapshot(self, seq: Sequence) -> bool:
        """Returns whether a running sequence will save a snapshot that this one can start from."""
        return False

    def limit_chunk(self, seq: Sequence, num_new_tokens: int) -> int:
        """Shortens the chunk of a sequence with `snapshot_positions`, so that it passes none."""
        return num_new_tokens

    def save_snapshots(self) -> None:
        """Saves the state of each sequence that the steps so far have brought to a snapshot."""

    def take_state_copies(self) -> list[StateCopy] | None:
        """Returns the copies that must precede the next step, or None if there is no state."""
        return None

    def _free_blocks_outside_windows(self, seq: Sequence) -> None:
        """Frees the blocks of sliding-window layers that no later token attends to."""
        for window, table in zip(self.spec.windows, seq.block_tables, strict=True):
            if window is None:
                continue
            first_visible = self.spec.first_visible_block(window, seq.num_computed_tokens)
            if first_visible > 0 and table[first_visible - 1] != NULL_BLOCK:
                self.cache_full_blocks(seq)
                self._free_blocks_before(table, first_visible)

    def _free_blocks_before(self, table: BlockTable, stop: int) -> None:
        """Frees `table[:stop]`, the last block first, so that a prefix is evicted from its end."""
        for index in reversed(range(stop)):
            if table[index] == NULL_BLOCK:
                break
            self.pool.free(table[index])
            table[index] = NULL_BLOCK

    def _find_cached_prefix(self, seq: Sequence, max_tokens: int) -> list[BlockTable]:
        """Returns the block tables of the longest prefix that the sequence can start from.

        A prefix is usable if each group has every block that the next token attends to. So a miss
        ends the search in a full-attention group, but a sliding window can move past one.
        """
        spec = self.spec
        tables = [array("i") for _ in spec.windows]
        last_misses = [-1] * spec.num_groups
        num_hit_blocks = 0
        for index in range(max_tokens // spec.block_size):
            block_hash = self.block_hash(seq, index)
            next_position = (index + 1) * spec.block_size
            is_usable = True
            for group, window in enumerate(spec.windows):
                block = self.pool.get_cached_block((group, block_hash))
                tables[group].append(block)
                if block == NULL_BLOCK:
                    last_misses[group] = index
                if last_misses[group] >= spec.first_visible_block(window, next_position):
                    is_usable = False
            if is_usable:
                num_hit_blocks = index + 1
            elif self._full_attention_missed(last_misses):
                break

        for window, table in zip(spec.windows, tables, strict=True):
            del table[num_hit_blocks:]
            first_visible = spec.first_visible_block(window, num_hit_blocks * spec.block_size)
            table[:first_visible] = array("i", [NULL_BLOCK] * first_visible)
        return tables

    def _full_attention_missed(self, last_misses: list[int]) -> bool:
        groups = zip(self.spec.windows, last_misses, strict=True)
        return any(window is None and last_miss >= 0 for window, last_miss in groups)

    def _max_cached_tokens(self, seq: Sequence) -> int:
        """Returns how many of a sequence's tokens may come from the prefix cache.

        The cache holds no logits, so a token whose logits are needed must be computed again.
        """
        if not self.enable_prefix_caching:
            return 0
        if seq.pending_prompt_logprobs:
            return seq.pending_prompt_logprobs.start - 1
        return seq.num_tokens - 1


def _hash_next_block(seq: Sequence, block_size: int) -> bytes:
    """Hashes the first unhashed block's tokens, media and positions with the hash before it."""
    prompt = seq.prompt
    start = len(seq.block_hashes) * block_size
    stop = start + block_size
    if seq.block_hashes:
        parent = seq.block_hashes[-1]
    else:
        parent = hashlib.sha256(b"root" + prompt.cache_scope).digest()  # keeps tenants apart

    digest = hashlib.sha256(parent)
    digest.update(array("i", seq.token_ids[start:stop]))
    if prompt.placeholders:
        for item, *offsets in prompt.placeholders_within(start, stop):
            digest.update(item.digest + array("i", offsets).tobytes())
        # The same frames at another frame rate differ only in their positions. Text before any
        # media has no shifts, and so hashes as it does in a prompt of text alone.
        shifts = prompt.position_shifts(start, stop)
        if shifts.any():
            digest.update(shifts.data)
    return digest.digest()
