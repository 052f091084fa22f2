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
        # The slots of snapshots that are at a prompt's end, and that no sequence has started from.
        self._unused_prompt_ends: set[int] = set()

    def admit(self, seq: Sequence, num_spare_blocks: int) -> bool:
        """Also gives the sequence a slot of state, restores its snapshot and plans its own."""
        # A prefill that has stopped for a snapshot still needs the blocks for the rest.
        for other in set(self._planned.values()):
            num_missing = self.spec.num_blocks(other.num_tokens) - other.num_blocks
            num_spare_blocks += num_missing * self.spec.num_groups
        if not super().admit(seq, num_spare_blocks):
            return False

        start = seq.num_computed_tokens
        snapshot = self._get_snapshot(seq, start)
        seq.last_snapshot_position = start
        if self.enable_prefix_caching:
            branch_positions = self._branch_positions(seq)
            self._plan_snapshots(seq, branch_positions)
            seq.supersedes_snapshot = self._supersedes(seq, snapshot, branch_positions)
            self._unused_prompt_ends.discard(snapshot)
            self._touch_last_snapshot(seq)

        seq.state_slot = self.state_pool.allocate()
        # If the snapshot was the next to be evicted, the sequence has taken over its slot.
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
            del self._planned[self._hash_at(seq, position)]
            del seq.snapshot_positions[0]
            if self.state_pool.num_free_blocks:
                self._save_snapshot(seq, position)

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

    def _branch_positions(self, seq: Sequence) -> set[int]:
        """Returns the block boundaries from which later prompts are likely to start."""
        end = self._prompt_end(seq)
        points = self.policy.likely_branch_points(seq.prompt.token_ids, seq.num_computed_tokens)
        return {min(self._round_down(point), end) for point in points}

    def _plan_snapshots(self, seq: Sequence, branch_positions: set[int]) -> None:
        """Plans a newly admitted sequence's snapshots, and keeps fresh those that it has passed."""
        start = seq.num_computed_tokens
        positions = set(branch_positions)
        divergence = min(self._find_divergence(seq), self._prompt_end(seq))
        if divergence > start:
            positions.add(divergence)

        num_users = max(seq.params.n - 1, 1)  # the other completions each start from a snapshot
        previous = start
        for position in sorted(positions):
            if position <= start:
                self._touch_snapshot(seq, self._find_snapshot(seq, position))
            elif not self._lacks_snapshot(seq, position):
                self._touch_snapshot(seq, position)
                previous = position
            elif (position - previous) * num_users >= self.policy.min_saved_tokens:
                self._planned[self._hash_at(seq, position)] = seq
                seq.snapshot_positions.append(position)
                previous = position

    def _supersedes(self, seq: Sequence, snapshot: int, branch_positions: set[int]) -> bool:
        """Returns whether a sequence's own snapshots will do all that its starting one does.

        That is so for a chat's next turn, unless a likely branch is too near to get its own.
        """
        start = seq.num_computed_tokens
        nearby = range(start, start + self.policy.min_saved_tokens)
        serves_a_branch = any(position in nearby for position in branch_positions)
        return snapshot in self._unused_prompt_ends and not serves_a_branch

    def _touch_last_snapshot(self, seq: Sequence) -> None:
        """Marks a sequence's last snapshot as recently used, unless it is being superseded.

        Many requests' own snapshots must not evict the one that they all started from. But a chat's
        previous one is left to age, or else each chat would keep two.
        """
        if not seq.supersedes_snapshot:
            self._touch_snapshot(seq, seq.last_snapshot_position)

    def _save_snapshot(self, seq: Sequence, position: int) -> None:
        """Copies a sequence's state, which is at this position, to a free slot."""
        self._touch_last_snapshot(seq)
        seq.last_snapshot_position = position
        seq.supersedes_snapshot = False

        snapshot = self.state_pool.allocate()
        self._copies.append(StateCopy(seq.state_slot, snapshot))
        self.state_pool.cache_block(snapshot, self._hash_at(seq, position))
        self.state_pool.free(snapshot)
        if position == self._prompt_end(seq):
            self._unused_prompt_ends.add(snapshot)
        else:
            self._unused_prompt_ends.discard(snapshot)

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
            if self._get_snapshot(seq, position) != NULL_STATE_SLOT:
                return position
        return 0

    def _get_snapshot(self, seq: Sequence, position: int) -> int:
        """Returns the slot of the snapshot at a position, or the null slot."""
        if position == 0:
            return NULL_STATE_SLOT
        return self.state_pool.get_cached_block(self._hash_at(seq, position))

    def _touch_snapshot(self, seq: Sequence, position: int) -> None:
        """Marks the snapshot at a position, if there is one, as recently used."""
        self.state_pool.touch(self._get_snapshot(seq, position))

    def _lacks_snapshot(self, seq: Sequence, position: int) -> bool:
        """Returns whether a snapshot at this position is neither saved nor planned."""
        is_saved = self._get_snapshot(seq, position) != NULL_STATE_SLOT
        return not is_saved and self._hash_at(seq, position) not in self._planned

    def _prompt_end(self, seq: Sequence) -> int:
        """Returns the last block boundary before a prompt's tail."""
        return self._round_down(max(seq.num_prompt_tokens - self.policy.tail_tokens, 0))

    def _hash_at(self, seq: Sequence, position: int) -> bytes:
        """Returns the hash of a sequence's tokens before a block boundary."""
        return self.block_hash(seq, position // self.spec.block_size - 1)

    def _round_down(self, position: int) -> int:
        return position - position % self.spec.block_size
