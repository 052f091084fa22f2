"""The threads that build prompts with media. Each kind has its own, so that no request waits behind a slower kind."""

import asyncio
import threading
import warnings
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TypeVar

from turnout.multimodal.cancellation import abandoned

T = TypeVar("T")
THREADS = {"video": 4, "audio": 4, "image": 8}  # the slowest kind is first


class MediaPool:
    def __init__(self) -> None:
        # Threads undo one another's temporary filters, and Pillow warns of sizes that are allowed.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        self._turns = {kind: asyncio.Semaphore(count) for kind, count in THREADS.items()}

    async def run(self, kinds: Collection[str], build: Callable[[], T]) -> T:
        turns = next(turns for kind, turns in self._turns.items() if kind in kinds)
        await turns.acquire()  # the thread gives it back, since it can outlast a client that leaves
        built: Future[T] = Future()
        built.set_running_or_notify_cancel()
        release = partial(asyncio.get_running_loop().call_soon_threadsafe, turns.release)
        left = threading.Event()
        # Not in a pool, whose threads the process would wait for as it exits: a video can take minutes.
        threading.Thread(target=_work, args=(build, built, release, left), daemon=True).start()
        try:
            return await asyncio.wrap_future(built)
        finally:
            left.set()


def _work(
    build: Callable[[], T], built: Future[T], release: Callable[[], object], left: threading.Event
) -> None:
    abandoned.set(left)
    try:
        built.set_result(build())
    except BaseException as error:
        built.set_exception(error)
        del built  # or it and the traceback would keep each other, and the frames, alive
    with suppress(RuntimeError):  # the loop has closed
        release()
