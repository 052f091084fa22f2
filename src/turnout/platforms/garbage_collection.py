"""Keeps Python's garbage collector from interrupting work that cannot afford its pauses."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Allocations between two collections. A step of a large batch makes thousands, and frees them.
_GC_THRESHOLD = 100_000


@contextmanager
def gc_disabled() -> Iterator[None]:
    """Disables the garbage collector within the block."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def gc_threshold_raised() -> Iterator[None]:
    """Raises the garbage collector's threshold within the block.

    At Python's default, each step's short-lived objects start a collection, and those lead to full
    ones, which walk all of PyTorch's objects while the device idles for 150 ms. The server's
    processes freeze their heaps instead, which a library cannot do to its user's.
    """
    threshold, *older = gc.get_threshold()
    if not 0 < threshold < _GC_THRESHOLD:  # the user's own choice, or another engine's
        yield
        return
    gc.set_threshold(_GC_THRESHOLD, *older)
    try:
        yield
    finally:
        gc.set_threshold(threshold, *older)
