"""A real engine core and scheduler, on a runner that has no model."""

import itertools
from collections import defaultdict

import numpy as np
import torch

from turnout import SamplingParams
from turnout.engine.core import EngineCore
from turnout.engine.inputs import InputBuffers, RecurrentUpdates, StateUpdates
from turnout.engine.kv_cache.block_pool import NULL_BLOCK
from turnout.engine.kv_cache.hybrid_manager import HybridCacheManager
from turnout.engine.kv_cache.manager import KVCacheManager
from turnout.engine.kv_cache.snapshots import SnapshotPolicy
from turnout.engine.kv_cache.spec import KVCacheSpec
from turnout.engine.request_validator import RequestValidator
from turnout.engine.sampler import SamplerOutput
from turnout.engine.scheduler import Scheduler
from turnout.engine.sequence_states import SequenceStates
from turnout.outputs.events import TokenLogprobs
from turnout.prompts.context_length import ContextLength
from turnout.prompts.prompt import Prompt

VOCAB_SIZE = 1 << 17


def next_token(token_ids):
    """The fake model: the next token is 0 or 1, and depends on every token before it."""
    return hash(tuple(token_ids)) >> 7 & 1


class ScriptedMaskThreads:
    """Makes each mask late by the next of `delays`, in steps. By default it allows every token."""

    def __init__(self, delays, mask_of=lambda seq: np.full(1, -1, np.int32)):
        self._mask_of = mask_of
        self._delays = iter(delays)
        self._steps_left = {}

    def collect(self, seqs):
        masks = {}
        for seq in seqs:
            was_late = self._steps_left.pop(seq, None) is not None
            delay = 0 if was_late else next(self._delays, 0)
            masks[seq] = None if delay else self._mask_of(seq)
            if delay:
                self._steps_left[seq] = delay
        return masks

    def is_ready(self, seq):
        self._steps_left[seq] -= 1
        return self._steps_left[seq] < 0

    def start(self, seq):
        pass

    def cancel(self, seq):
        pass

    def clear(self):
        self._steps_left.clear()

    def wait_briefly(self):
        pass


def alone(prompt, count):
    """Returns what the fake model generates with no engine."""
    token_ids = list(prompt)
    for _ in range(count):
        token_ids.append(next_token(token_ids))
    return token_ids[len(prompt) :]


class IdleRunner:
    """Computes nothing, and samples token 0."""

    num_mrope_axes = 0

    def execute_model(self, inputs):
        self.inputs = inputs

    def sample_tokens(self, metadata):
        num_rows = len(metadata.rows.req_indices) if metadata.rows else 0
        return lambda: SamplerOutput([0] * num_rows, [], [])

    def reset(self):
        pass


class CheckingRunner:
    """Runs `next_token` on the real device state, with a KV cache that holds whole prefixes.

    Each slot remembers the tokens up to its own, and every slot that a token attends to is checked.
    A slot of recurrent state holds its sequence's tokens so far, and is checked likewise. A prompt
    token's log-probability is minus its index.
    """

    def __init__(self, spec, max_num_seqs, max_length, num_mrope_axes=0, has_state=False):
        self.spec = spec
        self.num_mrope_axes = num_mrope_axes
        self.states = SequenceStates(spec, max_num_seqs, max_length, torch.device("cpu"), has_state)
        self.slots = {}
        self.state_slots = {}
        self._kept_hidden_states = {}
        self.steps = []  # the inputs, and each token's prefix and position

    def execute_model(self, inputs):
        assert inputs.num_tokens <= self.spec.max_num_batched_tokens
        self.states.update(StateUpdates(*map(torch.from_numpy, inputs.updates)))
        recurrent = inputs.recurrent
        if recurrent:
            self.states.update_state_slots(RecurrentUpdates(*map(torch.from_numpy, recurrent)))
            for source, destination in recurrent.slot_copies.tolist():
                self.state_slots[destination] = self.state_slots[source]
        batch = self.states.advance_and_make_batch(
            InputBuffers(*map(torch.from_numpy, inputs.buffers)), None
        )
        token_ids = batch.token_ids.tolist()
        for group, metadata in enumerate(batch.attn_metadata):
            prefixes = self._attend(group, metadata, token_ids)
        if batch.state_metadata:
            self._advance_states(batch.state_metadata, prefixes)
        self.steps.append((inputs, prefixes, batch.positions.t().tolist()))
        self._hidden_states = [prefixes[index] for index in inputs.logits_indices]
        if recurrent:
            for row, index in zip(recurrent.saved_rows, recurrent.saved_req_indices, strict=True):
                self._kept_hidden_states[index] = self._hidden_states[row]
            restored = zip(recurrent.restored_rows, recurrent.restored_req_indices, strict=True)
            for row, index in restored:
                self._hidden_states[row] = self._kept_hidden_states[index]

    def sample_tokens(self, metadata):
        token_ids = []
        if metadata.rows:
            token_ids = [next_token(self._hidden_states[i]) for i in metadata.rows.hidden_indices]
            assert len(set(metadata.rows.req_indices)) == len(token_ids)
            self.states.last_token_ids[metadata.rows.req_indices] = torch.tensor(token_ids).int()
        prompt_logprobs = [
            TokenLogprobs(token_id, -len(self._hidden_states[index]), 1, [], [])
            for index, token_id in zip(*metadata.prompt_targets or ((), ()), strict=True)
        ]
        return lambda: SamplerOutput(token_ids, [], prompt_logprobs)

    def reset(self):
        pass

    def _attend(self, group, metadata, token_ids):
        """Writes and reads one group's slots. Returns each token's prefix, or None for padding."""
        size = self.spec.block_size
        slot_mapping = metadata.slot_mapping.tolist()
        queries = {}  # each row's block table and index
        for seqs in filter(None, (metadata.decode, metadata.prefill)):
            for table, rows, start in _live_sequences(seqs, seqs.block_table):
                queries |= {row: (table, start + offset) for offset, row in enumerate(rows)}

        def slot(table, index):
            assert table[index // size] != NULL_BLOCK
            return table[index // size] * size + index % size

        rows = range(len(token_ids))
        assert slot_mapping == [slot(*queries[row]) if row in queries else 0 for row in rows]
        # A token may follow one that another sequence writes in this step, so low indices go first.
        prefixes = [None] * len(token_ids)
        for row in sorted(queries, key=lambda row: queries[row][1]):
            table, index = queries[row]
            before = self.slots[slot(table, index - 1)][1] if index else ()
            prefixes[row] = (*before, token_ids[row])
            self.slots[slot_mapping[row]] = group, prefixes[row]
        window = self.spec.windows[group]
        for row, (table, index) in queries.items():
            for key in range(max(index + 1 - window, 0) if window else 0, index + 1):
                assert self.slots[slot(table, key)] == (group, prefixes[row][: key + 1])
        return prefixes

    def _advance_states(self, metadata, prefixes):
        """Checks that each sequence has a slot of its own, with exactly its earlier tokens."""
        advanced = {}
        for seqs in filter(None, metadata):
            for slot, rows, start in _live_sequences(seqs, seqs.slots):
                assert slot and slot not in advanced
                assert start == 0 or self.state_slots[slot] == prefixes[rows[0]][:-1]
                advanced[slot] = prefixes[rows[-1]]
        self.state_slots |= advanced


def _live_sequences(seqs, places):
    """Yields the entry of `places`, the rows and the first position of all but the padding."""
    bounds = itertools.pairwise(seqs.cu_seqlens.tolist())
    for place, length, bound in zip(places.tolist(), seqs.seq_lens.tolist(), bounds, strict=True):
        rows = range(*bound)
        if length:
            yield place, rows, length - len(rows)


class FakeEngine:
    """An engine core, and each request's events so far."""

    def __init__(
        self,
        num_blocks,
        windows=(None,),
        block_size=4,
        max_num_batched_tokens=64,
        max_num_seqs=8,
        max_length=1 << 17,
        prefix_caching=True,
        overlap=True,
        checked=False,
        num_mrope_axes=0,
        num_state_slots=0,
        policy=None,
        scheduling_policy="priority",
    ):
        """With `num_state_slots`, the model is a hybrid."""
        spec = KVCacheSpec.for_layers(windows, block_size, max_num_batched_tokens)
        if num_state_slots:
            self.kv_cache = HybridCacheManager(
                spec,
                num_blocks + 1,
                prefix_caching,
                num_state_slots + 1,
                policy or SnapshotPolicy(),
            )
        else:
            self.kv_cache = KVCacheManager(spec, num_blocks + 1, prefix_caching)
        self.scheduler = Scheduler(self.kv_cache, max_num_seqs, scheduling_policy)
        self.runner = IdleRunner()
        if checked:
            self.runner = CheckingRunner(
                spec, max_num_seqs, max_length, num_mrope_axes, num_state_slots > 0
            )
        validator = RequestValidator(
            vocab_size=VOCAB_SIZE,
            eos_token_ids=frozenset(),
            context_length=ContextLength(max_model_len=max_length, cache_length=max_length),
            max_logprobs=0,
            seed=0,
        )
        self.core = EngineCore(validator, self.scheduler, self.runner, overlap)
        self.events = defaultdict(list)
        self._num_requests = 0

    def add(self, prompt, max_tokens=1, make_mask_fn=None, priority=0, **params):
        """Adds a request, and returns the sequence of its last completion."""
        if not isinstance(prompt, Prompt):
            prompt = Prompt(list(prompt))
        self._num_requests += 1
        params = SamplingParams(max_tokens=max_tokens, **params)
        request_id = str(self._num_requests)
        self.core.add_request(request_id, prompt, params, make_mask_fn, priority=priority)
        return self.core._unfinished[request_id, params.n - 1]

    def run(self, max_steps=100_000):
        for _ in range(max_steps):
            if not self.core.has_work:
                return
            for event in self.core.step():
                self.events[event.request_id].append(event)

    def output(self, seq):
        events = [event for event in self.events[seq.request_id] if event.index == seq.index]
        return [token_id for event in events for token_id in event.token_ids]
