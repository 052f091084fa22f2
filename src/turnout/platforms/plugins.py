"""Loads the platforms and kernels that installed packages add through entry points.

A broken plugin is reported and skipped.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.metadata import EntryPoint, entry_points
from typing import NamedTuple, TypeVar

from turnout.errors import warn_once

KERNELS_GROUP = "turnout.kernels"
PLATFORMS_GROUP = "turnout.platforms"

T = TypeVar("T")

# Threads that restored standard output out of order would leave it redirected.
_STDOUT_LOCK = threading.RLock()


class Plugin(NamedTuple):
    """The installed package that an entry point belongs to."""

    package: str  # the top-level import name
    version: str


def load_plugins(
    group: str, expected_type: type[T], validate: Callable[[T, list[T]], None]
) -> dict[T, Plugin]:
    """Returns the objects that the entry points in `group` name, each with its plugin.

    An entry point names one object or a list of them. `validate` gets each object with those of
    the earlier plugins, and raises an error to have the whole entry point skipped.
    """
    loaded: dict[T, Plugin] = {}
    for entry in _find_entry_points(group, _import_path_state()):
        with skipped_if_broken(f"the plugin {entry.name} ({entry.value})"):
            value = entry.load()
            items = list(value) if isinstance(value, list | tuple) else [value]
            for item in items:
                if not isinstance(item, expected_type):
                    raise TypeError(
                        f"an entry in {group} must be a {expected_type.__name__}, "
                        f"not a {type(item).__name__}"
                    )
                validate(item, list(loaded))
            loaded |= dict.fromkeys(items, _plugin_of(entry))
    return loaded


@contextmanager
def prints_to_stderr() -> Iterator[None]:
    """Redirects standard output to standard error.

    Libraries print as they are imported, and standard output is for results.
    """
    with _STDOUT_LOCK, redirect_stdout(sys.stderr):
        yield


@contextmanager
def skipped_if_broken(description: str) -> Iterator[None]:
    """Turns an error in a plugin's code into one warning, which begins with `description`."""
    try:
        with prints_to_stderr():
            yield
    except (Exception, SystemExit) as error:
        warn_once(f"{description} is skipped: {type(error).__name__}: {error}")


@functools.lru_cache(maxsize=8)
def _find_entry_points(group: str, import_path_state: object) -> list[EntryPoint]:
    """Returns a group's entry points in a fixed order.

    The search reads every installed package's metadata, and one start asks several times. So the
    result is kept for as long as `import_path_state` is the same.
    """
    return sorted(entry_points(group=group), key=lambda entry: (entry.name, entry.value))


def _import_path_state() -> tuple[object, ...]:
    """Returns a value that changes when `sys.path` does, or a package is installed or removed."""
    state: list[object] = []
    for folder in sys.path:
        try:
            status = os.stat(folder or os.curdir)  # noqa: PTH116  # Path is several times slower
        except OSError:
            continue
        state.append((folder, status.st_ino, status.st_mtime_ns))
    return tuple(state)


def _plugin_of(entry: EntryPoint) -> Plugin:
    package = entry.module.partition(".")[0]
    version = entry.dist.version if entry.dist else ""
    return Plugin(package, version)
