"""Prometheus metrics under vLLM's names, so that its dashboards work.

Each completion counts as a request.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from turnout.outputs.events import SchedulerStats
from turnout.outputs.processor import CompletionUpdate

_PER_TOKEN_BUCKETS = (
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.025, 0.05, 0.075),
    *(0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1, 2.5, 5, 10, 40),
)
_SECONDS_BUCKETS = tuple(base * 10**power / 1000 for power in range(7) for base in (1, 2.5, 5, 7.5))
_TOKENS_BUCKETS = tuple(base * 10**power for power in range(6) for base in (1, 2, 5))
_FINISH_REASONS = ("stop", "length", "abort", "error")
# These series exist from the start, since an alert on a rate would miss a new one's first increase.
_EXPECTED_ERRORS = ((400, ""), (401, "invalid_api_key"), (429, "queue_full"), (500, ""), (503, ""))


class Totals(NamedTuple):
    """The values of the counters and gauges that the log reports."""

    prompt_tokens: float
    cached_tokens: float
    generation_tokens: float
    preemptions: float
    num_unfinished: float  # completions, without the health probe's
    num_running: float
    num_waiting: float
    kv_cache_usage: float


class Metrics:
    """The server's registry, and the metrics in it."""

    def __init__(self, model_name: str) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._labels = {"model_name": model_name, "engine": "0"}
        self._num_submitted = 0  # completions that have been sent to the engine
        self._num_probes = 0  # those among them that a health probe has sent
        self._num_received = 0  # those among them that have reached it
        self._stats = SchedulerStats(0, 0, 0.0, 0)  # after its last step
        self._num_step_prompt_tokens = 0  # computed for the prompts that this step has finished

        # Gauges are read when they are scraped, since setting one in each step would take a lock.
        gauge = self._gauge
        gauge(
            "num_requests_running",
            "Requests in the engine's batch.",
            lambda: self._stats.num_running,
        )
        gauge("num_requests_waiting", "Requests in the engine's queue.", self._num_waiting)
        gauge(
            "kv_cache_usage_perc",
            "The share of KV cache blocks in use, from 0 to 1.",
            lambda: self._stats.kv_cache_usage,
        )

        counter = self._counter
        self.preemptions = counter(
            "num_preemptions", "Requests sent back to the queue for lack of blocks."
        )
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens read.")
        self.generation_tokens = counter("generation_tokens", "Tokens generated.")
        self.prefix_cache_queries = counter(
            "prefix_cache_queries", "Prompt tokens looked up in the prefix cache."
        )
        self.prefix_cache_hits = counter(
            "prefix_cache_hits", "Prompt tokens found in the prefix cache."
        )
        self.finished_requests = self._counter_by_reason("request_success", "Requests ended.")
        self._refused_requests = self._error_counter("requests_refused", "Responses with a 4xx.")
        self._failed_requests = self._error_counter("requests_failed", "Responses with a 5xx.")
        for status, code in _EXPECTED_ERRORS:
            self._error_series(status, code)

        histogram = self._histogram
        self.time_to_first_token = histogram(
            "time_to_first_token_seconds", "From arrival to the first token."
        )
        self.inter_token_latency = histogram(
            "inter_token_latency_seconds", "Between two tokens.", _PER_TOKEN_BUCKETS
        )
        self.time_per_output_token = histogram(
            "request_time_per_output_token_seconds",
            "A request's mean of those.",
            _PER_TOKEN_BUCKETS,
        )
        self.e2e_latency = histogram(
            "e2e_request_latency_seconds", "From arrival to the last token."
        )
        self.queue_time = histogram(
            "request_queue_time_seconds", "From being handed to the engine to being scheduled."
        )
        self.prefill_time = histogram(
            "request_prefill_time_seconds", "From being scheduled to the first token."
        )
        self.decode_time = histogram(
            "request_decode_time_seconds", "From the first token to the last."
        )
        self.request_prompt_tokens = histogram(
            "request_prompt_tokens", "A request's prompt tokens.", _TOKENS_BUCKETS
        )
        self.request_generation_tokens = histogram(
            "request_generation_tokens", "A request's generated tokens.", _TOKENS_BUCKETS
        )
        self.max_generation_tokens = histogram(
            "request_max_num_generation_tokens",
            "The generated tokens of a prompt's longest completion.",
            _TOKENS_BUCKETS,
        )
        self.iteration_tokens = histogram(
            "iteration_tokens_total", "Tokens computed for a step that has output.", _TOKENS_BUCKETS
        )

    def record_submitted(self, num_completions: int) -> None:
        """Counts completions as waiting once they are sent, since the engine may report late."""
        self._num_submitted += num_completions

    def record_probe_submitted(self) -> None:
        """Notes a health probe's request, which the engine will count among those it receives."""
        self._num_submitted += 1
        self._num_probes += 1

    def record_step(self, stats: SchedulerStats, num_received: int) -> None:
        """Records the engine's load. `num_received` counts the completions that have reached it."""
        if stats.num_preemptions != self._stats.num_preemptions:
            self.preemptions.inc(stats.num_preemptions - self._stats.num_preemptions)
        self._stats = stats
        self._num_received = num_received

    def record_prompt(self, num_tokens: int, num_cached_tokens: int) -> None:
        """Counts a prompt's tokens, in the step that gives its first output."""
        self.prompt_tokens.inc(num_tokens)
        self.prefix_cache_queries.inc(num_tokens)
        self.prefix_cache_hits.inc(num_cached_tokens)
        self._num_step_prompt_tokens += num_tokens - num_cached_tokens

    def record_generated(self, updates: Sequence[CompletionUpdate]) -> None:
        """Counts a step's tokens, after its prompts. It is one call, since each takes a lock."""
        if not updates:
            return
        num_generated = sum([len(update.token_range) for update in updates])
        self.generation_tokens.inc(num_generated)
        self.iteration_tokens.observe(self._num_step_prompt_tokens + num_generated)
        self._num_step_prompt_tokens = 0

    def record_error(self, status: int, code: str) -> None:
        """Counts an HTTP request that has ended in an error. `code` is never a client's text."""
        self._error_series(status, code).inc()

    def totals(self) -> Totals:
        """Returns the values that the log reports."""
        num_finished = sum(map(_value, self.finished_requests.values()))
        return Totals(
            prompt_tokens=_value(self.prompt_tokens),
            cached_tokens=_value(self.prefix_cache_hits),
            generation_tokens=_value(self.generation_tokens),
            preemptions=_value(self.preemptions),
            num_unfinished=self._num_submitted - self._num_probes - num_finished,
            num_running=self._stats.num_running,
            num_waiting=self._num_waiting(),
            kv_cache_usage=self._stats.kv_cache_usage,
        )

    def _num_waiting(self) -> int:
        num_in_transit = self._num_submitted - self._num_received
        return self._stats.num_waiting + num_in_transit

    def _error_series(self, status: int, code: str) -> Counter:
        family = self._refused_requests if status < 500 else self._failed_requests
        return family.labels(**self._labels, status=status, code=code)

    def _error_counter(self, name: str, description: str) -> Counter:
        """Returns a family of counters by status and code. vLLM has no such name."""
        label_names = [*self._labels, "status", "code"]
        return Counter(f"turnout:{name}", description, label_names, registry=self.registry)

    def _gauge(self, name: str, description: str, read: Callable[[], float]) -> None:
        family = Gauge(f"vllm:{name}", description, list(self._labels), registry=self.registry)
        family.labels(**self._labels).set_function(read)

    def _counter(self, name: str, description: str) -> Counter:
        family = Counter(f"vllm:{name}", description, list(self._labels), registry=self.registry)
        return family.labels(**self._labels)

    def _counter_by_reason(self, name: str, description: str) -> dict[str, Counter]:
        label_names = [*self._labels, "finished_reason"]
        family = Counter(f"vllm:{name}", description, label_names, registry=self.registry)
        return {
            reason: family.labels(**self._labels, finished_reason=reason)
            for reason in _FINISH_REASONS
        }

    def _histogram(
        self, name: str, description: str, buckets: Sequence[float] = _SECONDS_BUCKETS
    ) -> Histogram:
        family = Histogram(
            f"vllm:{name}", description, list(self._labels), registry=self.registry, buckets=buckets
        )
        return family.labels(**self._labels)


def _value(metric: Counter) -> float:
    (family,) = metric.collect()
    return family.samples[0].value


class RequestMetrics:
    """Records one completion's latencies and token counts.

    Times are by `time.monotonic`, which is the same clock in the engine's process.
    """

    def __init__(
        self, metrics: Metrics, *, arrival_time: float, queued_time: float, num_prompt_tokens: int
    ) -> None:
        self._metrics = metrics
        self._arrival_time = arrival_time
        self._queued_time = queued_time
        self._scheduled_time = queued_time
        self._first_token_time: float | None = None
        self._first_text_time: float | None = None
        self._last_token_time = arrival_time
        self._num_prompt_tokens = num_prompt_tokens
        self._num_generation_tokens = 0

    def record_update(self, update: CompletionUpdate, now: float) -> None:
        """Records the tokens of one step. Tokens that come together divide the wait among them."""
        metrics = self._metrics
        num_tokens = len(update.token_range)
        num_intervals = num_tokens
        if self._first_token_time is None:
            metrics.time_to_first_token.observe(now - self._arrival_time)
            self._first_token_time = now
            self._last_token_time = now
            num_intervals -= 1
        for _ in range(num_intervals):
            metrics.inter_token_latency.observe((now - self._last_token_time) / num_intervals)
        self._last_token_time = now
        self._num_generation_tokens += num_tokens
        if self._first_text_time is None and update.delta.text:
            self._first_text_time = now

        if update.scheduled_at is not None:  # once for each prompt
            self._scheduled_time = update.scheduled_at
            metrics.queue_time.observe(update.scheduled_at - self._queued_time)
            metrics.prefill_time.observe(now - update.scheduled_at)
            num_cached_tokens = update.request_output.num_cached_tokens or 0
            metrics.record_prompt(self._num_prompt_tokens, num_cached_tokens)

    def timings(self, *, is_stream: bool) -> dict[str, float | None]:
        """Returns vLLM's `metrics` field, for the finished and only completion of a request."""
        assert self._first_token_time is not None
        scheduled_time = self._scheduled_time
        num_tokens = self._num_generation_tokens
        decode_ms = 1000 * (self._last_token_time - self._first_token_time)
        first_text_ms = None
        if is_stream and self._first_text_time is not None:
            first_text_ms = 1000 * (self._first_text_time - scheduled_time)
        return {
            "queue_time_ms": 1000 * (scheduled_time - self._queued_time),
            "time_to_first_token_ms": 1000 * (self._first_token_time - scheduled_time),
            "time_to_first_content_token_ms": first_text_ms,
            "generation_time_ms": decode_ms,
            "mean_itl_ms": decode_ms / (num_tokens - 1) if num_tokens > 1 else None,
            "tokens_per_second": num_tokens / (self._last_token_time - scheduled_time),
        }

    def record_finish(self, reason: str) -> None:
        """Counts the completion as finished, and records its totals unless it was aborted."""
        metrics = self._metrics
        metrics.finished_requests[reason].inc()
        if self._first_token_time is None or reason == "abort":
            return
        decode_time = self._last_token_time - self._first_token_time
        metrics.e2e_latency.observe(self._last_token_time - self._arrival_time)
        metrics.decode_time.observe(decode_time)
        metrics.request_prompt_tokens.observe(self._num_prompt_tokens)
        metrics.request_generation_tokens.observe(self._num_generation_tokens)
        if self._num_generation_tokens > 1:
            metrics.time_per_output_token.observe(decode_time / (self._num_generation_tokens - 1))
