"""Sending a run's requests at their times, within the concurrency limit."""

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
from turnout.bench.serving.outcome import Outcome
from turnout.process import allow_connections

_MAX_BUSY = 0.9
logger = logging.getLogger(__name__)


class Run(NamedTuple):
    start: float
    duration: float
    outcomes: list[Outcome]  # of those that finished, in the order of the requests
    unfinished: frozenset[int] = (
        frozenset()
    )  # the requests that Ctrl-C cut off, or kept from being sent


def arrival_times(count: int, rate: float, burstiness: float, seed: int) -> list[float]:
    """Seconds from the start. Gaps follow a gamma distribution, and are scaled so that the rate is met exactly."""
    gaps = (
        np.ones(count)
        if math.isinf(burstiness)
        else np.random.default_rng(seed).gamma(burstiness, size=count)
    )
    times = np.cumsum(gaps + sys.float_info.min)  # a very low burstiness can draw nothing but zeros
    return [float(each) for each in times / times[-1] * (count / rate)]


def run_load(
    endpoint: Endpoint,
    bodies: Sequence[bytes],
    arrivals: Sequence[float],
    max_concurrency: int | None,
    progress: Callable[[float], None] = lambda done: None,
) -> Run:
    """Ctrl-C ends the run, and is raised only if no request had finished."""
    allow_connections(max_concurrency or len(bodies))
    progress(0)
    with _short_pauses(), asyncio.Runner(loop_factory=_new_loop) as runner:
        before = time.thread_time()
        run = runner.run(_load(endpoint, bodies, arrivals, max_concurrency, progress))
        busy = (time.thread_time() - before) / run.duration
    if run.duration > 1 and busy > _MAX_BUSY:
        logger.warning(
            "this client was busy for %.0f%% of the run, so the server may be faster",
            min(busy, 1) * 100,
        )
    return run


async def _load(
    endpoint: Endpoint,
    bodies: Sequence[bytes],
    arrivals: Sequence[float],
    max_concurrency: int | None,
    progress: Callable[[float], None],
) -> Run:
    room = asyncio.Semaphore(max_concurrency or len(bodies))
    finished: dict[int, Outcome] = {}

    async def one(index: int, due: float) -> None:
        request_id = endpoint.request_id_prefix and f"{endpoint.request_id_prefix}{index}"
        async with room:
            finished[index] = await send(session, endpoint.url, bodies[index], due, request_id)
        progress(len(finished) / len(bodies))

    try:
        async with endpoint.session() as session, asyncio.TaskGroup() as group:
            start = time.perf_counter()
            for index, offset in enumerate(arrivals):
                while (wait := start + offset - time.perf_counter()) > 0:
                    await asyncio.sleep(wait)
                group.create_task(one(index, start + offset))
    except asyncio.CancelledError:  # how asyncio delivers Ctrl-C
        if not finished:
            raise
    outcomes, unfinished = (
        [finished[index] for index in sorted(finished)],
        range(len(bodies)) - finished.keys(),
    )
    return Run(
        start, max(outcome.ended for outcome in outcomes) - start, outcomes, frozenset(unfinished)
    )


def _new_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:  # on Windows
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()


@contextmanager
def _short_pauses() -> Iterator[None]:
    """A collection that walked through everything imported would show as the server's latency."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
