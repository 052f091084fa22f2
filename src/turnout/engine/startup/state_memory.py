"""Divides a hybrid model's cache memory between the recurrent state and the KV cache.

Every running sequence needs a slot of state, however short it is. So the slots limit how many
sequences run at once, and the KV cache limits their total length.
"""

import math
from fractions import Fraction
from typing import NamedTuple

from turnout.config.engine import EngineConfig

_DEFAULT_SHARE = Fraction(1, 2)  # of the cache memory, at most, for the state
_MAX_SHARE = Fraction(2, 3)  # if the user's max_num_seqs needs it
_SNAPSHOT_SHARE = Fraction(1, 8)  # of the slots, at least, which running sequences leave free
# A snapshot is wanted for each sequence, but at least this many in all.
_MIN_SNAPSHOTS = 8
_SPARE_SNAPSHOTS = 32  # the same, if they leave room for a full context


class StateMemory(NamedTuple):
    """The slots of recurrent state, and how many of them running sequences may take."""

    slot_bytes: int
    num_slots: int  # the null slot included; 0 for a model with no state
    max_num_seqs: int

    @property
    def num_usable_slots(self) -> int:
        return max(self.num_slots - 1, 0)

    @property
    def total_bytes(self) -> int:
        return self.num_slots * self.slot_bytes


class CacheSizes(NamedTuple):
    """The sizes in bytes that decide the split."""

    available: int  # for the state and the KV cache together
    preferred: int  # the part of that of which the state takes its share
    slot: int
    min_kv_cache: int
    full_context: int  # the KV cache of the longest sequence


def plan_state_memory(config: EngineConfig, max_num_seqs: int, sizes: CacheSizes) -> StateMemory:
    """Returns the state's part of the cache memory, which has room for at least one sequence."""
    if not sizes.slot:
        return StateMemory(slot_bytes=0, num_slots=0, max_num_seqs=max_num_seqs)

    def slots_in(num_bytes: int | Fraction) -> int:
        return int(num_bytes // sizes.slot) - 1  # the null slot is of no use

    running_share = Fraction(1)
    num_wanted = max_num_seqs
    if config.enable_prefix_caching:
        running_share -= _SNAPSHOT_SHARE
        num_spare = slots_in(sizes.available - sizes.full_context) - max_num_seqs
        num_wanted += max(max_num_seqs, _MIN_SNAPSHOTS, min(num_spare, _SPARE_SNAPSHOTS))
    num_slots = min(num_wanted, slots_in(_DEFAULT_SHARE * sizes.preferred))

    # To reach max_num_seqs, the state also takes what the KV cache could never use.
    num_needed = math.ceil(max_num_seqs / running_share)
    num_allowed = (sizes.preferred - sizes.slot) // (sizes.slot + sizes.full_context)
    if config.max_num_seqs:
        num_allowed = max(num_allowed, slots_in(_MAX_SHARE * sizes.preferred))
    num_slots = max(num_slots, min(num_needed, num_allowed))
    num_slots = max(min(num_slots, slots_in(sizes.available - sizes.min_kv_cache)), 1)

    num_running = max(math.floor(running_share * num_slots), 1)
    return StateMemory(sizes.slot, num_slots + 1, min(num_running, max_num_seqs))
