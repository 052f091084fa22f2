"""Building all the prompts of one call, where they may hold media."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from turnout.config.processes import usable_cores
from turnout.prompts.abandon import abandoned
from turnout.prompts.prompt import Piece, Prompt

_MOST_THREADS = 8


@contextmanager
def built_on_threads(build: Callable[[Any], Prompt], inputs: Sequence[Any], free: int) -> Iterator[Iterator[Prompt]]:
    """In order. Decoding, scaling and hashing let go of the interpreter's lock. `free` is the host's memory."""
    ended = threading.Event()
    threads = ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS), initializer=partial(abandoned.set, ended))
    with warnings.catch_warnings():  # which the threads' own cannot be trusted to restore
        try:
            yield _within(threads.map(build, inputs), free // 2)
        finally:
            ended.set()  # after an error or Ctrl-C, long videos are not waited for
            threads.shutdown(cancel_futures=True)


def _within(prompts: Iterator[Prompt], most: int) -> Iterator[Prompt]:
    """They are all held before any runs, so enough videos would fill the memory."""
    held: set[Piece] = set()
    size = 0
    for prompt in prompts:
        new = {span.piece for span in prompt.spans} - held
        held |= new
        if (size := size + sum(piece.data.nbytes for piece in new)) > most:
            limit = f"{most >> 20:,} MiB, half of the free memory"
            raise ValueError(f"the call's decoded media take over {limit}; send fewer prompts in a call")
        yield prompt
