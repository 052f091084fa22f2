"""What the trial found out about one kernel on one spec, and what that finding depends on."""

import functools
import hashlib
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from turnout.dispatch.kernel import Kernel
from turnout.dispatch.platform import Platform

_PACKAGE = Path(__file__).parents[1]


class Timing(NamedTuple):
    median_us: float
    spread: float  # the interquartile range, as a share of the median
    floor_us: float = 0.0


@dataclass(frozen=True)
class Verdict:
    failure: str | None = None  # what it did, such as "raised ..."
    cure: str | None = None
    passing: bool = False  # the failure may not come again, so it is not stored
    failed_at: int = 0  # tokens
    errors: Mapping[int, float] = field(default_factory=dict)  # relative, at each token count that it passed at
    timings: Mapping[int, Timing] = field(default_factory=dict)  # by token count

    def told(self, kernel: Kernel, platform: Platform) -> str:
        """The failure, as a reason that follows the kernel's name."""
        found = "".join(f" with {name} {platform.libraries[name]}" for name in kernel.libraries[:1])
        after = "it will be tried again at the next start" if self.passing else self.cure
        what = f"{self.failure}, at {self.failed_at} tokens" if self.errors and self.failed_at > 1 else self.failure
        return f"failed its trial{found}: it {what}; {after or '`turnout explain --retry` tries it again'}"

    def up_to(self, tokens: int) -> "Verdict":
        """A failure at a larger count does not hold against a kernel that will never be given so many."""
        return Verdict(errors=self.errors, timings=self.timings) if self.failed_at > tokens else self


Verdicts = Mapping[tuple[str, Any], Verdict]  # by kernel name and spec


def identity(kernel: Kernel, spec: Any, platform: Platform) -> str:
    """A hash of the kernel's source, the spec, the device and the library versions. It holds no path."""
    device = platform.kind, platform.arch, platform.name, platform.processors, platform.details
    versions = [platform.libraries.get(name) for name in ("torch", *kernel.libraries)]
    sources = [source_hash(place) for place in (_PACKAGE / "dispatch", _PACKAGE / "ops", *_homes(kernel))]
    return digest(kernel.name, kernel.plugin, sources, spec, device, platform.dependent_launch, versions)


def digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def _homes(kernel: Kernel) -> list[Path]:
    """The folders of the package that brought a kernel, or its file if it is a single module."""
    module = sys.modules.get(kernel.plugin.package) if kernel.plugin else None
    return [Path(each) for each in getattr(module, "__path__", [getattr(module, "__file__", None)]) if each]


@functools.cache
def source_hash(place: Path) -> str:
    """A plugin may bring its kernels compiled. Large files count by their size, because every start reads these."""
    found = place.rglob("*") if place.is_dir() else [place]
    files = sorted(path for path in found if path.suffix in (".py", ".so", ".cu", ".cpp") and os.access(path, os.R_OK))
    sizes = {path: path.stat().st_size for path in files if path.is_file()}
    return digest(
        [hashlib.sha256(path.read_bytes()).digest() if size < 1 << 24 else size for path, size in sizes.items()]
    )
