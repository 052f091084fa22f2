"""Kernels and platforms that installed packages add through entry points. A broken one is reported and skipped."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.metadata import entry_points
from typing import NamedTuple, TypeVar

from turnout.dispatch.once import warn_once

KERNELS, PLATFORMS = "turnout.kernels", "turnout.platforms"
T = TypeVar("T")
_REDIRECTING = (
    threading.RLock()
)  # threads that restored it out of order would leave standard output redirected


class Plugin(NamedTuple):
    package: str  # at the top of its entry point
    version: str


def load_plugins(group: str, kind: type[T], check: Callable[[T, list[T]], None]) -> dict[T, Plugin]:
    """An entry point names one `kind` or a list; `check` sees those of earlier plugins too."""
    found: dict[T, Plugin] = {}
    for entry in sorted(entry_points(group=group), key=lambda entry: (entry.name, entry.value)):
        with skipped_if_broken(f"the plugin {entry.name} ({entry.value})"):
            value = entry.load()
            items = list(value) if isinstance(value, list | tuple) else [value]
            for item in items:
                if not isinstance(item, kind):
                    raise TypeError(
                        f"an entry in {group} must be a {kind.__name__}, not a {type(item).__name__}"
                    )
                check(item, list(found))
            found |= dict.fromkeys(
                items,
                Plugin(entry.module.partition(".")[0], entry.dist.version if entry.dist else ""),
            )
    return found


@contextmanager
def prints_to_stderr() -> Iterator[None]:
    """Libraries print as they are imported, and standard output is for results."""
    with _REDIRECTING, redirect_stdout(sys.stderr):
        yield


@contextmanager
def skipped_if_broken(what: str) -> Iterator[None]:
    try:
        with prints_to_stderr():
            yield
    except (Exception, SystemExit) as error:
        warn_once(f"{what} is skipped: {type(error).__name__}: {error}")
