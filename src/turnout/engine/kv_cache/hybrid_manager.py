"""Allocates recurrent state beside the KV cache, and caches prefixes by snapshots of that state."""

from turnout.engine.kv_cache.block_pool import NULL_BLOCK, BlockPool
from turnout.engine.kv_cache.manager import KVCacheManager, StateCopy
from turnout.engine.kv_cache.snapshots import SnapshotPolicy
from turnout.engine.kv_cache.spec import KVCacheSpec
from turnout.engine.sequence import NULL_STATE_SLOT, BlockTable, Sequence


class HybridCacheManager(KVCacheManager):
    """Keeps each sequence's block tables, and its slot of recurrent state.

    One pool of slots serves the sequences and the snapshots. A snapshot is the state at the end of
    a block, under that block's hash. No sequence holds it, so it can be evicted at any time, and a
    sequence that starts from it works on a copy.

    The device makes the copies before the next step's forward pass, in the order in which they were
    asked for. So a slot can be reused at once, even if a copy from it or to it is pending.
    """

    def __init__(
        self,
        spec: KVCacheSpec,
        num_blocks: int,
        enable_prefix_caching: bool,
        num_state_slots: int,
        policy: SnapshotPolicy,
    ) -> None:
        """`num_state_slots` counts the null slot, and must leave one for every `req_index`."""
        self.policy = policy
        self._num_state_slots = num_state_slots
        super().__init__(spec, num_blocks, enable_prefix_caching)

    def reset(self) -> None:
        super().reset()
        self.state_pool = BlockPool(self._num_state_slots)
        self._copies: list[StateCopy] = []
        # The snapshots that running sequences have yet to save, by hash.
        self._planned: dict[bytes, Sequence] = {}

    def admit(self, seq: Sequence, num_spare_blocks: int) -> bool:
        # A prefill that has stopped for a snapshot still needs the blocks for the rest.
        for other in set(self._planned.values()):
            num_missing = self.spec.num_blocks(other.num_tokens) - other.num_blocks
            num_spare_blocks += num_missing * self.spec.num_groups
        if not super().admit(seq, num_spare_blocks):
            return False

        start = seq.num_computed_tokens
        if self.enable_prefix_caching:
            self._plan_snapshots(seq)
        snapshot = self._touch_snapshot(seq, start)
        seq.last_snapshot_position = start
        seq.state_slot = self.state_pool.allocate()
        # If the snapshot was in the only free slot, the sequence has taken it over.
        if snapshot not in (NULL_STATE_SLOT, seq.state_slot):
            self._copies.append(StateCopy(snapshot, seq.state_slot))
        return True

    def awaits_snapshot(self, seq: Sequence) -> bool:
        if not self._planned:
            return False
        for index in reversed(range(self._max_cached_tokens(seq) // self.spec.block_size)):
            block_hash = self.block_hash(seq, index)
            if block_hash in self._planned:
                return True
            if self.state_pool.get_cached_block(block_hash) != NULL_STATE_SLOT:
                break
        return False

    def limit_chunk(self, seq: Sequence, num_new_tokens: int) -> int:
        start = seq.num_computed_tokens
        next_position = seq.snapshot_positions[0]
        if start + num_new_tokens >= next_position:
            return next_position - start

        # The chunk ends early in any case, so a snapshot at its last boundary costs no step.
        position = self._round_down(start + num_new_tokens)
        is_due = position - seq.last_snapshot_position >= self.policy.interval_tokens
        is_apart = next_position - position >= self.policy.min_saved_tokens
        if position > start and is_due and is_apart and self._lacks_snapshot(seq, position):
            self._planned[self._hash_at(seq, position)] = seq
            seq.snapshot_positions.insert(0, position)
            return position - start
        return num_new_tokens

    def save_snapshots(self) -> None:
        for seq in dict.fromkeys(self._planned.values()):
            position = seq.snapshot_positions[0]
            if seq.num_computed_tokens < position:
                continue
            block_hash = self._hash_at(seq, position)
            del self._planned[block_hash]
            del seq.snapshot_positions[0]
            if not self.state_pool.num_free_blocks:
                continue

            # Many requests' own snapshots must not evict the one that they all started from.
            self._touch_snapshot(seq, seq.last_snapshot_position)
            seq.last_snapshot_position = position
            snapshot = self.state_pool.allocate()
            self._copies.append(StateCopy(seq.state_slot, snapshot))
            self.state_pool.cache_block(snapshot, block_hash)
            self.state_pool.free(snapshot)

    def take_state_copies(self) -> list[StateCopy]:
        copies = self._copies
        self._copies = []
        return copies

    def cache_full_blocks(self, seq: Sequence) -> None:
        """Enters a prompt's blocks in the prefix cache. No snapshot lies in a reply.

        A sequence computes again any cached blocks beyond its snapshot. Its own replace those, or
        else its later snapshots would depend on blocks that can be evicted while it runs.
        """
        if not self.enable_prefix_caching:
            return
        num_tokens = min(seq.num_computed_tokens, seq.num_prompt_tokens)
        for index in range(seq.num_blocks_in_prefix_cache, num_tokens // self.spec.block_size):
            block_hash = self.block_hash(seq, index)
            for group, table in enumerate(seq.block_tables):
                if table[index] != NULL_BLOCK:
                    self.pool.replace_cached_block(table[index], (group, block_hash))
            seq.num_blocks_in_prefix_cache = index + 1

    def free(self, seq: Sequence) -> None:
        # Its blocks are entered again, since their duplicates may have been in use the first time.
        seq.num_blocks_in_prefix_cache = 0
        super().free(seq)
        self.state_pool.free(seq.state_slot)
        seq.state_slot = NULL_STATE_SLOT
        for position in seq.snapshot_positions:
            del self._planned[self._hash_at(seq, position)]
        seq.snapshot_positions.clear()

    def _find_cached_prefix(self, seq: Sequence, max_tokens: int) -> list[BlockTable]:
        """Returns the block tables of the longest prefix that has its blocks and a snapshot."""
        while True:
            position = self._find_snapshot(seq, max_tokens)
            tables = super()._find_cached_prefix(seq, position)
            max_tokens = len(tables[0]) * self.spec.block_size
            if max_tokens == position:
                return tables

    def _plan_snapshots(self, seq: Sequence) -> None:
        """Plans a newly admitted sequence's snapshots, and keeps fresh those that it has passed."""
        policy = self.policy
        start = seq.num_computed_tokens
        points = policy.likely_branch_points(seq.prompt.token_ids)
        points.append(self._find_divergence(seq))
        last_point = seq.num_prompt_tokens - policy.tail_tokens
        positions = {self._round_down(min(point, last_point)) for point in points}

        num_users = max(seq.params.n - 1, 1)
        previous = start
        for position in sorted(positions):
            if position <= start:
                self._touch_snapshot(seq, self._find_snapshot(seq, position))
            elif not self._lacks_snapshot(seq, position):
                self._touch_snapshot(seq, position)
                previous = position
            elif (position - previous) * num_users >= policy.min_saved_tokens:
                self._planned[self._hash_at(seq, position)] = seq
                seq.snapshot_positions.append(position)
                previous = position

    def _find_divergence(self, seq: Sequence) -> int:
        """Returns how many of a newly admitted prompt's tokens the cached blocks match."""
        block_size = self.spec.block_size
        index = seq.num_blocks
        while index < seq.num_prompt_tokens // block_size:
            if self.pool.get_cached_block((0, self.block_hash(seq, index))) == NULL_BLOCK:
                break
            index += 1
        return index * block_size

    def _find_snapshot(self, seq: Sequence, max_tokens: int) -> int:
        """Returns the last position up to `max_tokens` at which there is a snapshot, or 0."""
        for position in range(self._round_down(max_tokens), 0, -self.spec.block_size):
            if self.state_pool.get_cached_block(self._hash_at(seq, position)) != NULL_STATE_SLOT:
                return position
        return 0

    def _touch_snapshot(self, seq: Sequence, position: int) -> int:
        """Marks the snapshot at a position as recently used. Returns its slot, or the null slot."""
        if position == 0:
            return NULL_STATE_SLOT
        slot = self.state_pool.get_cached_block(self._hash_at(seq, position))
        self.state_pool.touch(slot)
        return slot

    def _lacks_snapshot(self, seq: Sequence, position: int) -> bool:
        """Returns whether a snapshot at this position is neither saved nor planned."""
        block_hash = self._hash_at(seq, position)
        is_saved = self.state_pool.get_cached_block(block_hash) != NULL_STATE_SLOT
        return not is_saved and block_hash not in self._planned

    def _hash_at(self, seq: Sequence, position: int) -> bytes:
        """Returns the hash of a sequence's tokens before a block boundary."""
        return self.block_hash(seq, position // self.spec.block_size - 1)

    def _round_down(self, position: int) -> int:
        return position - position % self.spec.block_size
