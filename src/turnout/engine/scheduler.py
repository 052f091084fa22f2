"""Chooses the tokens of each step, first come, first served. Plain Python, with no tensors."""

import time
from collections import OrderedDict
from typing import NamedTuple

from turnout.engine.kv_cache.manager import KVCacheManager
from turnout.engine.sequence import Sequence

LONG_PAUSE = 1.0  # seconds in all, after which a paused sequence yields its place to waiting ones


class Work(NamedTuple):
    """Tokens [start, stop) of one sequence."""

    seq: Sequence
    start: int
    stop: int
    samples: bool  # the last of them gives the next token
    scored: range  # the prompt tokens that they give log-probabilities to

    @property
    def outputs(self) -> int:
        """How many of the last tokens' hidden states are kept."""
        return self.stop - self.start if self.scored else 1


class Queue(OrderedDict[Sequence, None]):
    """Unlike in a deque, leaving from the middle takes constant time. Thousands may leave at once."""

    def append(self, seq: Sequence) -> None:
        self[seq] = None

    def prepend(self, seq: Sequence) -> None:
        self.append(seq)
        self.move_to_end(seq, last=False)


class Scheduler:
    """It advances a sequence when it schedules it, so it can plan a step before the last one's tokens are known."""

    def __init__(self, tables: KVCacheManager, max_seqs: int) -> None:
        self.tables = tables
        self.waiting = Queue()
        self.running: list[Sequence] = []  # the oldest first
        # Those that wait for a mask, each since when. They keep their seats and blocks until others need them.
        self.paused: dict[Sequence, float] = {}
        self.preemptions = 0
        self._free_seats = list(reversed(range(max_seqs)))

    def schedule(self) -> list[Work]:
        """The work of one step, with single tokens first. Of those the longest lead, so that attention ends evenly."""
        self._retire()
        work: list[Work] = []
        budget, preemptions = self.tables.layout.max_step_tokens, self.preemptions
        # After a pre-emption there is no room to admit, and the victim's newest token may still be on the device.
        while budget and (
            len(work) < len(self.running) or (self.preemptions == preemptions and self._admit())
        ):
            seq = self.running[len(work)]
            count = min(seq.length - seq.computed, budget)
            if self.tables.extend(seq, count):
                work.append(self._advance(seq, count))
                budget -= count
            elif not self._preempt_paused(at_least=0):
                self._preempt_newest()
        return sorted(work, key=lambda each: -each.stop if each.stop - each.start == 1 else 0)

    def withdraw(self, seq: Sequence) -> None:
        """Forget a finished sequence that waits or is paused, with its media. One that runs retires by itself."""
        if seq in self.paused:
            del self.paused[seq]
            if seq.block_tables:
                self._unseat(seq)
        elif not seq.block_tables and not seq.all_scheduled:
            del self.waiting[seq]

    def pause(self, seq: Sequence) -> None:
        """Leaves a running sequence out of the steps until it is resumed."""
        self.running.remove(seq)
        self.paused[seq] = time.monotonic()

    def resume(self, seq: Sequence) -> None:
        seq.paused_seconds += time.monotonic() - self.paused.pop(seq)
        if seq.block_tables:
            self.running.append(seq)
        elif seq.paused_seconds < LONG_PAUSE:
            self.waiting.prepend(seq)
        else:
            self.waiting.append(seq)

    def _retire(self) -> None:
        """Blocks are reused as soon as a sequence's last step is launched: later steps run after it."""
        for seq in self.running:
            if seq.finished or seq.all_scheduled:
                self._unseat(seq)
        self.running = [seq for seq in self.running if seq.block_tables]

    def _admit(self) -> bool:
        seq = next(iter(self.waiting), None)
        if seq is None:
            return False
        # A spare block for each running sequence keeps a newcomer from being pre-empted at once.
        while not (self._free_seats and self.tables.admit(seq, spare=len(self.running))):
            if not self._preempt_paused(at_least=LONG_PAUSE):
                return False
        del self.waiting[seq]
        seq.seat, seq.counted = self._free_seats.pop(), False
        if seq.cached_tokens is None:
            seq.cached_tokens, seq.scheduled_at = seq.computed, time.monotonic()
        self.running.append(seq)
        return True

    def _advance(self, seq: Sequence, count: int) -> Work:
        start, seq.computed = seq.computed, seq.computed + count
        self.tables.publish(seq)
        scored = seq.unscored
        if scored:
            reached = max(seq.computed + 1 - scored.start, 0)
            scored, seq.unscored = scored[:reached], scored[reached:]
        caught_up = seq.computed == seq.length
        samples = caught_up and seq.length < seq.max_length
        seq.length += samples
        seq.all_scheduled = caught_up and seq.length == seq.max_length
        return Work(seq, start, seq.computed, samples, scored)

    def _preempt_newest(self) -> None:
        """It keeps its tokens, and computes again whatever the prefix cache has lost by the time it is back."""
        seq = self.running.pop()
        self._unseat(seq)
        self.waiting.prepend(seq)
        self.preemptions += 1

    def _preempt_paused(self, at_least: float) -> bool:
        """Frees the place of a sequence that has been paused for so many seconds, if there is one."""
        for seq, since in self.paused.items():
            if seq.block_tables and seq.paused_seconds + time.monotonic() - since >= at_least:
                self._unseat(seq)
                self.preemptions += 1
                return True
        return False

    def _unseat(self, seq: Sequence) -> None:
        self.tables.release(seq)
        self._free_seats.append(seq.seat)
