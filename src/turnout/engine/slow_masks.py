"""Shares a few threads fairly among the requests whose grammars have slow masks."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

_VERY_SLOW = 0.05  # seconds. A mask cannot be interrupted, so these have threads of their own.


@dataclass(eq=False)
class RequestQueue:
    """The masks that one request's completions wait for. They share a lexer, so only one is computed at a time."""

    jobs: deque[Callable[[], float]] = field(
        default_factory=deque
    )  # each returns its processor time
    running: bool = False
    total_seconds: float = 0.0
    very_slow: bool = False  # its latest mask was


class SlowMaskPool:
    """A free thread goes to the request that has used the least time, however many completions the others have."""

    def __init__(self, threads: int) -> None:
        self._executor = ThreadPoolExecutor(2 * threads, "slow-mask")
        self._free_threads = {False: threads, True: threads}  # by `very_slow`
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
            if queue.running or not self._free_threads[queue.very_slow]:
                continue
            self._free_threads[queue.very_slow] -= 1
            queue.running = True
            self._executor.submit(self._run, queue, queue.jobs.popleft())
            if not queue.jobs:
                self._waiting.remove(queue)

    def _run(self, queue: RequestQueue, job: Callable[[], float]) -> None:
        seconds = job()
        with self._lock:
            self._free_threads[queue.very_slow] += 1
            queue.running = False
            queue.total_seconds += seconds
            queue.very_slow = seconds >= _VERY_SLOW
            self._start_jobs()
