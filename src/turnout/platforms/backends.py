"""Detects the device to run on, and opens it."""

import contextlib
import importlib
import os
import platform as host
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from turnout.platforms.device import Accelerator, CudaDevice, Device
from turnout.platforms.host import host_memory
from turnout.platforms.platform import Platform, installed_versions
from turnout.platforms.plugins import PLATFORMS_GROUP, load_plugins, skipped_if_broken
from turnout.platforms.threads import usable_threads

# `Platform.details` ends with this on a CPU that multiplies bfloat16 faster than float32.
AVX512_BF16 = "AVX512_BF16"

_DEFAULT_SHARED_MEMORY = 64 << 10  # bytes, where PyTorch does not report the size


@dataclass(frozen=True, kw_only=True, eq=False)
class Backend:
    """A family of devices, which `device="NAME"` or `device="NAME:1"` selects."""

    name: str
    # Describes the device with an index, or the current one. It returns None if there is none.
    detect: Callable[[int | None], Platform | None]
    open: Callable[[Platform], Device]


def detect(device: str = "auto", libraries: Iterable[str] = ()) -> Platform:
    """Returns the platform of `device`, with the versions of those `libraries` that are installed.

    "auto" selects the first backend that has a device, trying plugins first.
    """
    backends = _load_backends()
    if device == "auto":
        return _detect_first(backends.values(), libraries)

    match = re.fullmatch(r"(\w+)(?::(\d+))?", device) if isinstance(device, str) else None
    if not match or match[1] not in backends:
        raise ValueError(
            f"device {device!r} is not supported; "
            f"use auto, {', '.join(backends)}, or one such as cuda:1"
        )
    name, index = match.groups()
    platform = _detect_with(backends[name], int(index) if index else None, libraries)
    if platform is None:
        raise ValueError(
            f"device {device} is not available: PyTorch {torch.__version__} does not see it"
        )
    return platform


def open_device(platform: Platform) -> Device:
    """Opens the device that `detect` described."""
    return _load_backends()[platform.backend].open(platform)


def _load_backends() -> dict[str, Backend]:
    """Returns the backends by name, in the order in which "auto" tries them."""
    from_plugins = load_plugins(PLATFORMS_GROUP, Backend, _validate_name)
    return {backend.name: backend for backend in (*from_plugins, *_BUILT_IN)}


def _validate_name(backend: Backend, earlier: list[Backend]) -> None:
    taken = {"auto", *(other.name for other in (*earlier, *_BUILT_IN))}
    if backend.name in taken or not backend.name.isidentifier():
        raise ValueError(f"its name must be one word, and none of {', '.join(sorted(taken))}")


def _detect_first(backends: Iterable[Backend], libraries: Iterable[str]) -> Platform:
    for backend in backends:
        with skipped_if_broken(f"the {backend.name} platform"):
            platform = _detect_with(backend, None, libraries)
            if platform is None:
                continue
            # A plugin must show that its device opens. A built-in one would take GPU memory.
            if backend not in _BUILT_IN:
                backend.open(platform)
            return platform
    raise RuntimeError("no device was found, not even the CPU")


def _detect_with(backend: Backend, index: int | None, libraries: Iterable[str]) -> Platform | None:
    """Returns what the backend detects, with the backend's name and library versions filled in."""
    platform = backend.detect(index)
    if platform is None:
        return None
    if not isinstance(platform, Platform):
        raise TypeError(f"detect must return a Platform or None, not {platform!r}")
    versions = {**installed_versions({"torch", *libraries}), **platform.libraries}
    return replace(platform, backend=backend.name, libraries=versions)


def _resolve_index(runtime: Any, index: int | None) -> int | None:
    """Returns `index` or else the current device's, or None if there is no such device.

    `runtime` is a module such as `torch.cuda`.
    """
    if runtime is None or not runtime.is_available() or (index or 0) >= runtime.device_count():
        return None
    return runtime.current_device() if index is None else index


def _gpu_memory(total_memory: int, unified: bool) -> int:
    """Returns the bytes that a GPU may use. The container's limit applies to unified memory."""
    return min(total_memory, host_memory().total) if unified else total_memory


def _detect_cuda(index: int | None) -> Platform | None:
    """Describes an NVIDIA or AMD GPU. PyTorch's ROCm builds also go by `torch.cuda`."""
    index = _resolve_index(torch.cuda, index)
    if index is None:
        return None
    gpu = torch.cuda.get_device_properties(index)
    is_amd = torch.version.hip is not None
    version_file = "/sys/module/amdgpu/version" if is_amd else "/proc/driver/nvidia/version"
    driver = _first_match(version_file, r"\d+\.\d+[.\d]*")
    # AMD's integrated GPUs may have memory set aside for them, which only their driver knows of.
    unified = not is_amd and bool(getattr(gpu, "is_integrated", False))
    return Platform(
        kind="rocm" if is_amd else "cuda",
        arch=gpu.gcnArchName.split(":")[0] if is_amd else f"sm_{gpu.major}{gpu.minor}",
        name=gpu.name,
        index=index,
        memory=_gpu_memory(gpu.total_memory, unified),
        unified_memory=unified,
        processors=gpu.multi_processor_count,
        shared_memory=getattr(gpu, "shared_memory_per_block_optin", _DEFAULT_SHARED_MEMORY),
        bfloat16=is_amd or gpu.major >= 8,
        graphs=True,
        asynchronous=True,
        dependent_launch=not is_amd and gpu.major >= 9,
        details=f"runtime {torch.version.hip or torch.version.cuda}, driver {driver}",
    )


def _detect_xpu(index: int | None) -> Platform | None:
    """Describes an Intel GPU."""
    index = _resolve_index(torch.xpu, index)
    if index is None:
        return None
    gpu = torch.xpu.get_device_properties(index)
    unified = getattr(gpu, "is_integrated_gpu", False)
    return Platform(
        kind="xpu",
        arch="xe",
        name=gpu.name,
        index=index,
        memory=_gpu_memory(gpu.total_memory, unified),
        unified_memory=unified,
        processors=gpu.gpu_subslice_count,
        shared_memory=getattr(gpu, "local_mem_size", _DEFAULT_SHARED_MEMORY),
        asynchronous=True,
        details=f"driver {gpu.driver_version}",
    )


def _detect_npu(index: int | None) -> Platform | None:
    """Describes a Huawei Ascend NPU."""
    runtime = _npu_runtime()
    index = _resolve_index(runtime, index)
    if index is None:
        return None
    chip = runtime.get_device_properties(index)
    return Platform(
        kind="npu",
        arch=chip.name.lower(),
        name=chip.name,
        index=index,
        memory=chip.total_memory,
        processors=getattr(chip, "vector_core_num", 40),
        asynchronous=True,
        libraries=installed_versions(["torch_npu"]),
    )


def _open_npu(platform: Platform) -> Device:
    _npu_runtime()  # a trial's child opens the device without detecting it first
    return Accelerator(platform, "npu")


def _npu_runtime() -> Any:
    """Returns `torch.npu`, or None if there is no such module.

    PyTorch imports torch_npu by itself unless that is switched off. In that case it is imported
    here, provided that the driver's device file shows a chip to be present.
    """
    has_chip = Path("/dev/davinci_manager").exists()
    if not hasattr(torch, "npu") and has_chip and installed_versions(["torch_npu"]):
        importlib.import_module("torch_npu")
    return getattr(torch, "npu", None)


def _detect_cpu(index: int | None) -> Platform | None:
    """Describes the host, whose only index is 0."""
    if index:
        return None
    model = _first_match("/proc/cpuinfo", r"(?<=model name\t: ).+") or host.processor()
    capability = torch.backends.cpu.get_cpu_capability()
    if capability == "AVX512" and _bfloat16_is_faster(model):
        capability = AVX512_BF16
    return Platform(
        kind="cpu",
        arch=host.machine(),
        name="CPU",
        memory=host_memory().total,
        processors=usable_threads(),
        graphs=True,
        details=f"{model}, {capability}",
        interpreted=("triton",) if os.environ.get("TRITON_INTERPRET") == "1" else (),
    )


def _bfloat16_is_faster(model: str) -> bool:
    """Returns whether this CPU multiplies bfloat16 faster than float32.

    Intel's vector instruction for bfloat16 loses to widening, so only its matrix unit (AMX) counts.
    """
    features = torch.cpu.get_capabilities()
    if not features.get("avx512_bf16"):
        return False
    return bool(features.get("amx_bf16")) or "intel" not in model.lower()


def _first_match(path: str, pattern: str) -> str:
    """Returns the first match of `pattern` near the start of a file, or "" if there is none."""
    with contextlib.suppress(OSError), Path(path).open(errors="replace") as file:
        match = re.search(pattern, file.read(4096))
        if match:
            return match[0]
    return ""


_BUILT_IN = (
    Backend(name="cuda", detect=_detect_cuda, open=CudaDevice),
    Backend(name="xpu", detect=_detect_xpu, open=lambda platform: Accelerator(platform, "xpu")),
    Backend(name="npu", detect=_detect_npu, open=_open_npu),
    Backend(name="cpu", detect=_detect_cpu, open=Device),
)
