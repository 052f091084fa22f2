"""Runs known tokens through an engine, and gives the logits that predict each of them.

The steps are scheduled and run as a request's are, with the same graphs, kernels and KV cache.
Only the sampler is left out.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from turnout.config.sampling import SamplingParams
from turnout.engine.core import EngineCore
from turnout.engine.sampler import prompt_logprobs_batch_size
from turnout.engine.scheduler import ScheduledChunk
from turnout.engine.sequence import Sequence
from turnout.prompts.prompt import Prompt

_ROWS_AT_ONCE = prompt_logprobs_batch_size(max_num_seqs=1)  # every engine has memory for these


class Predictions(NamedTuple):
    """Some rows of one step's logits, and the tokens that they predict."""

    logits: torch.Tensor  # [rows, vocab_size], on the device
    sequences: list[int]  # of each row, as an index into the lists of tokens
    positions: list[int]  # in that sequence; never 0, since nothing predicts the first token
    step_tokens: int  # the size of the whole step, by which its kernels were chosen


def predict_by_prefill(core: EngineCore, token_lists: list[list[int]]) -> Iterator[Predictions]:
    """Yields the logits from running each list of tokens alone, as a prompt."""
    for index, token_ids in enumerate(token_lists):
        core.reset()
        _add_sequence(core, index, token_ids, prompt_len=len(token_ids))
        yield from _run_steps(core, token_lists)


def predict_by_decode(core: EngineCore, token_lists: list[list[int]]) -> Iterator[Predictions]:
    """Yields the logits from running the lists together, with one token of each in a step."""
    core.reset()
    for index, token_ids in enumerate(token_lists):
        _add_sequence(core, index, token_ids, prompt_len=1)
    yield from _run_steps(core, token_lists)


def _add_sequence(core: EngineCore, index: int, token_ids: list[int], prompt_len: int) -> None:
    seq = Sequence(
        request_id=str(index),
        index=0,
        prompt=Prompt(token_ids[:prompt_len]),
        params=SamplingParams(prompt_logprobs=0),  # so that every token's hidden state is kept
        max_total_tokens=len(token_ids),
        stop_token_ids=frozenset(),
        seed="",
    )
    core.scheduler.add(seq)


def _run_steps(core: EngineCore, token_lists: list[list[int]]) -> Iterator[Predictions]:
    runner = core.runner
    while core.scheduler.has_sequences:
        chunks = core.scheduler.schedule()
        if not chunks:  # it has freed the last sequences
            continue
        core.execute_model(chunks)
        step_tokens = sum(chunk.stop - chunk.start for chunk in chunks)
        targets = list(_targets(chunks))
        for start in range(0, len(targets), _ROWS_AT_ONCE):
            rows, sequences, positions = zip(*targets[start : start + _ROWS_AT_ONCE], strict=True)
            logits = runner.compute_logits(np.array(rows, np.int64))
            yield Predictions(logits, list(sequences), list(positions), step_tokens)

        for chunk in chunks:
            if chunk.do_sample:  # the known token takes the place of a sampled one
                chunk.seq.token_ids.append(token_lists[int(chunk.seq.request_id)][chunk.stop])


def _targets(chunks: list[ScheduledChunk]) -> Iterator[tuple[int, int, int]]:
    """Yields the hidden state's row, the sequence and the position of each predicted token."""
    end_row = 0
    for chunk in chunks:
        end_row += chunk.num_logits
        positions = list(chunk.prompt_logprob_positions)
        if chunk.do_sample:
            positions.append(chunk.stop)
        for position in positions:
            # The chunk's last hidden state predicts the token at `chunk.stop`.
            yield end_row - 1 - (chunk.stop - position), int(chunk.seq.request_id), position
