"""A run's figures, under the keys that vLLM saves them with."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from turnout.bench.serving.load import Run
from turnout.bench.serving.outcome import Outcome
from turnout.bench.serving.workload import Request
from turnout.prompts.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class Latency(NamedTuple):
    label: str
    title: str
    samples: Callable[[Outcome], list[float]]  # in seconds, of a request that succeeded


def _ttft(outcome: Outcome) -> float:
    return outcome.chunks[0].time - outcome.sent if outcome.chunks else 0.0


def _e2el(outcome: Outcome) -> float:
    return outcome.chunks[-1].time - outcome.sent if outcome.chunks else 0.0


def _itls(outcome: Outcome) -> list[float]:
    return [later.time - earlier.time for earlier, later in pairwise(outcome.chunks)]


def _tpots(outcome: Outcome) -> list[float]:
    gaps = (outcome.output_tokens or 0) - 1
    return [(_e2el(outcome) - _ttft(outcome)) / gaps] if gaps > 0 else []


LATENCIES = {
    "ttft": Latency("TTFT", "Time to First Token", lambda each: [_ttft(each)]),
    "tpot": Latency("TPOT", "Time per Output Token (excl. 1st token)", _tpots),
    "itl": Latency("ITL", "Inter-token Latency", _itls),
    "e2el": Latency("E2EL", "End-to-end Latency", lambda each: [_e2el(each)]),
    "client_queue_time": Latency(
        "Client Queue Time", "Client-side Queueing", lambda each: [each.sent - each.arrived]
    ),
    "e2el_including_client_queue": Latency(
        "E2EL incl. Client Queue",
        "Queue-inclusive End-to-end Latency",
        lambda each: [each.chunks[-1].time - each.arrived],
    ),
}


def count_tokens(
    outcomes: Sequence[Outcome], requests: Sequence[Request], tokenizer: Tokenizer | None
) -> None:
    """Fill in the counts that the server did not give."""
    uncounted = 0
    for outcome, request in zip(outcomes, requests, strict=True):
        uncounted += not outcome.error and None in (outcome.input_tokens, outcome.output_tokens)
        outcome.input_tokens = outcome.input_tokens or request.prompt_len or 0
        if outcome.error:
            outcome.output_tokens = 0
        elif outcome.output_tokens is None:
            text = outcome.text.encode(
                errors="replace"
            ).decode()  # JSON can hold half of a surrogate pair
            counted = (
                0 if tokenizer is None else len(tokenizer.encode(text, add_special_tokens=False))
            )
            outcome.output_tokens = counted or len(outcome.chunks)
    if uncounted:
        method = (
            "chunks are counted, and prompts are not"
            if tokenizer is None
            else "only their text is counted"
        )
        logger.warning("the server gave no token counts for %d requests, so %s", uncounted, method)


def summarize(
    run: Run,
    latencies: Sequence[str],
    percentiles: Sequence[float],
    objectives: Mapping[str, float],
) -> dict[str, Any]:
    """`objectives` are limits in milliseconds. A statistic with no samples is None."""
    good = [outcome for outcome in run.outcomes if not outcome.error]
    inputs, outputs = (
        sum(each.input_tokens or 0 for each in good),
        sum(each.output_tokens or 0 for each in good),
    )
    figures: dict[str, Any] = {
        "duration": run.duration,
        "completed": len(good),
        "failed": len(run.outcomes) - len(good),
        "interrupted": bool(run.unfinished),
        "unfinished": len(run.unfinished),
        "total_input_tokens": inputs,
        "total_output_tokens": outputs,
        "request_throughput": len(good) / run.duration,
        "request_goodput": sum(_meets(each, objectives) for each in good) / run.duration
        if objectives
        else None,
        "output_throughput": outputs / run.duration,
        "total_token_throughput": (inputs + outputs) / run.duration,
        # No second may reach the mean if the run is shorter than one, or is a few bursts just over one apart.
        "max_output_tokens_per_s": max(_busiest_second(good), outputs / run.duration),
        "max_concurrent_requests": _most_at_once(run.outcomes),
        "failure_causes": failure_causes(run.outcomes),
        "latencies": [_e2el(each) for each in run.outcomes],
        "queue_times": [each.sent - each.arrived for each in run.outcomes],
    }
    for name in latencies:
        samples = (
            np.array([sample for each in good for sample in LATENCIES[name].samples(each)]) * 1000
        )
        for statistic, function in (("mean", np.mean), ("median", np.median), ("std", np.std)):
            figures[f"{statistic}_{name}_ms"] = float(function(samples)) if samples.size else None
        for rank in percentiles:
            figures[f"p{rank:g}_{name}_ms"] = (
                float(np.percentile(samples, rank)) if samples.size else None
            )
    return figures


def details(run: Run) -> dict[str, list[Any]]:
    return {
        "input_lens": [each.input_tokens for each in run.outcomes],
        "output_lens": [each.output_tokens for each in run.outcomes],
        "start_times": [each.sent - run.start for each in run.outcomes],
        "ttfts": [_ttft(each) for each in run.outcomes],
        "itls": [_itls(each) for each in run.outcomes],
        "generated_texts": [each.text for each in run.outcomes],
        "errors": [each.error for each in run.outcomes],
    }


def failure_causes(outcomes: Sequence[Outcome]) -> dict[str, int]:
    """Counts, the commonest first. Messages that differ only in a length or an id are one cause."""
    groups: dict[tuple[str, str], list[str]] = {}
    for error in filter(None, (outcome.error for outcome in outcomes)):
        kind, _, message = error.partition(":")
        groups.setdefault((kind, re.sub(r"[\w-]*\d[\w-]*", "", message)), []).append(error)
    return {errors[0]: len(errors) for errors in sorted(groups.values(), key=len, reverse=True)}


def _meets(outcome: Outcome, objectives: Mapping[str, float]) -> bool:
    return all(
        each * 1000 <= limit
        for name, limit in objectives.items()
        for each in LATENCIES[name].samples(outcome)
    )


def _most_at_once(outcomes: Sequence[Outcome]) -> int:
    changes = sorted(
        [(each.sent, 1) for each in outcomes] + [(each.ended, -1) for each in outcomes]
    )
    return max(accumulate(change for _, change in changes), default=0)


def _busiest_second(outcomes: Sequence[Outcome]) -> float:
    if not outcomes:
        return 0.0
    times = np.array([chunk.time for outcome in outcomes for chunk in outcome.chunks])
    tokens = np.array([count for outcome in outcomes for count in _chunk_tokens(outcome)])
    order = np.argsort(times)
    times, before = times[order], np.concatenate([[0], np.cumsum(tokens[order])])
    return float(np.max(before[np.searchsorted(times, times + 1)] - before[:-1]))


def _chunk_tokens(outcome: Outcome) -> list[float]:
    """The server's running count if there is one. Otherwise a token each, and the rest by the length of the text."""
    chunks, total = outcome.chunks, outcome.output_tokens or 0
    running = [chunk.tokens_so_far for chunk in chunks[:-1] if chunk.tokens_so_far is not None]
    if len(running) == len(chunks) - 1:
        return [later - earlier for earlier, later in pairwise([0, *running, total])]
    rest, length = total - len(chunks), sum(len(chunk.text) for chunk in chunks)
    if rest <= 0 or not length:
        return [total / len(chunks)] * len(chunks)
    return [1 + rest * len(chunk.text) / length for chunk in chunks]
