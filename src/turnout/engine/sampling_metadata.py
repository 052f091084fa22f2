"""Turns scheduled chunks into the arrays that the sampler takes for one step.

A "row" is a sequence's place among those that the step samples.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from turnout.config.sampling import SamplingParams
from turnout.engine.inputs import Array
from turnout.engine.scheduler import ScheduledChunk
from turnout.engine.sequence import Sequence
from turnout.structured_output.bitmask import Bitmask

HostArray: TypeAlias = NDArray[Any]

# The penalties keep one number for each token of each sequence:
#     OUTPUT_COUNT_UNIT * (its count in the output) + (IN_PROMPT if the prompt has it)
IN_PROMPT = 1
OUTPUT_COUNT_UNIT = 2

# The temperatures that float32 can divide by and multiply with.
_MIN_TEMPERATURE = 1e-5
_MAX_TEMPERATURE = 1e30
_MIN_TOP_P = 1e-30
_MAX_DRAW = 1 - 2**-24  # the largest float32 below 1


class SampledRows(NamedTuple, Generic[Array]):
    """The sampling parameters of each row."""

    hidden_indices: Array  # among the hidden states that the model returns
    req_indices: Array
    temperature: Array
    top_k: Array
    top_p: Array
    min_p: Array
    draw: Array  # uniform in [0, 1)


class Penalties(NamedTuple, Generic[Array]):
    """The rows that have penalties."""

    rows: Array
    req_indices: Array
    repetition: Array
    frequency: Array
    presence: Array


class TokenCounts(NamedTuple, Generic[Array]):
    """The token counts of the sequences whose counts the device does not have yet."""

    cleared_req_indices: Array
    req_indices: Array  # this and the others have an entry for each distinct token
    token_ids: Array
    counts: Array


class LogitBiases(NamedTuple, Generic[Array]):
    """Values to add to single logits."""

    rows: Array
    token_ids: Array
    values: Array


class TokenMasks(NamedTuple, Generic[Array]):
    """The rows that may take only some tokens."""

    rows: Array
    bitmasks: Array  # [rows, words]


class PromptTargets(NamedTuple, Generic[Array]):
    """The prompt tokens that get log-probabilities, and the hidden states that predict them."""

    hidden_indices: Array
    token_ids: Array


class RequestedTokens(NamedTuple, Generic[Array]):
    """The `logprob_token_ids` of the rows, with an entry for each token."""

    rows: Array
    token_ids: Array


class SamplingMetadata(NamedTuple):
    """What to sample and score in a step. A part is None if no sequence needs it."""

    rows: SampledRows[HostArray] | None
    penalties: Penalties[HostArray] | None
    token_counts: TokenCounts[HostArray] | None
    biases: LogitBiases[HostArray] | None
    prompt_targets: PromptTargets[HostArray] | None
    # How many of the likeliest tokens to report, or None for no log-probabilities.
    num_logprobs: int | None
    num_prompt_logprobs: int | None
    requested_tokens: RequestedTokens[HostArray] | None = None
    masks: TokenMasks[HostArray] | None = None

    def with_masks(self, bitmasks: Mapping[int, Bitmask]) -> "SamplingMetadata":
        """Returns the same with these rows' masks, which are computed later than the rest."""
        if not bitmasks:
            return self
        masks = TokenMasks(_indices(list(bitmasks)), np.stack(list(bitmasks.values())))
        return self._replace(masks=masks)


def prepare_sampling(chunks: list[ScheduledChunk], vocab_size: int) -> SamplingMetadata:
    """Returns a step's sampling metadata. Call it once a step: it draws from the RNGs."""
    seqs = []
    hidden_indices = []
    prompt_hidden_indices: list[int] = []
    prompt_token_ids: list[int] = []
    prompt_logprobs_counts = []
    num_hidden_states = 0
    for chunk in chunks:
        targets = chunk.prompt_logprob_positions
        if targets:
            # Token i is predicted by the hidden state of token i - 1.
            first = num_hidden_states + targets.start - 1 - chunk.start
            prompt_hidden_indices += range(first, first + len(targets))
            prompt_token_ids += chunk.seq.token_ids[targets.start : targets.stop]
            prompt_logprobs_counts.append(chunk.seq.params.prompt_logprobs or 0)
        num_hidden_states += chunk.num_logits
        if chunk.do_sample:
            seqs.append(chunk.seq)
            hidden_indices.append(num_hidden_states - 1)

    prompt_targets = None
    if prompt_token_ids:
        prompt_targets = PromptTargets(_indices(prompt_hidden_indices), _indices(prompt_token_ids))
    logprobs_counts = [seq.params.logprobs for seq in seqs if seq.params.logprobs is not None]
    return SamplingMetadata(
        rows=_sampled_rows(seqs, hidden_indices, vocab_size) if seqs else None,
        penalties=_penalties(seqs),
        token_counts=_take_token_counts(seqs),
        biases=_logit_biases(seqs),
        prompt_targets=prompt_targets,
        num_logprobs=max(logprobs_counts, default=None),
        num_prompt_logprobs=max(prompt_logprobs_counts, default=None),
        requested_tokens=_requested_tokens(seqs) if logprobs_counts else None,
    )


def _sampled_rows(
    seqs: list[Sequence], hidden_indices: list[int], vocab_size: int
) -> SampledRows[HostArray]:
    all_params = [seq.params for seq in seqs]
    top_k = [params.top_k if 0 < params.top_k < vocab_size else 0 for params in all_params]
    return SampledRows(
        hidden_indices=_indices(hidden_indices),
        req_indices=_indices([seq.req_index for seq in seqs]),
        temperature=_floats([_temperature(params) for params in all_params]),
        top_k=np.array(top_k, np.int32),
        top_p=_floats([max(params.top_p, _MIN_TOP_P) for params in all_params]),
        min_p=_floats([params.min_p for params in all_params]),
        draw=_floats([min(seq.rng.random(), _MAX_DRAW) for seq in seqs]),
    )


def _temperature(params: SamplingParams) -> float:
    """Returns the temperature for the sampling op, in which 0 means greedy."""
    if params.temperature < _MIN_TEMPERATURE or params.top_k == 1:
        return 0.0
    return min(params.temperature, _MAX_TEMPERATURE)


def _penalties(seqs: list[Sequence]) -> Penalties[HostArray] | None:
    rows = [row for row, seq in enumerate(seqs) if seq.has_penalties]
    if not rows:
        return None
    penalized = [seqs[row] for row in rows]
    return Penalties(
        rows=_indices(rows),
        req_indices=_indices([seq.req_index for seq in penalized]),
        repetition=_floats([seq.params.repetition_penalty for seq in penalized]),
        frequency=_floats([seq.params.frequency_penalty for seq in penalized]),
        presence=_floats([seq.params.presence_penalty for seq in penalized]),
    )


def _take_token_counts(seqs: list[Sequence]) -> TokenCounts[HostArray] | None:
    """Returns the token counts that the device lacks, and marks them as sent.

    The device counts the tokens that it samples, so a history is sent only after an admission.
    """
    new_seqs = [seq for seq in seqs if seq.has_penalties and not seq.has_token_counts_on_device]
    if not new_seqs:
        return None
    req_indices: list[int] = []
    token_ids: list[int] = []
    counts: list[int] = []
    for seq in new_seqs:
        history = Counter(dict.fromkeys(seq.prompt.token_ids, IN_PROMPT))
        for token_id in seq.output_token_ids:
            history[token_id] += OUTPUT_COUNT_UNIT
        req_indices += [seq.req_index] * len(history)
        token_ids += history.keys()
        counts += history.values()
        seq.has_token_counts_on_device = True
    return TokenCounts(
        cleared_req_indices=_indices([seq.req_index for seq in new_seqs]),
        req_indices=_indices(req_indices),
        token_ids=_indices(token_ids),
        counts=np.array(counts, np.int32),
    )


def _logit_biases(seqs: list[Sequence]) -> LogitBiases[HostArray] | None:
    """Returns each request's `logit_bias`, and a ban on its stop tokens until `min_tokens`."""
    rows: list[int] = []
    token_ids: list[int] = []
    values: list[float] = []
    for row, seq in enumerate(seqs):
        biases = seq.params.logit_bias
        # `num_tokens` already counts the token that is being sampled.
        if seq.num_tokens - seq.num_prompt_tokens <= seq.params.min_tokens:
            biases = {**(biases or {}), **dict.fromkeys(seq.stop_token_ids, -np.inf)}
        if biases:
            rows += [row] * len(biases)
            token_ids += biases.keys()
            values += biases.values()
    if not rows:
        return None
    return LogitBiases(_indices(rows), _indices(token_ids), _floats(values))


def _requested_tokens(seqs: list[Sequence]) -> RequestedTokens[HostArray] | None:
    rows: list[int] = []
    token_ids: list[int] = []
    for row, seq in enumerate(seqs):
        if seq.params.logprob_token_ids:
            rows += [row] * len(seq.params.logprob_token_ids)
            token_ids += seq.params.logprob_token_ids
    if not rows:
        return None
    return RequestedTokens(_indices(rows), _indices(token_ids))


def _indices(values: list[int]) -> HostArray:
    return np.array(values, np.int64)


def _floats(values: list[float]) -> HostArray:
    return np.array(values, np.float32)
