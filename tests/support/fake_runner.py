"""A real engine core and scheduler, on a runner that has no model."""

from collections import defaultdict

import torch

from turnout import SamplingParams
from turnout.engine.core import EngineCore
from turnout.engine.inputs import InputBuffers, StateUpdates
from turnout.engine.kv_cache.block_pool import NULL_BLOCK
from turnout.engine.kv_cache.manager import KVCacheManager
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
    A prompt token's log-probability is minus its index.
    """

    def __init__(self, spec, max_num_seqs, max_length, num_mrope_axes=0):
        self.spec = spec
        self.num_mrope_axes = num_mrope_axes
        self.states = SequenceStates(spec, max_num_seqs, max_length, torch.device("cpu"))
        self.slots = {}
        self.steps = []  # the inputs, and each token's prefix and position

    def execute_model(self, inputs):
        assert inputs.num_tokens <= self.spec.max_num_batched_tokens
        self.states.update(StateUpdates(*map(torch.from_numpy, inputs.updates)))
        batch = self.states.advance_and_make_batch(
            InputBuffers(*map(torch.from_numpy, inputs.buffers)), None
        )
        token_ids = batch.token_ids.tolist()
        for group, metadata in enumerate(batch.attn_metadata):
            prefixes = self._attend(group, metadata, token_ids)
        self.steps.append((inputs, prefixes, batch.positions.t().tolist()))
        self._hidden_states = [prefixes[index] for index in inputs.logits_indices]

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
        """Writes and reads one group's slots, and returns each token's prefix."""
        size = self.spec.block_size
        slot_mapping = metadata.slot_mapping.tolist()
        queries = []  # each token's block table and index
        for seqs in filter(None, (metadata.decode, metadata.prefill)):
            columns = (seqs.block_table, seqs.seq_lens, seqs.cu_seqlens.diff())
            for table, length, count in zip(*(column.tolist() for column in columns), strict=True):
                if length:
                    queries += [(table, index) for index in range(length - count, length)]

        def slot(table, index):
            assert table[index // size] != NULL_BLOCK
            return table[index // size] * size + index % size

        assert slot_mapping == [slot(*query) for query in queries]
        # A token may follow one that another sequence writes in this step, so low indices go first.
        prefixes = [None] * len(queries)
        for row in sorted(range(len(queries)), key=lambda row: queries[row][1]):
            table, index = queries[row]
            before = self.slots[slot(table, index - 1)][1] if index else ()
            prefixes[row] = (*before, token_ids[row])
            self.slots[slot_mapping[row]] = group, prefixes[row]
        window = self.spec.windows[group]
        for (table, index), prefix in zip(queries, prefixes, strict=True):
            for key in range(max(index + 1 - window, 0) if window else 0, index + 1):
                assert self.slots[slot(table, key)] == (group, prefix[: key + 1])
        return prefixes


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
    ):
        spec = KVCacheSpec.for_layers(windows, block_size, max_num_batched_tokens)
        self.kv_cache = KVCacheManager(spec, num_blocks + 1, prefix_caching)
        self.scheduler = Scheduler(self.kv_cache, max_num_seqs)
        self.runner = IdleRunner()
        if checked:
            self.runner = CheckingRunner(spec, max_num_seqs, max_length, num_mrope_axes)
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

    def add(self, prompt, max_tokens=1, make_mask_fn=None, **params):
        """Adds a request of one completion, and returns its sequence."""
        if not isinstance(prompt, Prompt):
            prompt = Prompt(list(prompt))
        self._num_requests += 1
        params = SamplingParams(max_tokens=max_tokens, **params)
        self.core.add_request(str(self._num_requests), prompt, params, make_mask_fn)
        return next(reversed(self.scheduler.waiting))

    def run(self, max_steps=100_000):
        for _ in range(max_steps):
            if not self.core.has_work:
                return
            for event in self.core.step():
                self.events[event.request_id].append(event)

    def output(self, seq):
        return [token_id for event in self.events[seq.request_id] for token_id in event.token_ids]
