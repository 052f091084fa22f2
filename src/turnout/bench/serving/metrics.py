"""Computes a run's figures, under the keys that vLLM saves them with."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from turnout.bench.serving.datasets import SampleRequest
from turnout.bench.serving.load import LoadResult
from turnout.bench.serving.stream import RequestResult
from turnout.prompts.tokenizer import Tokenizer

_WORD_WITH_DIGIT = re.compile(r"[\w-]*\d[\w-]*")

logger = logging.getLogger(__name__)


class LatencyMetric(NamedTuple):
    """A latency that can be reported, with its headings in the result block."""

    label: str
    title: str
    samples: Callable[[RequestResult], list[float]]  # in seconds, of a request that succeeded


def _ttft(result: RequestResult) -> float:
    return result.chunks[0].time - result.send_time if result.chunks else 0.0


def _e2el(result: RequestResult) -> float:
    return result.chunks[-1].time - result.send_time if result.chunks else 0.0


def _queue_time(result: RequestResult) -> float:
    return result.send_time - result.arrival_time


def _itls(result: RequestResult) -> list[float]:
    return [later.time - earlier.time for earlier, later in pairwise(result.chunks)]


def _tpots(result: RequestResult) -> list[float]:
    num_gaps = (result.output_tokens or 0) - 1
    return [(_e2el(result) - _ttft(result)) / num_gaps] if num_gaps > 0 else []


LATENCIES = {
    "ttft": LatencyMetric("TTFT", "Time to First Token", lambda result: [_ttft(result)]),
    "tpot": LatencyMetric("TPOT", "Time per Output Token (excl. 1st token)", _tpots),
    "itl": LatencyMetric("ITL", "Inter-token Latency", _itls),
    "e2el": LatencyMetric("E2EL", "End-to-end Latency", lambda result: [_e2el(result)]),
    "client_queue_time": LatencyMetric(
        "Client Queue Time", "Client-side Queueing", lambda result: [_queue_time(result)]
    ),
    "e2el_including_client_queue": LatencyMetric(
        "E2EL incl. Client Queue",
        "Queue-inclusive End-to-end Latency",
        lambda result: [result.chunks[-1].time - result.arrival_time],
    ),
}


def fill_token_counts(
    results: Sequence[RequestResult], requests: Sequence[SampleRequest], tokenizer: Tokenizer | None
) -> None:
    """Fills in the token counts that the server did not give."""
    num_uncounted = 0
    for result, request in zip(results, requests, strict=True):
        if not result.error and None in (result.input_tokens, result.output_tokens):
            num_uncounted += 1
        result.input_tokens = result.input_tokens or request.prompt_len or 0
        if result.error:
            result.output_tokens = 0
        elif result.output_tokens is None:
            result.output_tokens = _count_output_tokens(result, tokenizer)
    if num_uncounted:
        if tokenizer is None:
            method = "chunks are counted, and prompts are not"
        else:
            method = "only their text is counted"
        message = "the server gave no token counts for %d requests, so %s"
        logger.warning(message, num_uncounted, method)


def _count_output_tokens(result: RequestResult, tokenizer: Tokenizer | None) -> int:
    if tokenizer is None:
        return len(result.chunks)
    text = result.text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair
    return len(tokenizer.encode(text, add_special_tokens=False)) or len(result.chunks)


def summarize(
    load: LoadResult,
    latencies: Sequence[str],
    percentiles: Sequence[float],
    goodput_limits: Mapping[str, float],
) -> dict[str, Any]:
    """Returns the run's figures. A statistic with no samples is None.

    `goodput_limits` are in milliseconds, by the name of a latency.
    """
    succeeded = [result for result in load.results if not result.error]
    input_tokens = sum(result.input_tokens or 0 for result in succeeded)
    output_tokens = sum(result.output_tokens or 0 for result in succeeded)
    output_throughput = output_tokens / load.duration
    goodput = None
    if goodput_limits:
        goodput = sum(_is_within(result, goodput_limits) for result in succeeded) / load.duration
    figures: dict[str, Any] = {
        "duration": load.duration,
        "completed": len(succeeded),
        "failed": len(load.results) - len(succeeded),
        "interrupted": bool(load.unfinished),
        "unfinished": len(load.unfinished),
        "total_input_tokens": input_tokens,
        "total_output_tokens": output_tokens,
        "request_throughput": len(succeeded) / load.duration,
        "request_goodput": goodput,
        "output_throughput": output_throughput,
        "total_token_throughput": (input_tokens + output_tokens) / load.duration,
        # No second may reach the mean if the run is shorter than one, or is a few bursts just over
        # one apart.
        "max_output_tokens_per_s": max(_peak_tokens_per_second(succeeded), output_throughput),
        "max_concurrent_requests": _peak_concurrency(load.results),
        "failure_causes": failure_causes(load.results),
        "latencies": [_e2el(result) for result in load.results],
        "queue_times": [_queue_time(result) for result in load.results],
    }
    for name in latencies:
        figures |= _latency_statistics(name, succeeded, percentiles)
    return figures


def _latency_statistics(
    name: str, results: Sequence[RequestResult], percentiles: Sequence[float]
) -> dict[str, float | None]:
    """Returns the mean, median, standard deviation and percentiles of one latency."""
    seconds = [sample for result in results for sample in LATENCIES[name].samples(result)]
    samples = np.array(seconds) * 1000
    statistics = {}
    for statistic, function in (("mean", np.mean), ("median", np.median), ("std", np.std)):
        statistics[f"{statistic}_{name}_ms"] = float(function(samples)) if seconds else None
    for percentile in percentiles:
        value = float(np.percentile(samples, percentile)) if seconds else None
        statistics[f"p{percentile:g}_{name}_ms"] = value
    return statistics


def details(load: LoadResult) -> dict[str, list[Any]]:
    """Returns the lists that `--save-detailed` adds, with one entry for each request."""
    return {
        "input_lens": [result.input_tokens for result in load.results],
        "output_lens": [result.output_tokens for result in load.results],
        "start_times": [result.send_time - load.start_time for result in load.results],
        "ttfts": [_ttft(result) for result in load.results],
        "itls": [_itls(result) for result in load.results],
        "generated_texts": [result.text for result in load.results],
        "errors": [result.error for result in load.results],
    }


def failure_causes(results: Sequence[RequestResult]) -> dict[str, int]:
    """Returns how often each error occurred, the commonest first.

    Messages that differ only in a length or an id count as one.
    """
    groups: dict[tuple[str, str], list[str]] = {}
    for result in results:
        if result.error:
            kind, _, message = result.error.partition(":")
            key = (kind, _WORD_WITH_DIGIT.sub("", message))
            groups.setdefault(key, []).append(result.error)
    return {errors[0]: len(errors) for errors in sorted(groups.values(), key=len, reverse=True)}


def _is_within(result: RequestResult, limits_ms: Mapping[str, float]) -> bool:
    return all(
        seconds * 1000 <= limit_ms
        for name, limit_ms in limits_ms.items()
        for seconds in LATENCIES[name].samples(result)
    )


def _peak_concurrency(results: Sequence[RequestResult]) -> int:
    changes = [(result.send_time, 1) for result in results]
    changes += [(result.end_time, -1) for result in results]
    return max(accumulate(change for _, change in sorted(changes)), default=0)


def _peak_tokens_per_second(results: Sequence[RequestResult]) -> float:
    """Returns the most tokens that arrived in any window of one second."""
    if not results:
        return 0.0
    times = np.array([chunk.time for result in results for chunk in result.chunks])
    tokens = np.array([count for result in results for count in _tokens_per_chunk(result)])
    order = np.argsort(times)
    times = times[order]
    tokens_before = np.concatenate([[0], np.cumsum(tokens[order])])
    window_ends = np.searchsorted(times, times + 1)
    return float(np.max(tokens_before[window_ends] - tokens_before[:-1]))


def _tokens_per_chunk(result: RequestResult) -> list[float]:
    """Returns the tokens in each chunk, by the server's running count if there is one.

    Otherwise each chunk gets one token, and the rest are divided by the length of their texts.
    """
    chunks = result.chunks
    total = result.output_tokens or 0
    counts = [chunk.tokens_so_far for chunk in chunks[:-1] if chunk.tokens_so_far is not None]
    if len(counts) == len(chunks) - 1:
        return [later - earlier for earlier, later in pairwise([0, *counts, total])]
    extra_tokens = total - len(chunks)
    text_length = sum(len(chunk.text) for chunk in chunks)
    if extra_tokens <= 0 or not text_length:
        return [total / len(chunks)] * len(chunks)
    return [1 + extra_tokens * len(chunk.text) / text_length for chunk in chunks]
