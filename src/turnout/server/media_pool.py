"""The threads that build prompts with media."""

import asyncio
import threading
import warnings
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import TypeVar

from turnout.multimodal.io import cancel_event

T = TypeVar("T")
MAX_THREADS = {"video": 4, "audio": 4, "image": 8}  # the slowest kind is first


class MediaPool:
    """Limits the threads for each kind of media, so that no request waits behind a slower kind."""

    def __init__(self) -> None:
        # Threads undo one another's temporary filters, and Pillow warns of sizes that are allowed.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        self._semaphores = {kind: asyncio.Semaphore(count) for kind, count in MAX_THREADS.items()}

    async def run(self, kinds: Collection[str], build: Callable[[], T]) -> T:
        """Runs `build` on a thread of the slowest of `kinds`. Cancelling this stops decoding."""
        slowest_kind = next(kind for kind in MAX_THREADS if kind in kinds)
        semaphore = self._semaphores[slowest_kind]
        await semaphore.acquire()
        # The thread releases the semaphore, since it can outlast a client that leaves.
        release = partial(asyncio.get_running_loop().call_soon_threadsafe, semaphore.release)
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        cancelled = threading.Event()
        # The process would wait for an executor's threads as it exits, and a video takes minutes.
        thread = threading.Thread(
            target=copy_context().run,  # so that its log lines have the request's id
            args=(_run_thread, build, future, release, cancelled),
            daemon=True,
        )
        thread.start()
        try:
            return await asyncio.wrap_future(future)
        finally:
            cancelled.set()


def _run_thread(
    build: Callable[[], T],
    future: Future[T],
    release: Callable[[], object],
    cancelled: threading.Event,
) -> None:
    cancel_event.set(cancelled)
    try:
        future.set_result(build())
    except BaseException as error:
        future.set_exception(error)
        del future  # or it and the traceback would keep each other, and the frames, alive
    with suppress(RuntimeError):  # the event loop has closed
        release()
