"""A device and its libraries as plain data, so that a plan can be made for hardware that is not here."""

import importlib.metadata
import importlib.util
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

UNKNOWN_VERSION = "unknown"  # which meets every requirement: the trial finds out


@dataclass(frozen=True, kw_only=True)
class Platform:
    kind: str  # "cuda", "rocm", "xpu", "npu", "cpu", or a plugin's
    arch: str  # such as "sm_90", "gfx942" or "x86_64"
    name: str
    index: int = 0
    memory: int  # bytes
    unified_memory: bool = False  # an accelerator whose memory is the host's
    processors: int  # multiprocessors, or threads on a CPU
    shared_memory: int = 0  # bytes on the chip that one program can use
    bfloat16: bool = True
    graphs: bool = False
    asynchronous: bool = False  # the host can go on while the device works
    dependent_launch: bool = (
        False  # a kernel can start before the last has ended, and wait for it on the device
    )
    details: str = (
        ""  # whatever else may change a kernel's results or speed, such as a driver's version
    )
    backend: str = ""  # set to the one that found it; empty for hardware that is only described
    libraries: Mapping[str, str] = field(
        default_factory=dict
    )  # versions, by import name; those installed are added
    interpreted: tuple[str, ...] = ()  # libraries set to interpret their device kernels on the host


def installed_versions(modules: Iterable[str]) -> dict[str, str]:
    """Of those that are installed, importing none of them."""
    return {name: version for name in sorted(modules) if (version := _installed_version(name))}


def _installed_version(module: str) -> str | None:
    try:
        spec = importlib.util.find_spec(module)
        if spec is None or spec.origin is None:  # a mere folder of that name has no origin
            return None
        return importlib.metadata.version(module)
    except (
        importlib.metadata.PackageNotFoundError
    ):  # ROCm's Triton, for one, is distributed under another name
        names = importlib.metadata.packages_distributions().get(module)
        return importlib.metadata.version(names[0]) if names else UNKNOWN_VERSION
    except (ImportError, ValueError):
        return None
