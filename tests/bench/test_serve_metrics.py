import math
import random

import numpy as np
import pytest

from turnout.bench.serving import flags
from turnout.bench.serving.load import LoadResult, arrival_times
from turnout.bench.serving.metrics import LATENCIES, failure_causes, summarize
from turnout.bench.serving.results import result_block
from turnout.bench.serving.stream import RequestResult, StreamChunk


def request_result(sent, times, tokens=None, error=""):
    chunks = [time if isinstance(time, StreamChunk) else StreamChunk(time, "a") for time in times]
    return RequestResult(0, sent, chunks[-1].time, chunks, 10, tokens or len(chunks), error)


def figures(*results, objectives=None):
    run = LoadResult(0, float(max(result.end_time for result in results)), list(results))
    return summarize(run, flags.METRICS, [50, 99.9], objectives or {})


def test_the_block_has_vllms_layout_and_counts_only_successes():
    result = figures(
        request_result(0, [0.1, 0.2, 0.5], 5),
        request_result(1, [1.3]),
        request_result(0, [1, 2], error="no"),
    )
    block = result_block(
        {**result, "max_concurrency": 2, "request_rate": "inf"}, ["itl", "tpot", "ttft"], [99.9]
    )
    assert [line.rstrip() for line in block.splitlines()] == [
        "============ Serving Benchmark Result ============",
        "Successful requests:                     2",
        "Failed requests:                         1",
        "Maximum request concurrency:             2",
        "Benchmark duration (s):                  2.00",
        "Total input tokens:                      20",
        "Total generated tokens:                  6",
        "Request throughput (req/s):              1.00",
        "Output token throughput (tok/s):         3.00",
        "Peak output token throughput (tok/s):    5.00",
        "Peak concurrent requests:                2.00",
        "Total token throughput (tok/s):          13.00",
        "---------------Time to First Token----------------",
        "Mean TTFT (ms):                          200.00",
        "Median TTFT (ms):                        200.00",
        "P99.9 TTFT (ms):                         299.80",
        "-----Time per Output Token (excl. 1st token)------",
        "Mean TPOT (ms):                          100.00",
        "Median TPOT (ms):                        100.00",
        "P99.9 TPOT (ms):                         100.00",
        "---------------Inter-token Latency----------------",
        "Mean ITL (ms):                           200.00",
        "Median ITL (ms):                         200.00",
        "P99.9 ITL (ms):                          299.80",
        "==================================================",
    ]


def test_waiting_in_the_client_is_reported_apart():
    result = figures(request_result(2, [2.5, 3]))
    assert [result[f"mean_{name}_ms"] for name in LATENCIES] == [500, 500, 500, 1000, 2000, 3000]


def test_goodput_needs_every_objective():
    results = (
        request_result(0, [0.1, 0.2]),
        request_result(0, [0.1]),
        request_result(0, [0.3, 0.4]),
        request_result(0, [0.1, 4]),
    )
    assert figures(*results, objectives={"ttft": 200, "tpot": 150})["request_goodput"] == 2 / 4


def test_the_peak_slides_across_whole_seconds():
    assert figures(request_result(0, [0.8, 0.9, 1.1, 1.2, 9]))["max_output_tokens_per_s"] == 4


def test_the_peak_counts_the_tokens_that_a_chunk_bundles():
    by_text = request_result(0, [StreamChunk(1, "a"), StreamChunk(5, "a" * 9)], 12)
    by_count = request_result(0, [StreamChunk(1, "a", 11), StreamChunk(5, "a" * 9, 12)], 12)
    peaks = [figures(result)["max_output_tokens_per_s"] for result in (by_text, by_count)]
    assert peaks == [10, 11]


@pytest.mark.parametrize(("times", "peak"), [([0.1, 0.25], 8), ([0.1, 1.25], 1.6)])
def test_the_peak_of_a_short_run_is_not_below_its_mean(times, peak):
    result = figures(request_result(0, times))
    assert result["max_output_tokens_per_s"] == result["output_throughput"] == peak


def test_peaks_match_a_count_at_every_moment():
    draw = random.Random(0)
    for _ in range(30):
        starts = [draw.randrange(40) for _ in range(12)]
        results = [
            request_result(at / 8, sorted((at + draw.randint(1, 20)) / 8 for _ in range(5)))
            for at in starts
        ]
        moments = np.arange(0, 8, 1 / 16)
        times = [chunk.time for result in results for chunk in result.chunks]
        result = figures(*results)
        peak_requests = max(sum(o.send_time <= t < o.end_time for o in results) for t in moments)
        assert result["max_concurrent_requests"] == peak_requests
        peak_tokens = max(sum(t <= time < t + 1 for time in times) for t in moments)
        assert result["max_output_tokens_per_s"] == peak_tokens


def test_causes_that_differ_only_in_numbers_are_one():
    errors = [
        "HTTP 500: 7 tokens",
        "HTTP 400: 9 tokens",
        "",
        "HTTP 400: 12 tokens",
        "HTTP 400: no model",
    ]
    causes = failure_causes([RequestResult(0, 0, error=error) for error in errors])
    assert list(causes.items()) == [
        ("HTTP 400: 9 tokens", 2),
        ("HTTP 500: 7 tokens", 1),
        ("HTTP 400: no model", 1),
    ]


@pytest.mark.parametrize("burstiness", [0.25, 1, 4, math.inf])
def test_arrivals_have_the_rate_and_the_burstiness(burstiness):
    gaps = np.diff([0, *arrival_times(20_000, 50, burstiness, seed=0)])
    assert gaps.mean() == pytest.approx(1 / 50)
    assert gaps.std() / gaps.mean() == pytest.approx(burstiness**-0.5, rel=0.05, abs=1e-9)


def test_without_a_rate_everything_arrives_at_once():
    assert arrival_times(3, math.inf, 1, seed=0) == [0, 0, 0]
