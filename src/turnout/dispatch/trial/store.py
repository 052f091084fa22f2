"""Verdicts on disk, a small JSON file each. An entry that is damaged, or of another version, is a miss."""

import contextlib
import functools
import json
import math
import sys
from pathlib import Path
from typing import Any

from turnout.dispatch import disk_cache
from turnout.dispatch.hashing import digest, identity
from turnout.dispatch.kernel import Kernel
from turnout.dispatch.report import value_as_json
from turnout.dispatch.trial import toolchain
from turnout.dispatch.verdict import Timing, Verdict
from turnout.platforms.platform import Platform

STORE_VERSION = 1


class Store:
    def __init__(self, platform: Platform) -> None:
        self.platform, self._tools = platform, toolchain.present()

    def read(self, kernel: Kernel, spec: Any) -> Verdict:
        """An empty verdict if there is none."""
        key = self._key(kernel, spec)
        for content in disk_cache.read(f"verdicts/{key}.json"):
            with contextlib.suppress(
                ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError
            ):
                entry = json.loads(content)
                if (entry["version"], entry["key"]) == (STORE_VERSION, key) and (
                    verdict := self._parse(entry)
                ):
                    return verdict
        return Verdict()

    def write(self, kernel: Kernel, spec: Any, verdict: Verdict) -> None:
        key = self._key(kernel, spec)
        entry = {
            "version": STORE_VERSION,
            "key": key,
            "kernel": kernel.name,  # these three are for people
            "spec": value_as_json(spec),
            "device": self.platform.name,
            "failure": verdict.failure,
            "failed_at": verdict.failed_at,
            "packages": self._packages if verdict.failure else None,
            "errors": verdict.errors,
            "timings": verdict.timings,
        }
        disk_cache.write(f"verdicts/{key}.json", json.dumps(entry).encode())

    def _key(self, kernel: Kernel, spec: Any) -> str:
        return digest(
            identity(kernel, spec, self.platform), self._tools if kernel.libraries else None
        )

    def _parse(self, entry: dict[str, Any]) -> Verdict | None:
        failure, failed_at = entry["failure"], int(entry["failed_at"])
        if failure is not None and not (
            isinstance(failure, str) and entry["packages"] == self._packages
        ):
            return None  # installing anything may have mended it
        errors = {int(tokens): float(error) for tokens, error in entry["errors"].items()}
        timings = {
            int(tokens): Timing(*map(float, timing)) for tokens, timing in entry["timings"].items()
        }
        numbers = [*errors.values(), *(number for timing in timings.values() for number in timing)]
        sound = all(0 <= number < math.inf for number in numbers) and all(
            each.median_us for each in timings.values()
        )
        cure = toolchain.cure(failure) if failure else None
        return (
            Verdict(failure, cure, failed_at=failed_at, errors=errors, timings=timings)
            if sound
            else None
        )

    @functools.cached_property
    def _packages(self) -> str:
        """A hash of the names and versions of all that is installed."""
        return digest(
            sorted({info.name for path in sys.path for info in Path(path).glob("*.dist-info")})
        )
