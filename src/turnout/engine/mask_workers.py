"""Computes grammars' token masks on other threads, so that a slow one delays only its own sequence.

A step waits for masks as long as they keep coming, since they usually take microseconds. A sequence
that has used up its allowance of time is slow. No step waits for its masks, which are computed by a
few threads of their own, so that many slow sequences cannot take all the cores either.
"""

import sys
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

import numpy as np
from numpy.typing import NDArray

from turnout.engine.sequence import Sequence
from turnout.engine.slow_masks import RequestQueue, SlowMaskPool
from turnout.platforms.host import usable_cores

Mask = NDArray[np.bool_]

# All in seconds.
PATIENCE = 0.01  # a step's wait for the next mask
ALLOWANCE = (
    0.001  # for each token. What a mask takes beyond it is debt, and what it saves pays that off.
)
SLOW_DEBT = 0.02  # from which a sequence is slow
_MAX_DEBT = 2 * SLOW_DEBT


def is_slow(seq: Sequence) -> bool:
    return seq.mask_debt >= SLOW_DEBT


class _Job:
    """The mask for one sequence's next token."""

    __slots__ = ("_compute", "_output", "cancelled", "done", "result", "seconds")

    def __init__(self, seq: Sequence) -> None:
        assert seq.token_mask
        self._compute = seq.token_mask
        self._output = seq.tokens[seq.prompt_length :]
        self.cancelled = False
        self.done = False
        self.result: Mask | BaseException | None = None
        self.seconds = 0.0  # of processor time

    def run(self) -> None:
        if self.cancelled:
            return
        start = time.thread_time()
        try:
            self.result = self._compute(self._output)
        except BaseException as error:  # for the engine's thread to raise
            self.result = error
        self.seconds = time.thread_time() - start
        self.done = True


class MaskWorkers:
    """Only the engine's thread calls it. Threads start on demand."""

    def __init__(self) -> None:
        self._quick = ThreadPoolExecutor(sys.maxsize, "mask")  # a late mask keeps its thread
        self._slow = SlowMaskPool(threads=max(1, usable_cores() // 8))
        self._jobs: dict[Sequence, _Job] = {}  # those that outlive a step
        self._slow_queues: dict[Sequence, RequestQueue] = {}
        self._finished = threading.Event()

    def collect(self, seqs: list[Sequence]) -> list[Mask | None]:
        """Returns the mask for each sequence's next token, or None for one that is late."""
        new_jobs = {seq: _Job(seq) for seq in seqs if seq not in self._jobs}
        for seq, job in new_jobs.items():
            if not seq.has_grammar:
                job.run()
        self._jobs |= new_jobs
        self._run_while_quick([job for job in new_jobs.values() if not job.done])
        return [self._take(seq) for seq in seqs]

    def start(self, seq: Sequence) -> None:
        """Starts on a paused sequence's next mask, unless that is under way."""
        if seq not in self._jobs:
            job = _Job(seq)
            self._jobs[seq] = job
            self._slow_queues[seq] = self._slow.queue_of(seq.request_id)
            self._slow.submit(self._slow_queues[seq], partial(self._run_slow, job))

    def is_ready(self, seq: Sequence) -> bool:
        return seq in self._jobs and self._jobs[seq].done

    def wait_briefly(self) -> None:
        """Waits for some late mask, but no longer than a step would."""
        self._finished.wait(PATIENCE)
        self._finished.clear()

    def cancel(self, seq: Sequence) -> None:
        """Forgets a sequence. A mask that has begun cannot be interrupted."""
        self._slow_queues.pop(seq, None)
        if seq in self._jobs:
            self._jobs.pop(seq).cancelled = True

    def clear(self) -> None:
        for seq in [*self._jobs, *self._slow_queues]:
            self.cancel(seq)

    def _run_slow(self, job: _Job) -> float:
        job.run()
        self._finished.set()
        return job.seconds

    def _run_while_quick(self, jobs: list[_Job]) -> None:
        """Returns when every job is done, or all that are not have been running for a while.

        One thread does them all, which is cheapest. Whenever no job is taken up for a while, the
        number of threads doubles, so that those behind a slow one still get their turn.
        """
        if not jobs:
            return
        queue = deque(jobs)
        ended: SimpleQueue[None] = SimpleQueue()
        threads = 1
        self._quick.submit(self._drain, queue, ended)
        queued = len(jobs) - 1
        while threads:
            try:
                ended.get(timeout=PATIENCE)
                threads -= 1
            except Empty:
                is_stuck = len(queue) >= queued
                queued = len(queue)
                if is_stuck and not queue:
                    return
                if is_stuck:
                    more = min(threads, queued)
                    for _ in range(more):
                        self._quick.submit(self._drain, queue, ended)
                    threads += more
                    queued -= more

    def _drain(self, queue: deque[_Job], ended: SimpleQueue[None]) -> None:
        with suppress(IndexError):  # the queue is empty
            while True:
                queue.popleft().run()
        self._finished.set()
        ended.put(None)

    def _take(self, seq: Sequence) -> Mask | None:
        """Returns a sequence's mask if it is ready, and charges the sequence for the time."""
        job = self._jobs[seq]
        if not job.done:
            seq.mask_debt += PATIENCE
            return None
        del self._jobs[seq]
        if isinstance(job.result, BaseException):
            raise job.result
        if seq.has_grammar:
            seq.mask_debt = min(max(seq.mask_debt + job.seconds - ALLOWANCE, 0.0), _MAX_DEBT)
        return job.result
