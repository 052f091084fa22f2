"""Sends a run's requests at their arrival times, within the concurrency limit."""

import asyncio
import gc
import logging
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from turnout.bench.serving.client import Endpoint, send
from turnout.bench.serving.stream import RequestResult
from turnout.process.limits import allow_connections

# A client that computes for more than this fraction of a run may be what limits the throughput.
_MAX_BUSY_FRACTION = 0.9
_MIN_BUSY_CHECK_SECONDS = 1.0  # a shorter run is mostly start-up

logger = logging.getLogger(__name__)


class LoadResult(NamedTuple):
    """What became of all of a run's requests."""

    start_time: float
    duration: float
    results: list[RequestResult]  # of the requests that finished, in their order
    # The indices of the requests that Ctrl-C cut off, or kept from being sent.
    unfinished: frozenset[int] = frozenset()


def arrival_times(count: int, rate: float, burstiness: float, seed: int) -> list[float]:
    """Returns the second, from the start of the run, at which each request is due.

    The gaps follow a gamma distribution, and are scaled so that the rate is met exactly.
    """
    if math.isinf(burstiness):
        gaps = np.ones(count)
    else:
        gaps = np.random.default_rng(seed).gamma(burstiness, size=count)
    times = np.cumsum(gaps + sys.float_info.min)  # a very low burstiness can draw nothing but zeros
    return [float(seconds) for seconds in times / times[-1] * (count / rate)]


def run_load(
    endpoint: Endpoint,
    bodies: Sequence[bytes],
    arrivals: Sequence[float],
    max_concurrency: int | None,
    progress: Callable[[float], None] = lambda done: None,
) -> LoadResult:
    """Sends each body at its arrival time, and returns the results.

    Ctrl-C ends the run, and is raised only if no request had finished.
    """
    max_concurrency = max_concurrency or len(bodies)
    allow_connections(max_concurrency)
    progress(0)
    with _frozen_gc(), asyncio.Runner(loop_factory=_new_loop) as runner:
        cpu_start = time.thread_time()
        load = runner.run(_send_all(endpoint, bodies, arrivals, max_concurrency, progress))
        busy_fraction = (time.thread_time() - cpu_start) / load.duration
    if load.duration > _MIN_BUSY_CHECK_SECONDS and busy_fraction > _MAX_BUSY_FRACTION:
        message = "this client was busy for %.0f%% of the run, so the server may be faster"
        logger.warning(message, min(busy_fraction, 1) * 100)
    return load


async def _send_all(
    endpoint: Endpoint,
    bodies: Sequence[bytes],
    arrivals: Sequence[float],
    max_concurrency: int,
    progress: Callable[[float], None],
) -> LoadResult:
    semaphore = asyncio.Semaphore(max_concurrency)
    finished: dict[int, RequestResult] = {}

    async def send_one(index: int, arrival_time: float) -> None:
        prefix = endpoint.request_id_prefix
        request_id = f"{prefix}{index}" if prefix else None
        async with semaphore:
            result = await send(session, endpoint.url, bodies[index], arrival_time, request_id)
            finished[index] = result
        progress(len(finished) / len(bodies))

    try:
        async with endpoint.session() as session, asyncio.TaskGroup() as tasks:
            start_time = time.perf_counter()
            for index, offset in enumerate(arrivals):
                await _sleep_until(start_time + offset)
                tasks.create_task(send_one(index, start_time + offset))
    except asyncio.CancelledError:  # how asyncio delivers Ctrl-C
        if not finished:
            raise
    results = [finished[index] for index in sorted(finished)]
    duration = max(result.end_time for result in results) - start_time
    unfinished = frozenset(range(len(bodies)) - finished.keys())
    return LoadResult(start_time, duration, results, unfinished)


async def _sleep_until(deadline: float) -> None:
    """Sleeps until a time of `perf_counter`, even if the loop's coarser clock wakes it early."""
    while (remaining := deadline - time.perf_counter()) > 0:
        await asyncio.sleep(remaining)


def _new_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:  # on Windows
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()


@contextmanager
def _frozen_gc() -> Iterator[None]:
    """Keeps existing objects out of garbage collection for the block.

    A collection that walked through everything imported would show as the server's latency.
    """
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
