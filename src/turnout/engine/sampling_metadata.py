"""The sampler's part of a step as plain arrays."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from turnout.config.sampling import SamplingParams
from turnout.engine.scheduler import Work
from turnout.engine.sequence import Sequence

IN_PROMPT, PER_OUTPUT = 1, 2  # what a token adds to its penalty count
_GREEDY_BELOW, _HOTTEST = 1e-5, 1e30  # temperatures that float32 can divide by and multiply with
_LAST_DRAW = 1 - 2**-24  # the largest float32 below 1


class SamplingStep(NamedTuple):
    """A group of `arrays` is left out where no sequence needs it. A row is a place among the tokens sampled.

    sample_from                                  the step's outputs whose logits are sampled
    temperature, top_k, top_p, min_p, draw       for each row
    penalty_{rows, seats, repetition, frequency, presence}
    reset_seats, count_{seats, tokens, values}   penalty counts of the sequences that have just sat down
    bias_{rows, tokens, values}
    score_from, score_tokens                     the step's outputs whose logits score a prompt token, and that token
    """

    arrays: dict[str, NDArray[Any]]
    logprobs: (
        int | None
    )  # how many of the likeliest tokens to report; None for no log-probabilities
    prompt_logprobs: int | None


def describe_sampling(work: list[Work], vocab_size: int) -> SamplingStep:
    """Takes a draw from each sampled sequence's stream, and notes which row its token will be in."""
    sampled: list[Sequence] = []
    sample_from: list[int] = []
    score_from: list[int] = []
    score_tokens: list[int] = []
    end = 0
    for each in work:
        seq, start, _, samples, scored = each
        if scored:
            score_from += range(end + scored.start - 1 - start, end + scored.stop - 1 - start)
            score_tokens += seq.tokens[scored.start : scored.stop]
        end += each.outputs
        if samples:
            seq.sampled_row = len(sampled)
            sampled.append(seq)
            sample_from.append(end - 1)
    params = [seq.params for seq in sampled]
    arrays: dict[str, NDArray[Any]] = dict(
        sample_from=_indices(sample_from),
        temperature=_floats([_temperature(each) for each in params]),
        top_k=np.array(
            [each.top_k if 0 < each.top_k < vocab_size else 0 for each in params], np.int32
        ),
        top_p=_floats([max(each.top_p, 1e-30) for each in params]),
        min_p=_floats([each.min_p for each in params]),
        draw=_floats([min(seq.random.random(), _LAST_DRAW) for seq in sampled]),
        score_from=_indices(score_from),
        score_tokens=_indices(score_tokens),
        **_penalties([seq for seq in sampled if seq.penalised]),
        **_biases(sampled),
    )
    return SamplingStep(
        {name: array for name, array in arrays.items() if array.size},
        max((each.logprobs for each in params if each.logprobs is not None), default=None),
        max((each.seq.params.prompt_logprobs or 0 for each in work if each.scored), default=None),
    )


def _temperature(params: SamplingParams) -> float:
    return (
        0.0
        if params.temperature < _GREEDY_BELOW or params.top_k == 1
        else min(params.temperature, _HOTTEST)
    )


def _penalties(seqs: list[Sequence]) -> dict[str, NDArray[Any]]:
    """The device counts the tokens that it samples, so a history is sent only when a sequence sits down."""
    if not seqs:
        return {}
    newcomers = [seq for seq in seqs if not seq.counted]
    counts: list[tuple[int, int, int]] = []
    for seq in newcomers:
        history = Counter(dict.fromkeys(seq.prompt.token_ids, IN_PROMPT))
        for token in seq.tokens[seq.prompt_length :]:
            history[token] += PER_OUTPUT
        counts += ((seq.seat, token, value) for token, value in history.items())
        seq.counted = True
    seats, tokens, values = _indices(counts).reshape(-1, 3).T
    return dict(
        penalty_rows=_indices([seq.sampled_row for seq in seqs]),
        penalty_seats=_indices([seq.seat for seq in seqs]),
        penalty_repetition=_floats([seq.params.repetition_penalty for seq in seqs]),
        penalty_frequency=_floats([seq.params.frequency_penalty for seq in seqs]),
        penalty_presence=_floats([seq.params.presence_penalty for seq in seqs]),
        reset_seats=_indices([seq.seat for seq in newcomers]),
        count_seats=seats,
        count_tokens=tokens,
        count_values=values.astype(np.int32),
    )


def _biases(seqs: list[Sequence]) -> dict[str, NDArray[Any]]:
    biases: dict[tuple[int, int], float] = {}
    for row, seq in enumerate(seqs):
        if seq.params.logit_bias:
            biases |= {(row, token): bias for token, bias in seq.params.logit_bias.items()}
        if seq.length - seq.prompt_length <= seq.params.min_tokens:
            biases |= {(row, token): -np.inf for token in seq.stop_token_ids}
    if not biases:
        return {}
    rows, tokens = _indices(list(biases)).reshape(-1, 2).T
    return dict(bias_rows=rows, bias_tokens=tokens, bias_values=_floats(list(biases.values())))


def _indices(values: list[Any]) -> NDArray[np.int64]:
    return np.array(values, np.int64)


def _floats(values: list[float]) -> NDArray[np.float32]:
    return np.array(values, np.float32)
