"""The per-sequence state that stays on the device: block tables, lengths and last tokens."""

import torch

from turnout.engine.inputs import PENDING_TOKEN, InputBuffers, RecurrentUpdates, StateUpdates
from turnout.engine.kv_cache.spec import KVCacheSpec
from turnout.layers.batch import AttentionMetadata, Batch, StateMetadata
from turnout.ops.attention.op import PagedSequences
from turnout.ops.gated_delta.op import StateSequences


class SequenceStates:
    """Tensors with an entry for each running sequence, at its `req_index`.

    Index 0 is the null sequence, which padding refers to. Its length stays 0 and its block table
    holds the null block, so padding attends to nothing and writes where nothing reads.

    Entries of a block table beyond a sequence's length, or before its attention window, are stale.
    No query attends to them.
    """

    def __init__(
        self,
        spec: KVCacheSpec,
        max_num_seqs: int,
        max_seq_len: int,
        device: torch.device,
        has_recurrent_state: bool = False,
    ) -> None:
        self.spec = spec
        self.max_num_blocks = spec.num_blocks(max_seq_len)
        num_indices = 1 + max_num_seqs
        self.num_computed_tokens = torch.zeros(num_indices, dtype=torch.int32, device=device)
        # The sampler writes these, and the next step reads them before the host has seen them.
        self.last_token_ids = torch.zeros(num_indices, dtype=torch.int32, device=device)
        self.block_tables = torch.zeros(
            spec.num_groups, num_indices, self.max_num_blocks, dtype=torch.int32, device=device
        )
        self._decode_cu_seqlens = torch.arange(num_indices, dtype=torch.int32, device=device)
        self.state_slots = None
        if has_recurrent_state:
            self.state_slots = torch.zeros(num_indices, dtype=torch.int32, device=device)

    def update(self, updates: StateUpdates[torch.Tensor]) -> None:
        """Writes the lengths and new blocks that the host has sent."""
        if len(updates.length_req_indices):
            self.num_computed_tokens[updates.length_req_indices] = updates.num_computed_tokens
        if len(updates.block_req_indices):
            req_indices = updates.block_req_indices
            self.block_tables[:, req_indices, updates.block_indices] = updates.block_ids

    def update_state_slots(self, updates: RecurrentUpdates[torch.Tensor]) -> None:
        """Writes the slots of recurrent state that newly admitted sequences have."""
        assert self.state_slots is not None
        if len(updates.slot_req_indices):
            self.state_slots[updates.slot_req_indices] = updates.state_slots

    def advance_and_make_batch(
        self, inputs: InputBuffers[torch.Tensor], max_seq_len: int | None
    ) -> Batch:
        """Advances the sequences' lengths by a step, and returns the model's batch for it.

        It reads nothing on the host, so a graph can hold it. A graph passes None for `max_seq_len`,
        and gets block tables of the full width. These must stay ordinary launches: kernels with
        dependent launch read their results early (see ops/chain_code.py).
        """
        req_indices = inputs.token_req_indices
        last_token_ids = self.last_token_ids.index_select(0, req_indices)
        token_ids = torch.where(inputs.token_ids == PENDING_TOKEN, last_token_ids, inputs.token_ids)

        token_indices = self.num_computed_tokens.index_select(0, req_indices) + inputs.token_offsets
        has_mrope = len(inputs.position_shifts) > 0
        positions = token_indices + inputs.position_shifts if has_mrope else token_indices
        slot_mappings = self._slot_mappings(req_indices, token_indices)

        block_tables = self.block_tables
        if max_seq_len is not None:
            block_tables = block_tables[:, :, : self.spec.num_blocks(max_seq_len)]
        decodes = self._advance(
            block_tables,
            inputs.decode_req_indices,
            inputs.decode_query_lens,
            self._decode_cu_seqlens[: len(inputs.decode_req_indices) + 1],
        )
        prefills = self._advance(
            block_tables,
            inputs.prefill_req_indices,
            inputs.prefill_query_lens,
            inputs.prefill_cu_seqlens,
        )
        groups = [
            AttentionMetadata(slot_mappings[group], decodes[group], prefills[group])
            for group in range(self.spec.num_groups)
        ]
        if self.state_slots is None:
            return Batch(token_ids, positions, groups)
        state_metadata = StateMetadata(
            _state_sequences(self.state_slots, inputs.decode_req_indices, decodes[0]),
            _state_sequences(self.state_slots, inputs.prefill_req_indices, prefills[0]),
        )
        return Batch(token_ids, positions, groups, state_metadata=state_metadata)

    def _slot_mappings(self, req_indices: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        """Returns the KV-cache slot [groups, tokens] of each token."""
        block_size = self.spec.block_size
        # Each `torch.add(a, b, alpha=c)` is a + b * c in one kernel.
        entries = torch.add(indices // block_size, req_indices, alpha=self.max_num_blocks)
        block_ids = self.block_tables.flatten(1).index_select(1, entries)
        return torch.add(indices % block_size, block_ids, alpha=block_size)

    def _advance(
        self,
        block_tables: torch.Tensor,
        req_indices: torch.Tensor,
        query_lens: torch.Tensor,
        cu_seqlens: torch.Tensor,
    ) -> list[PagedSequences | None]:
        """Adds the queries to their sequences' lengths, and returns each group's view of those."""
        if len(req_indices) == 0:
            return [None] * self.spec.num_groups
        self.num_computed_tokens.index_add_(0, req_indices, query_lens)
        seq_lens = self.num_computed_tokens.index_select(0, req_indices)
        tables = block_tables.index_select(1, req_indices)
        return [
            PagedSequences(tables[group], seq_lens, cu_seqlens)
            for group in range(self.spec.num_groups)
        ]


def _state_sequences(
    state_slots: torch.Tensor, req_indices: torch.Tensor, paged: PagedSequences | None
) -> StateSequences | None:
    """Returns attention's sequences with their slots of recurrent state in place of blocks."""
    if paged is None:
        return None
    slots = state_slots.index_select(0, req_indices)
    return StateSequences(slots, paged.seq_lens, paged.cu_seqlens)
