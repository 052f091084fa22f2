"""Computes grammars' token masks on other threads, so that a slow one delays only its own sequence.

A step waits for masks as long as they keep coming, since they usually take microseconds. A sequence
whose masks have run over their time budget is slow. No step waits for its masks, which come from a
small pool of their own, so that many slow sequences cannot take all the cores either.
"""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Literal
from weakref import WeakValueDictionary

from turnout.engine.sequence import Sequence
from turnout.platforms.host import usable_cores
from turnout.structured_output.bitmask import Bitmask

MASK_TIMEOUT_SECONDS = 0.01  # A step waits this long for the next mask.
# A mask's time budget. What it takes beyond that adds to its sequence's excess, and what it saves
# lowers the excess.
_BUDGET_SECONDS = 0.001
_SLOW_EXCESS_SECONDS = 0.02  # A sequence with this much excess is slow.
_MAX_EXCESS_SECONDS = 2 * _SLOW_EXCESS_SECONDS
_VERY_SLOW_SECONDS = 0.05  # a mask cannot be interrupted, so such masks have threads of their own


def has_slow_masks(seq: Sequence) -> bool:
    return seq.excess_mask_seconds >= _SLOW_EXCESS_SECONDS


class _MaskJob:
    """The computation of the mask for one sequence's next token."""

    __slots__ = ("_compute", "_output_token_ids", "cancelled", "cpu_seconds", "done", "result")

    def __init__(self, seq: Sequence) -> None:
        assert seq.mask_fn
        self._compute = seq.mask_fn
        # A sequence has one job at a time, so its list can grow. A copy would take ever longer.
        seq.mask_input += seq.token_ids[seq.num_prompt_tokens + len(seq.mask_input) :]
        self._output_token_ids = seq.mask_input
        self.cancelled = False
        self.done = False
        self.result: Bitmask | BaseException | None = None
        self.cpu_seconds = 0.0

    def run(self) -> None:
        if self.cancelled:
            return
        start = time.thread_time()
        try:
            self.result = self._compute(self._output_token_ids)
        except BaseException as error:  # for the engine's thread to raise
            self.result = error
        self.cpu_seconds = time.thread_time() - start
        self.done = True


class MaskThreads:
    """Runs mask jobs for the engine's thread, which alone calls it. Threads start on demand."""

    def __init__(self) -> None:
        self._fast_pool = ThreadPoolExecutor(sys.maxsize, "mask")  # a late mask keeps its thread
        self._slow_pool = SlowMaskPool(num_threads=max(1, usable_cores() // 8))
        self._jobs: dict[Sequence, _MaskJob] = {}
        self._slow_queues: dict[Sequence, RequestQueue] = {}
        self._job_finished = threading.Event()

    def collect(self, seqs: list[Sequence]) -> dict[Sequence, Bitmask | None]:
        """Returns the mask for each sequence's next token, or None for one that is late."""
        grammar_jobs = []
        for seq in seqs:
            if seq in self._jobs:  # it was computed during a pause
                continue
            job = _MaskJob(seq)
            self._jobs[seq] = job
            if seq.has_grammar:
                grammar_jobs.append(job)
            else:
                job.run()
        if grammar_jobs:
            self._run_until_stalled(grammar_jobs)
        return {seq: self._take_result(seq) for seq in seqs}

    def start(self, seq: Sequence) -> None:
        """Starts on a paused sequence's next mask, unless that is under way."""
        if seq in self._jobs:
            return
        job = _MaskJob(seq)
        queue = self._slow_pool.queue_of(seq.request_id)
        self._jobs[seq] = job
        self._slow_queues[seq] = queue
        self._slow_pool.submit(queue, partial(self._run_slow, job))

    def is_ready(self, seq: Sequence) -> bool:
        return seq in self._jobs and self._jobs[seq].done

    def wait_briefly(self) -> None:
        """Waits for some late mask, but no longer than a step would."""
        self._job_finished.wait(MASK_TIMEOUT_SECONDS)
        self._job_finished.clear()

    def cancel(self, seq: Sequence) -> None:
        """Forgets a sequence. A mask that has begun cannot be interrupted."""
        self._slow_queues.pop(seq, None)
        if seq in self._jobs:
            self._jobs.pop(seq).cancelled = True

    def clear(self) -> None:
        for seq in [*self._jobs, *self._slow_queues]:
            self.cancel(seq)

    def _run_slow(self, job: _MaskJob) -> float:
        job.run()
        self._job_finished.set()
        return job.cpu_seconds

    def _run_until_stalled(self, jobs: list[_MaskJob]) -> None:
        """Runs jobs until each is done or has been running for a while.

        One thread does them all, which is cheapest. Whenever no job is taken up for a while, the
        number of threads doubles, so that those behind a slow one still get their turn.
        """
        queue = deque(jobs)
        thread_ended: SimpleQueue[None] = SimpleQueue()
        self._fast_pool.submit(self._drain, queue, thread_ended)
        num_threads = 1
        num_queued = len(jobs) - 1
        while num_threads:
            has_ended = _receives(thread_ended, MASK_TIMEOUT_SECONDS)
            if has_ended:
                num_threads -= 1
                continue
            is_stalled = len(queue) >= num_queued
            num_queued = len(queue)
            if not is_stalled:
                continue
            if not queue:
                return
            num_new_threads = min(num_threads, num_queued)
            for _ in range(num_new_threads):
                self._fast_pool.submit(self._drain, queue, thread_ended)
            num_threads += num_new_threads
            num_queued -= num_new_threads

    def _drain(self, queue: deque[_MaskJob], thread_ended: SimpleQueue[None]) -> None:
        with suppress(IndexError):  # the queue is empty
            while True:
                queue.popleft().run()
        self._job_finished.set()
        thread_ended.put(None)

    def _take_result(self, seq: Sequence) -> Bitmask | None:
        """Returns a sequence's mask if it is ready, and charges the sequence for the time."""
        job = self._jobs[seq]
        if not job.done:
            seq.excess_mask_seconds += MASK_TIMEOUT_SECONDS
            return None
        del self._jobs[seq]
        if isinstance(job.result, BaseException):
            raise job.result
        if seq.has_grammar:
            excess = seq.excess_mask_seconds + job.cpu_seconds - _BUDGET_SECONDS
            seq.excess_mask_seconds = min(max(excess, 0.0), _MAX_EXCESS_SECONDS)
        return job.result


def _receives(queue: SimpleQueue[None], timeout: float) -> bool:
    """Takes an item from a queue, and returns whether one came in time."""
    try:
        queue.get(timeout=timeout)
    except Empty:
        return False
    return True


@dataclass(eq=False)
class RequestQueue:
    """The slow masks that one request's completions wait for.

    The completions share a lexer, so only one of their masks is computed at a time.
    """

    jobs: deque[Callable[[], float]] = field(default_factory=deque)  # each returns its CPU seconds
    is_running: bool = False
    total_seconds: float = 0.0
    lane: Literal["slow", "very slow"] = "slow"  # Its latest mask decides which threads it gets.


class SlowMaskPool:
    """Shares a few threads fairly among the requests whose masks are slow.

    A free thread goes to the request that has used the least time, however many completions the
    others have.
    """

    def __init__(self, num_threads: int) -> None:
        self._executor = ThreadPoolExecutor(2 * num_threads, "slow-mask")
        self._free_threads = {"slow": num_threads, "very slow": num_threads}
        self._queues: WeakValueDictionary[str, RequestQueue] = WeakValueDictionary()
        self._waiting: set[RequestQueue] = set()
        self._lock = threading.Lock()

    def queue_of(self, request_id: str) -> RequestQueue:
        """Returns a request's queue, which lasts while the caller holds it."""
        return self._queues.setdefault(request_id, RequestQueue())

    def submit(self, queue: RequestQueue, job: Callable[[], float]) -> None:
        with self._lock:
            queue.jobs.append(job)
            self._waiting.add(queue)
            self._start_jobs()

    def _start_jobs(self) -> None:
        for queue in sorted(self._waiting, key=lambda queue: queue.total_seconds):
            if queue.is_running or not self._free_threads[queue.lane]:
                continue
            self._free_threads[queue.lane] -= 1
            queue.is_running = True
            self._executor.submit(self._run, queue, queue.jobs.popleft())
            if not queue.jobs:
                self._waiting.remove(queue)

    def _run(self, queue: RequestQueue, job: Callable[[], float]) -> None:
        seconds = job()
        with self._lock:
            self._free_threads[queue.lane] += 1
            queue.is_running = False
            queue.total_seconds += seconds
            queue.lane = "very slow" if seconds >= _VERY_SLOW_SECONDS else "slow"
            self._start_jobs()
