"""Prometheus metrics under vLLM's names, so that its dashboards work. Each completion counts as a request."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from turnout.outputs.events import TokenEvent
from turnout.server.ipc import Report

_PER_TOKEN = (
    0.001,
    0.0025,
    0.005,
    0.0075,
    0.01,
    0.025,
    0.05,
    0.075,
    0.1,
    0.15,
    0.2,
    0.3,
    0.5,
    0.75,
    1,
    2.5,
    5,
    10,
    40,
)
_SECONDS = tuple(base * 10**power / 1000 for power in range(7) for base in (1, 2.5, 5, 7.5))
_TOKENS = tuple(base * 10**power for power in range(6) for base in (1, 2, 5))
_REASONS = ("stop", "length", "abort", "error")


class Metrics:
    def __init__(self, model_name: str) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        labels = {"model_name": model_name, "engine": "0"}

        def add(kind: Any, name: str, meaning: str, **options: Any) -> Any:
            return kind(
                f"vllm:{name}", meaning, list(labels), registry=self.registry, **options
            ).labels(**labels)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...] = _SECONDS) -> Any:
            return add(Histogram, name, meaning, buckets=buckets)

        self.running = add(Gauge, "num_requests_running", "Requests in the engine's batch.")
        self.waiting = add(Gauge, "num_requests_waiting", "Requests in the engine's queue.")
        self.cache_usage = add(
            Gauge, "kv_cache_usage_perc", "The share of KV cache blocks in use, from 0 to 1."
        )
        self.preemptions = add(
            Counter, "num_preemptions", "Requests sent back to the queue for lack of blocks."
        )
        self.prompt_tokens = add(Counter, "prompt_tokens", "Prompt tokens read.")
        self.generation_tokens = add(Counter, "generation_tokens", "Tokens generated.")
        self.cache_queries = add(
            Counter, "prefix_cache_queries", "Prompt tokens looked up in the prefix cache."
        )
        self.cache_hits = add(
            Counter, "prefix_cache_hits", "Prompt tokens found in the prefix cache."
        )
        ended = Counter(
            "vllm:request_success",
            "Requests ended.",
            [*labels, "finished_reason"],
            registry=self.registry,
        )
        self.ended = {reason: ended.labels(**labels, finished_reason=reason) for reason in _REASONS}
        self.first_token = histogram(
            "time_to_first_token_seconds", "From arrival to the first token."
        )
        self.between_tokens = histogram(
            "inter_token_latency_seconds", "Between two tokens.", _PER_TOKEN
        )
        self.per_token = histogram(
            "request_time_per_output_token_seconds", "A request's mean of those.", _PER_TOKEN
        )
        self.whole = histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self.queue = histogram(
            "request_queue_time_seconds", "From being handed to the engine to being scheduled."
        )
        self.prefill = histogram(
            "request_prefill_time_seconds", "From being scheduled to the first token."
        )
        self.decode = histogram("request_decode_time_seconds", "From the first token to the last.")
        self.prompt_length = histogram(
            "request_prompt_tokens", "A request's prompt tokens.", _TOKENS
        )
        self.reply_length = histogram(
            "request_generation_tokens", "A request's generated tokens.", _TOKENS
        )
        self._submitted = 0  # completions

    def submit(self, completions: int) -> None:
        """Counts completions as waiting from the time that they are sent, since the engine may be slow to report."""
        self._submitted += completions
        self.waiting.inc(completions)

    def step(self, report: Report) -> None:
        self.running.set(report.running)
        self.waiting.set(report.waiting + self._submitted - report.received)
        self.cache_usage.set(report.cache_usage)
        self.preemptions.inc(report.preemptions)


class Timeline:
    """One completion's times, by time.monotonic, which the two processes share."""

    def __init__(self, metrics: Metrics, arrived: float, queued: float, prompt_length: int) -> None:
        self._metrics, self._arrived, self._queued, self._prompt_length = (
            metrics,
            arrived,
            queued,
            prompt_length,
        )
        self._first: float | None = None
        self._last, self._tokens = arrived, 0

    def add(self, event: TokenEvent, now: float) -> None:
        metrics = self._metrics
        if self._first is None:
            self._first = now
            metrics.first_token.observe(now - self._arrived)
        else:
            metrics.between_tokens.observe(now - self._last)
        self._last = now
        if event.token_ids:
            self._tokens += len(event.token_ids)
            metrics.generation_tokens.inc(len(event.token_ids))
        if event.scheduled_at is not None:  # once for a prompt
            metrics.queue.observe(event.scheduled_at - self._queued)
            metrics.prefill.observe(now - event.scheduled_at)
            metrics.prompt_tokens.inc(self._prompt_length)
            metrics.cache_queries.inc(self._prompt_length)
            metrics.cache_hits.inc(event.num_cached_tokens or 0)

    def end(self, reason: str) -> None:
        metrics = self._metrics
        metrics.ended[reason].inc()
        if self._first is None or reason == "abort":
            return
        metrics.whole.observe(self._last - self._arrived)
        metrics.decode.observe(self._last - self._first)
        metrics.prompt_length.observe(self._prompt_length)
        metrics.reply_length.observe(self._tokens)
        if self._tokens > 1:
            metrics.per_token.observe((self._last - self._first) / (self._tokens - 1))
