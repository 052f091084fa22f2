"""Continuous batching with chunked prefill: chooses each step's tokens.

Sequences are served by priority, where a lower value is more urgent, and then first come, first
served. The scheduler is plain Python, with no tensors.
"""

import bisect
import time
from operator import attrgetter
from typing import NamedTuple

from turnout.engine.kv_cache.manager import KVCacheManager
from turnout.engine.sequence import NULL_REQ_INDEX, Sequence
from turnout.engine.waiting_queue import WaitingQueue

# The total paused time after which a sequence gives up its blocks to waiting ones.
LONG_PAUSE_SECONDS = 1.0
_priority_of = attrgetter("priority")


class ScheduledChunk(NamedTuple):
    """Tokens [start, stop) of one sequence, which one step computes."""

    seq: Sequence
    start: int
    stop: int
    do_sample: bool  # the last token's logits give the sequence's next token
    prompt_logprob_positions: range  # the prompt tokens that this chunk's logits score

    @property
    def num_logits(self) -> int:
        """How many of its last tokens' hidden states the model returns."""
        return self.stop - self.start if self.prompt_logprob_positions else 1


class Scheduler:
    """Keeps the waiting, running and paused sequences.

    A sequence advances when it is scheduled, not when its step ends. So a step can be scheduled
    while the device still runs the one before.
    """

    def __init__(self, kv_cache: KVCacheManager, max_num_seqs: int, policy: str = "auto") -> None:
        """The `policy` "fcfs" gives every sequence the same priority."""
        self._policy = policy
        self.kv_cache = kv_cache
        self.max_num_seqs = max_num_seqs
        self.max_num_batched_tokens = kv_cache.spec.max_num_batched_tokens
        self.reset()

    def reset(self) -> None:
        """Drops every sequence, and empties the KV cache."""
        self.kv_cache.reset()
        self.waiting = WaitingQueue()
        self.running: list[Sequence] = []  # by priority, and then the oldest first
        # Sequences that wait for a slow grammar's mask, with the time at which each was paused.
        # They keep their blocks until others need them.
        self.paused: dict[Sequence, float] = {}
        self.num_preemptions = 0
        self._free_req_indices = list(range(self.max_num_seqs, NULL_REQ_INDEX, -1))

    @property
    def has_sequences(self) -> bool:
        return bool(self.running or self.waiting or self.paused)

    def add(self, seq: Sequence) -> None:
        if self._policy == "fcfs":
            seq.priority = 0
        self.waiting.append(seq)

    def schedule(self) -> list[ScheduledChunk]:
        """Returns the next step's chunks: the decodes, and then the prefills."""
        self.kv_cache.save_snapshots()
        self._free_finished()
        chunks = []
        token_budget = self.max_num_batched_tokens
        preempted = False

        # Running sequences come first.
        index = 0
        while token_budget and index < len(self.running):
            seq = self.running[index]
            num_new_tokens = seq.num_tokens - seq.num_computed_tokens
            if num_new_tokens > 1:
                num_new_tokens = self._chunk_length(seq, token_budget - self._num_less_urgent(seq))
            has_room = self.kv_cache.allocate_slots(seq, num_new_tokens)
            if not has_room:
                self._preempt(self._find_victim())
                preempted = True
                continue
            chunks.append(self._advance(seq, num_new_tokens))
            token_budget -= num_new_tokens
            index += 1

        # Then waiting ones are admitted, but not in a step that has preempted. The victim may now
        # lead the queue, and its newest token, which it needs, may still be on the device.
        if self.waiting and not preempted:
            chunks += self._schedule_waiting(token_budget)

        # Any chunk of one token counts as a decode. The longest contexts go first, so that none is
        # left running alone at the end of the attention kernel.
        decodes = [chunk for chunk in chunks if chunk.stop - chunk.start == 1]
        prefills = [chunk for chunk in chunks if chunk.stop - chunk.start > 1]
        decodes.sort(key=lambda chunk: chunk.stop, reverse=True)
        return decodes + prefills

    def finish(self, seq: Sequence) -> None:
        """Ends a sequence. A running one is freed when the next step is scheduled."""
        seq.is_finished = True
        self.waiting.discard(seq)
        if seq in self.paused:
            del self.paused[seq]
            if seq.is_resident:
                self._free(seq)

    def pause(self, seq: Sequence) -> None:
        """Leaves a running sequence out of the steps until it is resumed."""
        self.running.remove(seq)
        self.paused[seq] = time.monotonic()

    def resume(self, seq: Sequence) -> None:
        """Ends a pause. A sequence that was preempted meanwhile must be admitted again."""
        paused_at = self.paused.pop(seq)
        seq.paused_seconds += time.monotonic() - paused_at
        if seq.is_resident:
            bisect.insort(self.running, seq, key=_priority_of)
        elif seq.paused_seconds < LONG_PAUSE_SECONDS:
            self.waiting.prepend(seq)
        else:
            self.waiting.append(seq)

    def _schedule_waiting(self, token_budget: int) -> list[ScheduledChunk]:
        """Admits waiting sequences while there is room, and returns their first chunks.

        One that awaits a snapshot lets those behind it pass, but keeps its place in the queue and a
        claim on a `req_index`.
        """
        chunks = []
        skipped: list[Sequence] = []
        while token_budget and self.waiting:
            seq = self.waiting.peek()
            has_req_index = len(self._free_req_indices) > len(skipped)
            if has_req_index and self.kv_cache.awaits_snapshot(seq):
                self.waiting.discard(seq)
                skipped.append(seq)
                continue
            admitted = has_req_index and self._admit(seq)
            if not admitted:
                victim = self._find_long_paused()
                if victim is None:
                    break
                self._preempt(victim)
                continue
            num_new_tokens = self._chunk_length(seq, token_budget)
            has_room = self.kv_cache.allocate_slots(seq, num_new_tokens)
            assert has_room, "admission leaves room for all of a sequence's tokens"
            chunks.append(self._advance(seq, num_new_tokens))
            token_budget -= num_new_tokens

        for seq in reversed(skipped):
            self.waiting.prepend(seq)
        return chunks

    def _chunk_length(self, seq: Sequence, token_budget: int) -> int:
        """Returns how many of a sequence's tokens this step computes, which is at least one."""
        num_new_tokens = min(seq.num_tokens - seq.num_computed_tokens, max(token_budget, 1))
        if seq.snapshot_positions:
            return self.kv_cache.limit_chunk(seq, num_new_tokens)
        return num_new_tokens

    def _num_less_urgent(self, seq: Sequence) -> int:
        """Returns how many running sequences come after a sequence's priority.

        Its prefill leaves a token for each of them, so that their streams do not stall.
        """
        return len(self.running) - bisect.bisect_right(self.running, seq.priority, key=_priority_of)

    def _free_finished(self) -> None:
        """Frees the running sequences that need no more steps.

        Their last step may still be running. Reusing their blocks is safe, because the device runs
        steps in order.
        """
        still_running = []
        for seq in self.running:
            if seq.is_finished or seq.is_fully_scheduled:
                self._free(seq)
            else:
                still_running.append(seq)
        self.running = still_running

    def _admit(self, seq: Sequence) -> bool:
        """Moves the next waiting sequence to the running ones. Returns whether there was room."""
        # A spare block for each running sequence keeps the new one from being preempted at once.
        fits = self.kv_cache.admit(seq, num_spare_blocks=len(self.running))
        if not fits:
            return False
        self.waiting.advance()
        bisect.insort(self.running, seq, key=_priority_of)
        seq.assign_req_index(self._free_req_indices.pop())
        if seq.num_cached_tokens is None:
            seq.num_cached_tokens = seq.num_computed_tokens
            seq.stats.scheduled_ts = seq.stats.scheduled_ts or time.monotonic()
        return True

    def _advance(self, seq: Sequence, num_new_tokens: int) -> ScheduledChunk:
        """Counts a sequence's next tokens as computed, and returns their chunk."""
        start = seq.num_computed_tokens
        stop = start + num_new_tokens
        seq.num_computed_tokens = stop
        self.kv_cache.cache_full_blocks(seq)

        # A token's logits give the next token's log-probability, so the chunk reaches token `stop`.
        prompt_logprob_positions = seq.pending_prompt_logprobs
        if prompt_logprob_positions:
            num_reached = max(stop + 1 - prompt_logprob_positions.start, 0)
            seq.pending_prompt_logprobs = prompt_logprob_positions[num_reached:]
            prompt_logprob_positions = prompt_logprob_positions[:num_reached]

        is_last_chunk = stop == seq.num_tokens
        do_sample = is_last_chunk and seq.num_tokens < seq.max_total_tokens
        if do_sample:
            # A place for the token being sampled, as with vLLM's num_output_placeholders.
            seq.num_tokens += 1
        seq.is_fully_scheduled = is_last_chunk and seq.num_tokens == seq.max_total_tokens
        return ScheduledChunk(seq, start, stop, do_sample, prompt_logprob_positions)

    def _find_victim(self) -> Sequence:
        """Returns the least urgent sequence with blocks: a paused one, or else the newest."""
        paused = [seq for seq in self.paused if seq.is_resident]
        return max([*paused, self.running[-1]], key=_priority_of)

    def _find_long_paused(self) -> Sequence | None:
        """Returns a sequence that holds blocks and has been paused for a long time in all."""
        for seq, paused_at in self.paused.items():
            seconds = seq.paused_seconds + time.monotonic() - paused_at
            if seq.is_resident and seconds >= LONG_PAUSE_SECONDS:
                return seq
        return None

    def _preempt(self, seq: Sequence) -> None:
        """Frees a running or paused sequence's blocks.

        It keeps its tokens, and later recomputes whatever the prefix cache has lost by then.
        """
        self._free(seq)
        self.num_preemptions += 1
        seq.stats.num_preemptions += 1
        if seq not in self.paused:
            self.running.remove(seq)
            self.waiting.prepend(seq)

    def _free(self, seq: Sequence) -> None:
        self.kv_cache.free(seq)
        self._free_req_indices.append(seq.req_index)
        seq.req_index = NULL_REQ_INDEX
