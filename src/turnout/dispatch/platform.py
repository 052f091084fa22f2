"""A device and its libraries as plain data, so that a plan can be made for hardware that is not here."""

import importlib.metadata
import importlib.util
import os
import platform as host
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch


@dataclass(frozen=True, kw_only=True)
class Platform:
    kind: str  # "cuda", "rocm" or "cpu"
    arch: str  # such as "sm_90", "gfx942" or "x86_64"
    name: str
    index: int = 0
    memory: int  # bytes
    processors: int  # multiprocessors, or threads on a CPU
    shared_memory: int = 0  # bytes on the chip that one program can use
    bfloat16: bool = True
    graphs: bool = False
    asynchronous: bool = False  # the host can go on while the device works
    libraries: Mapping[str, str] = field(default_factory=dict)  # versions, by import name
    interpreted: tuple[str, ...] = ()  # libraries set to interpret their device kernels on the host


def detect(device: str = "auto", libraries: Iterable[str] = ()) -> Platform:
    """Describe `device` and whichever of `libraries` are installed, importing none of them."""
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", device) if isinstance(device, str) else None
    if not match:
        raise ValueError(f"device {device!r} is not supported; use auto, cpu, cuda or cuda:N")
    versions = {name: version for name in sorted({"torch", *libraries}) if (version := _installed_version(name))}
    if device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
        return Platform(
            kind="cpu",
            arch=host.machine(),
            name="CPU",
            memory=host_memory()[1],
            processors=torch.get_num_threads(),
            libraries=versions,
            interpreted=("triton",) if os.environ.get("TRITON_INTERPRET") == "1" else (),
        )
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(match[1] or 0) >= count:
        raise ValueError(f"device {device} is not available: PyTorch {torch.__version__} sees {count} GPUs")
    index = int(match[1]) if match[1] else torch.cuda.current_device()
    gpu, amd = torch.cuda.get_device_properties(index), torch.version.hip is not None
    return Platform(
        kind="rocm" if amd else "cuda",
        arch=gpu.gcnArchName.split(":")[0] if amd else f"sm_{gpu.major}{gpu.minor}",
        name=gpu.name,
        index=index,
        memory=gpu.total_memory,
        processors=gpu.multi_processor_count,
        shared_memory=getattr(gpu, "shared_memory_per_block_optin", 64 << 10),
        bfloat16=amd or gpu.major >= 8,
        graphs=True,
        asynchronous=True,
        libraries=versions,
    )


def host_memory() -> tuple[int, int]:
    """Available and total bytes, within the container's limit if there is one."""
    memory = psutil.virtual_memory()
    try:
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):  # no container, or "max"
        return memory.available, memory.total
    return min(memory.available, limit - psutil.Process().memory_info().rss), min(memory.total, limit)


def _installed_version(module: str) -> str | None:
    try:
        if importlib.util.find_spec(module) is None:
            return None
        return importlib.metadata.version(module)
    except importlib.metadata.PackageNotFoundError:  # ROCm's Triton, for one, is distributed under another name
        names = importlib.metadata.packages_distributions().get(module)
        return importlib.metadata.version(names[0]) if names else None
    except (ImportError, ValueError):
        return None
