"""Building all the prompts of one call, where they may hold media."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from turnout.errors import InputError
from turnout.multimodal.cancellation import abandoned
from turnout.multimodal.items import MediaItem
from turnout.multimodal.memory_budget import MemoryAccount, MemoryBudget, memory_account
from turnout.platforms.host import usable_cores
from turnout.prompts.prompt import Prompt

_MAX_THREADS = 8


@contextmanager
def built_on_threads(
    build: Callable[[Any], Prompt], inputs: Sequence[Any], free: int
) -> Iterator[Iterator[Prompt]]:
    """Yields the prompts in order. Decoding, scaling and hashing let go of the interpreter's lock.

    Of the host's `free` bytes, decoding may take one half at a time, and its results the other.
    """
    limit = free // 2
    budget = MemoryBudget(limit, f"{limit >> 20:,} MiB, half of the free memory")
    ended = threading.Event()
    built = _DecodedMedia(budget)

    def start_thread() -> None:
        abandoned.set(ended)
        memory_account.set(MemoryAccount(budget))

    def build_one(given: Any) -> Prompt:
        built.check()  # the threads may be far ahead of the caller, which waits for a slow prompt
        prompt = build(given)
        built.add(prompt)
        return prompt

    threads = ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS), initializer=start_thread)
    with warnings.catch_warnings():  # which the threads' own cannot be trusted to restore
        try:
            yield _within(threads.map(build_one, inputs), budget)
        finally:
            ended.set()  # after an error or Ctrl-C, long videos are not waited for
            threads.shutdown(cancel_futures=True)


def _within(prompts: Iterator[Prompt], budget: MemoryBudget) -> Iterator[Prompt]:
    """Yields the prompts, and raises at the first one that takes their media past the limit."""
    media = _DecodedMedia(budget)
    for prompt in prompts:
        media.add(prompt)
        media.check()
        yield prompt


class _DecodedMedia:
    """Counts the bytes of prompts' media, which are all held before any prompt runs."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self._pieces: set[MediaItem] = set()
        self._size = 0
        self._lock = threading.Lock()

    def add(self, prompt: Prompt) -> None:
        with self._lock:
            new = {span.item for span in prompt.placeholders} - self._pieces
            self._pieces |= new
            self._size += sum(piece.data.nbytes for piece in new)

    def check(self) -> None:
        if self._size > self._budget.limit:
            raise InputError(
                f"the call's decoded media take over {self._budget.description}; send fewer prompts in a call"
            )
