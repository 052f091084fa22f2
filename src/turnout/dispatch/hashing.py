"""Hashes of what a stored result depends on, so that it is not used once that has changed."""

import functools
import hashlib
import os
import sys
from pathlib import Path
from typing import Any

from turnout.dispatch.kernel import Kernel
from turnout.platforms.platform import Platform

# The packages whose code affects every kernel.
_KERNEL_PACKAGES = [Path(__file__).parents[1] / name for name in ("dispatch", "ops", "platforms")]
_SOURCE_SUFFIXES = (".py", ".so", ".cu", ".cpp")  # a plugin may bring its kernels compiled
_MAX_HASHED_BYTES = 16 << 20


def kernel_hash(kernel: Kernel, spec: Any, platform: Platform) -> str:
    """Returns a hash of the kernel's source, the spec, the device and the library versions.

    It holds no path, so it is the same on another machine of the same kind.
    """
    sources = [source_hash(path) for path in (*_KERNEL_PACKAGES, *_plugin_paths(kernel))]
    device = (platform.kind, platform.arch, platform.name, platform.processors, platform.details)
    versions = [platform.libraries.get(name) for name in ("torch", *kernel.libraries)]
    return digest(
        kernel.name, kernel.plugin, sources, spec, device, platform.dependent_launch, versions
    )


def digest(*values: object) -> str:
    """Returns a short hash of the values' `repr`."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


@functools.cache
def source_hash(root: Path) -> str:
    """Returns a hash of one source file, or of all those under a folder."""
    paths = root.rglob("*") if root.is_dir() else [root]
    sources = sorted(path for path in paths if path.suffix in _SOURCE_SUFFIXES)
    readable = [path for path in sources if os.access(path, os.R_OK) and path.is_file()]
    return digest([_fingerprint(path) for path in readable])


def _fingerprint(path: Path) -> bytes | int:
    """Returns a file's hash, or only the size of a large file, because every start reads these."""
    size = path.stat().st_size
    return hashlib.sha256(path.read_bytes()).digest() if size < _MAX_HASHED_BYTES else size


def _plugin_paths(kernel: Kernel) -> list[Path]:
    """Returns the folders of a kernel's plugin, or its file if it is a single module."""
    if kernel.plugin is None:
        return []
    module = sys.modules.get(kernel.plugin.package)
    paths = getattr(module, "__path__", [getattr(module, "__file__", None)])
    return [Path(path) for path in paths if path]
