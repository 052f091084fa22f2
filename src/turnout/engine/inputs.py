"""Turns scheduled chunks into the arrays that the host sends to the device for one step.

Block tables, lengths and last tokens stay on the device (see `sequence_states.py`), so these arrays
hold only the step's own tokens and what has changed. They hold no `Sequence` objects, and so
eager steps, CUDA graphs and the other tensor-parallel ranks all take the same ones.
"""

import itertools
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from turnout.engine.kv_cache.manager import StateCopy
from turnout.engine.scheduler import ScheduledChunk
from turnout.engine.sequence import NULL_REQ_INDEX
from turnout.multimodal.items import Placeholder

Int32s: TypeAlias = NDArray[np.int32]
Array = TypeVar("Array")  # a NumPy array on the host, or a tensor on the device
PENDING_TOKEN = -1  # stands for a sequence's last sampled token, which is still on the device


class InputBuffers(NamedTuple, Generic[Array]):
    """The inputs of a forward pass, all int32. `padding_buffers` gives their shapes and padding.

    The decodes' tokens come first, then the prefills'. Prefill attention is given all the tokens,
    and skips the decodes' as one leading sequence of padding. With decodes of the sequences 4 and
    7, and a prefill of three tokens of sequence 2:

        token_req_indices    [4, 7, 2, 2, 2]
        token_offsets        [0, 0, 0, 1, 2]
        decode_req_indices   [4, 7]
        prefill_req_indices  [0, 2]     the null sequence comes first,
        prefill_cu_seqlens   [0, 2, 5]  and spans the decodes' tokens,
        prefill_query_lens   [0, 3]     but gains no length from them
    """

    token_ids: Array
    token_req_indices: Array  # each token's sequence
    token_offsets: Array  # each token's place in its chunk
    position_shifts: Array  # MRoPE positions less the tokens' indices; no rows for plain RoPE
    decode_req_indices: Array
    decode_query_lens: Array  # 1, or 0 for padding
    prefill_req_indices: Array
    prefill_query_lens: Array
    prefill_cu_seqlens: Array  # the token at which each prefill begins, and the last one's end


def padding_buffers(
    num_tokens: int, num_decodes: int, num_prefills: int, num_mrope_axes: int
) -> InputBuffers[Int32s]:
    """Returns the inputs of a step that is all padding, which a graph's inputs are laid over."""
    return InputBuffers(
        token_ids=np.zeros(num_tokens, np.int32),
        token_req_indices=np.full(num_tokens, NULL_REQ_INDEX, np.int32),
        token_offsets=np.zeros(num_tokens, np.int32),
        position_shifts=np.zeros((num_mrope_axes, num_tokens), np.int32),
        decode_req_indices=np.full(num_decodes, NULL_REQ_INDEX, np.int32),
        decode_query_lens=np.zeros(num_decodes, np.int32),
        prefill_req_indices=np.full(num_prefills, NULL_REQ_INDEX, np.int32),
        prefill_query_lens=np.zeros(num_prefills, np.int32),
        prefill_cu_seqlens=_int32s([0] + [num_tokens] * num_prefills),
    )


class StateUpdates(NamedTuple, Generic[Array]):
    """What the host writes to the device's per-sequence state before a step.

    The indices are int64, as PyTorch wants them, and the values are int32.
    """

    # Sequences that were just admitted, or set back by a token.
    length_req_indices: Array
    num_computed_tokens: Array
    # The block tables' new entries.
    block_req_indices: Array
    block_indices: Array
    block_ids: Array  # [groups, entries]


class RecurrentUpdates(NamedTuple, Generic[Array]):
    """What a step of a hybrid model needs beyond `StateUpdates`. All but `state_slots` are int64.

    A grammar's mask may be late, and its sequence's token is then sampled again in a later step.
    The state has passed that token, so the model cannot run it again. Each such sequence therefore
    keeps its last hidden state. Its row of the later step is padding, and gets that as its result.
    """

    # Sequences that were just admitted.
    slot_req_indices: Array
    state_slots: Array
    slot_copies: Array  # [copies, 2]: sources and destinations, which are copied in this order
    # Rows of the hidden states that the step returns, and the sequences whose they are.
    saved_rows: Array
    saved_req_indices: Array
    restored_rows: Array
    restored_req_indices: Array


class StepInputs(NamedTuple):
    """All that a rank needs for a step's forward pass."""

    buffers: InputBuffers[Int32s]
    updates: StateUpdates[NDArray[Any]]
    logits_indices: Int32s  # the tokens whose hidden states the model returns
    placeholders: list[Placeholder]  # of media, counted in the step's tokens
    # The lengths after this step, for attention kernels that read them on the host.
    decode_seq_lens: Int32s
    prefill_seq_lens: Int32s
    recurrent: RecurrentUpdates[NDArray[Any]] | None = None  # None if it would be empty

    @property
    def num_tokens(self) -> int:
        return len(self.buffers.token_ids)


def prepare_inputs(
    chunks: list[ScheduledChunk], num_mrope_axes: int, state_copies: list[StateCopy] | None
) -> StepInputs:
    """Returns a step's inputs. Call it once a step: it marks the state updates as sent.

    `state_copies` is None for a model with no recurrent state.
    """
    recurrent = None if state_copies is None else _recurrent_updates(chunks, state_copies)
    query_lens = [chunk.stop - chunk.start for chunk in chunks]
    seq_lens = [chunk.stop for chunk in chunks]
    req_indices = [chunk.seq.req_index for chunk in chunks]
    cu_seqlens = [0, *itertools.accumulate(query_lens)]
    num_tokens = cu_seqlens[-1]
    num_decodes = query_lens.count(1)
    has_prefills = num_decodes < len(chunks)
    null_req_index = [NULL_REQ_INDEX] if has_prefills else []
    null_length = [0] if has_prefills else []

    decode_query_lens = np.ones(num_decodes, np.int32)
    if recurrent is not None:
        for row in recurrent.restored_rows:  # each is a decode, and becomes padding
            req_indices[row] = NULL_REQ_INDEX
            seq_lens[row] = 0
            decode_query_lens[row] = 0
            # The device's count has passed this token already, and must not be set back.
            chunks[row].seq.num_computed_on_device = chunks[row].start

    token_ids: list[int] = []
    logits_indices: list[int] = []
    for chunk in chunks:
        known_token_ids = chunk.seq.token_ids
        token_ids += known_token_ids[chunk.start : chunk.stop]
        if chunk.stop > len(known_token_ids):
            token_ids.append(PENDING_TOKEN)
        logits_indices += range(len(token_ids) - chunk.num_logits, len(token_ids))

    chunk_starts = np.repeat(_int32s(cu_seqlens[:-1]), query_lens)
    buffers = InputBuffers(
        token_ids=_int32s(token_ids),
        token_req_indices=np.repeat(_int32s(req_indices), query_lens),
        token_offsets=np.arange(num_tokens, dtype=np.int32) - chunk_starts,
        position_shifts=_position_shifts(chunks, cu_seqlens, num_mrope_axes),
        decode_req_indices=_int32s(req_indices[:num_decodes]),
        decode_query_lens=decode_query_lens,
        prefill_req_indices=_int32s(null_req_index + req_indices[num_decodes:]),
        prefill_query_lens=_int32s(null_length + query_lens[num_decodes:]),
        prefill_cu_seqlens=_int32s([0, *cu_seqlens[num_decodes:]] if has_prefills else [0]),
    )
    return StepInputs(
        buffers=buffers,
        updates=_take_state_updates(chunks),
        logits_indices=_int32s(logits_indices),
        placeholders=_placeholders(chunks, cu_seqlens),
        decode_seq_lens=_int32s(seq_lens[:num_decodes]),
        prefill_seq_lens=_int32s(null_length + seq_lens[num_decodes:]),
        recurrent=recurrent,
    )


def _recurrent_updates(
    chunks: list[ScheduledChunk], state_copies: list[StateCopy]
) -> RecurrentUpdates[NDArray[Any]] | None:
    """Returns what a hybrid model's step needs, or None if that is nothing, as in most decodes."""
    admitted = []
    saved: dict[int, int] = {}  # the req_index of each row
    restored: dict[int, int] = {}
    last_row = -1
    for chunk in chunks:
        seq = chunk.seq
        last_row += chunk.num_logits
        if seq.num_computed_on_device is None:
            admitted.append(seq)
        if seq.num_computed_on_device == chunk.stop:
            restored[last_row] = seq.req_index
        elif seq.has_grammar and chunk.do_sample:
            saved[last_row] = seq.req_index
    if not (admitted or state_copies or saved or restored):
        return None

    return RecurrentUpdates(
        slot_req_indices=np.array([seq.req_index for seq in admitted], np.int64),
        state_slots=_int32s([seq.state_slot for seq in admitted]),
        slot_copies=np.array(state_copies, np.int64).reshape(-1, 2),
        saved_rows=np.array(list(saved), np.int64),
        saved_req_indices=np.array(list(saved.values()), np.int64),
        restored_rows=np.array(list(restored), np.int64),
        restored_req_indices=np.array(list(restored.values()), np.int64),
    )


def _take_state_updates(chunks: list[ScheduledChunk]) -> StateUpdates[NDArray[Any]]:
    """Returns what the device's state lacks for these chunks, and marks that as sent."""
    length_req_indices = []
    num_computed_tokens = []
    block_req_indices: list[int] = []
    block_indices: list[int] = []
    block_ids: list[list[int]] = [[] for _ in chunks[0].seq.block_tables]
    for chunk in chunks:
        seq = chunk.seq
        if seq.num_computed_on_device != chunk.start:
            length_req_indices.append(seq.req_index)
            num_computed_tokens.append(chunk.start)
        seq.num_computed_on_device = chunk.stop  # the step itself advances the device's count

        new_indices = range(seq.num_blocks_on_device, seq.num_blocks)
        if new_indices:
            block_req_indices += [seq.req_index] * len(new_indices)
            block_indices += new_indices
            for group_ids, table in zip(block_ids, seq.block_tables, strict=True):
                group_ids += table[new_indices.start :]
            seq.num_blocks_on_device = new_indices.stop

    return StateUpdates(
        length_req_indices=np.array(length_req_indices, np.int64),
        num_computed_tokens=np.array(num_computed_tokens, np.int32),
        block_req_indices=np.array(block_req_indices, np.int64),
        block_indices=np.array(block_indices, np.int64),
        block_ids=np.array(block_ids, np.int32),
    )


def _position_shifts(chunks: list[ScheduledChunk], cu_seqlens: list[int], num_axes: int) -> Int32s:
    shifts = np.zeros((num_axes, cu_seqlens[-1]), np.int32)
    if num_axes == 0:
        return shifts
    for chunk, (first, last) in zip(chunks, itertools.pairwise(cu_seqlens), strict=True):
        prompt = chunk.seq.prompt
        if prompt.positions is None:
            continue
        if chunk.start < chunk.seq.num_prompt_tokens:
            shifts[:, first:last] = prompt.position_shifts(chunk.start, chunk.stop)
        else:
            shifts[:, first:last] = prompt.position_delta
    return shifts


def _placeholders(chunks: list[ScheduledChunk], cu_seqlens: list[int]) -> list[Placeholder]:
    placeholders = []
    for chunk, first in zip(chunks, cu_seqlens, strict=False):
        prompt = chunk.seq.prompt
        if prompt.placeholders and chunk.start < chunk.seq.num_prompt_tokens:
            for placeholder in prompt.placeholders_within(chunk.start, chunk.stop):
                placeholders.append(placeholder.moved(first - chunk.start))
    return placeholders


def _int32s(values: list[int]) -> Int32s:
    return np.array(values, np.int32)
