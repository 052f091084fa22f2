"""The periodic log line about the server's throughput and load."""

import asyncio
import logging
import time
from typing import NoReturn

from turnout.server.metrics import Metrics

logger = logging.getLogger(__name__)


class StatsLog:
    """Logs what the metrics have counted since its last line. It is silent while they stand still.

    It reads the metrics, so it costs a step nothing.
    """

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._last_totals = metrics.totals()

    async def run(self, interval: float) -> NoReturn:
        """Logs a line every `interval` seconds."""
        last_time = time.monotonic()
        while True:
            await asyncio.sleep(interval)
            now = time.monotonic()
            self.log(max(now - last_time, interval))  # the event loop's clock is coarser
            last_time = now

    def log(self, seconds: float) -> None:
        """Logs the line for the last `seconds`, unless the server has been idle."""
        before = self._last_totals
        now = self._metrics.totals()
        self._last_totals = now
        num_prompt_tokens = now.prompt_tokens - before.prompt_tokens
        num_generated = now.generation_tokens - before.generation_tokens
        if not (num_prompt_tokens or num_generated or now.num_unfinished):
            return

        num_cached = now.cached_tokens - before.cached_tokens
        num_preemptions = now.preemptions - before.preemptions
        parts = [
            f"prompt throughput {(num_prompt_tokens - num_cached) / seconds:.1f} tokens/s",
            f"generation throughput {num_generated / seconds:.1f} tokens/s",
            f"{now.num_running:.0f} running",
            f"{now.num_waiting:.0f} waiting",
            f"KV cache usage {now.kv_cache_usage:.1%}",
        ]
        if num_prompt_tokens:
            parts.append(f"prefix cache hit rate {num_cached / num_prompt_tokens:.1%}")
        if num_preemptions:
            parts.append(f"{num_preemptions:.0f} preempted")
        logger.info("%s", ", ".join(parts))
