"""A device and its libraries as plain data, so that a plan can be made for absent hardware."""

import importlib.metadata
import importlib.util
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

UNKNOWN_VERSION = "unknown"  # meets every requirement, which leaves the question to the trial


@dataclass(frozen=True, kw_only=True)
class Platform:
    """The description of one device. `Device` is the object that runs work on it."""

    kind: str  # "cuda", "rocm", "xpu", "npu", "cpu", or a plugin's
    arch: str  # such as "sm_90", "gfx942" or "x86_64"
    name: str
    index: int = 0
    memory: int  # bytes
    unified_memory: bool = False  # an accelerator that uses the host's memory
    processors: int  # streaming multiprocessors, or threads on a CPU
    shared_memory: int = 0  # bytes that one thread block can use
    bfloat16: bool = True
    graphs: bool = False  # it can capture CUDA graphs, or their equivalent
    asynchronous: bool = False  # the host can go on while the device works
    # Programmatic dependent launch: a kernel can start before the previous one has ended.
    dependent_launch: bool = False
    # Whatever else may change a kernel's results or speed, such as the driver's version.
    details: str = ""
    # The name of the backend that detected it. It is empty for hardware that is only described.
    backend: str = ""
    # Versions by import name. `detect` adds those of the installed libraries.
    libraries: Mapping[str, str] = field(default_factory=dict)
    # The libraries that are set to interpret their device kernels on the host.
    interpreted: tuple[str, ...] = ()


def installed_versions(modules: Iterable[str]) -> dict[str, str]:
    """Returns the versions of those `modules` that are installed, without importing any."""
    versions = {name: _installed_version(name) for name in sorted(modules)}
    return {name: version for name, version in versions.items() if version}


def _installed_version(module: str) -> str | None:
    try:
        spec = importlib.util.find_spec(module)
        if spec is None or spec.origin is None:  # a mere folder of that name has no origin
            return None
        return importlib.metadata.version(module)
    except importlib.metadata.PackageNotFoundError:
        # ROCm's Triton, for one, is distributed under another name.
        distributions = importlib.metadata.packages_distributions().get(module)
        return importlib.metadata.version(distributions[0]) if distributions else UNKNOWN_VERSION
    except (ImportError, ValueError):
        return None
