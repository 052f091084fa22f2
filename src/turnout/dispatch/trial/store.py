"""Keeps verdicts on disk, in a small JSON file each.

An entry that is damaged, or of another format version, is a miss.
"""

import contextlib
import functools
import json
import math
import sys
from pathlib import Path
from typing import Any

from turnout.dispatch import disk_cache
from turnout.dispatch.hashing import digest, kernel_hash
from turnout.dispatch.kernel import Kernel
from turnout.dispatch.plan_file import value_as_json
from turnout.dispatch.trial import toolchain
from turnout.dispatch.verdict import Timing, Verdict
from turnout.platforms.platform import Platform

STORE_VERSION = 1

# What parsing a damaged entry can raise.
_PARSE_ERRORS = (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError)


class Store:
    """The stored verdicts for one platform."""

    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._installed_tools = toolchain.installed_tools()

    def read(self, kernel: Kernel, spec: Any) -> Verdict:
        """Returns the stored verdict, or an empty one if there is none."""
        key = self._key(kernel, spec)
        for content in disk_cache.read(_entry_name(key)):
            with contextlib.suppress(*_PARSE_ERRORS):
                entry = json.loads(content)
                if self._is_current(entry, key):
                    return _parse_verdict(entry)
        return Verdict()

    def write(self, kernel: Kernel, spec: Any, verdict: Verdict) -> None:
        """Stores a verdict in place of any earlier one."""
        key = self._key(kernel, spec)
        entry = {
            "version": STORE_VERSION,
            "key": key,
            "kernel": kernel.name,  # this and the next two are only for people
            "spec": value_as_json(spec),
            "device": self._platform.name,
            "failure": verdict.failure,
            "failed_at": verdict.failed_at,
            "packages": self._packages_hash if verdict.failure else None,
            "errors": verdict.errors,
            "timings": verdict.timings,
        }
        disk_cache.write(_entry_name(key), json.dumps(entry).encode())

    def _key(self, kernel: Kernel, spec: Any) -> str:
        tools = self._installed_tools if kernel.libraries else None
        return digest(kernel_hash(kernel, spec, self._platform), tools)

    def _is_current(self, entry: dict[str, Any], key: str) -> bool:
        if entry["version"] != STORE_VERSION or entry["key"] != key:
            return False
        # Installing any package may have mended a failure.
        return entry["failure"] is None or entry["packages"] == self._packages_hash

    @functools.cached_property
    def _packages_hash(self) -> str:
        """A hash of the names and versions of all installed packages."""
        names = {info.name for path in sys.path for info in Path(path).glob("*.dist-info")}
        return digest(sorted(names))


def _entry_name(key: str) -> str:
    return f"verdicts/{key}.json"


def _parse_verdict(entry: dict[str, Any]) -> Verdict:
    """Returns the verdict in an entry, or raises one of `_PARSE_ERRORS`."""
    failure = entry["failure"]
    if not isinstance(failure, str | None):
        raise TypeError("a failure must be a string")
    errors = {int(tokens): float(error) for tokens, error in entry["errors"].items()}
    timings = {
        int(tokens): Timing(*map(float, timing)) for tokens, timing in entry["timings"].items()
    }

    numbers = list(errors.values())
    for timing in timings.values():
        if timing.median_us == 0:
            raise ValueError("a time must not be zero")
        numbers += timing
    if not all(0 <= number < math.inf for number in numbers):
        raise ValueError("errors and times must be finite and not negative")

    return Verdict(
        failure=failure,
        cure=toolchain.cure(failure) if failure else None,
        failed_at=int(entry["failed_at"]),
        errors=errors,
        timings=timings,
    )
