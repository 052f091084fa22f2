"""Hashes of what a stored result depends on, so that it is not used once that has changed."""

import functools
import hashlib
import os
import sys
from pathlib import Path
from typing import Any

from turnout.dispatch.kernel import Kernel
from turnout.platforms.platform import Platform

_PACKAGE = Path(__file__).parents[1]


def identity(kernel: Kernel, spec: Any, platform: Platform) -> str:
    """A hash of the kernel's source, the spec, the device and the library versions. It holds no path."""
    device = platform.kind, platform.arch, platform.name, platform.processors, platform.details
    versions = [platform.libraries.get(name) for name in ("torch", *kernel.libraries)]
    packages = [_PACKAGE / name for name in ("dispatch", "ops", "platforms")]
    sources = [source_hash(place) for place in (*packages, *_homes(kernel))]
    return digest(
        kernel.name, kernel.plugin, sources, spec, device, platform.dependent_launch, versions
    )


def digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def _homes(kernel: Kernel) -> list[Path]:
    """The folders of the package that brought a kernel, or its file if it is a single module."""
    module = sys.modules.get(kernel.plugin.package) if kernel.plugin else None
    return [
        Path(each)
        for each in getattr(module, "__path__", [getattr(module, "__file__", None)])
        if each
    ]


@functools.cache
def source_hash(place: Path) -> str:
    """A plugin may bring its kernels compiled. Large files count by their size, because every start reads these."""
    found = place.rglob("*") if place.is_dir() else [place]
    files = sorted(
        path
        for path in found
        if path.suffix in (".py", ".so", ".cu", ".cpp") and os.access(path, os.R_OK)
    )
    sizes = {path: path.stat().st_size for path in files if path.is_file()}
    return digest(
        [
            hashlib.sha256(path.read_bytes()).digest() if size < 1 << 24 else size
            for path, size in sizes.items()
        ]
    )
