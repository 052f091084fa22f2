"""Finds a device, and opens it."""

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

from turnout.dispatch.plugins import PLATFORMS, load_plugins, skipped_if_broken
from turnout.platforms.device import Accelerator, CudaDevice, Device
from turnout.platforms.host import host_memory
from turnout.platforms.platform import Platform, installed_versions
from turnout.platforms.threads import usable_threads

AVX512_BF16 = (
    "AVX512_BF16"  # ends the details of a CPU that multiplies bfloat16 faster than float32
)


@dataclass(frozen=True, kw_only=True, eq=False)
class Backend:
    """A family of devices. `device="NAME"` and `device="NAME:1"` ask for it."""

    name: str
    detect: Callable[
        [int | None], Platform | None
    ]  # the device of that index, or the current one; None if absent
    open: Callable[[Platform], Device]


def detect(device: str = "auto", libraries: Iterable[str] = ()) -> Platform:
    """Describe `device` and whichever of `libraries` are installed. `auto` is the first that is here."""
    backends = _backends()
    match = re.fullmatch(r"(\w+)(?::(\d+))?", device) if isinstance(device, str) else None
    if device != "auto" and not (match and match[1] in backends):
        raise ValueError(
            f"device {device!r} is not supported; use auto, {', '.join(backends)}, or one such as cuda:1"
        )

    def describe(name: str, index: int | None = None) -> Platform | None:
        if (found := backends[name].detect(index)) is None:
            return None
        if not isinstance(found, Platform):
            raise TypeError(f"detect must return a Platform or None, not {found!r}")
        return replace(
            found,
            backend=name,
            libraries={**installed_versions({"torch", *libraries}), **found.libraries},
        )

    if match and device != "auto":
        if platform := describe(match[1], int(match[2]) if match[2] else None):
            return platform
        raise ValueError(
            f"device {device} is not available: PyTorch {torch.__version__} does not see it"
        )
    for name in backends:
        with skipped_if_broken(f"the {name} platform"):
            if platform := describe(name):
                if (
                    backends[name] not in _BUILT_IN
                ):  # opening one of those would take the GPU's memory
                    backends[name].open(platform)
                return platform
    raise RuntimeError("no device was found, not even the CPU")


def open_device(platform: Platform) -> Device:
    return _backends()[platform.backend].open(platform)


def _backends() -> dict[str, Backend]:
    def check(backend: Backend, earlier: list[Backend]) -> None:
        taken = {"auto", *(each.name for each in (*earlier, *_BUILT_IN))}
        if backend.name in taken or not backend.name.isidentifier():
            raise ValueError(f"its name must be one word, and none of {', '.join(sorted(taken))}")

    return {each.name: each for each in (*load_plugins(PLATFORMS, Backend, check), *_BUILT_IN)}


def _properties(runtime: Any, index: int | None) -> tuple[int, Any] | None:
    """`runtime` is a module such as torch.cuda."""
    if runtime is None or not runtime.is_available() or (index or 0) >= runtime.device_count():
        return None
    index = runtime.current_device() if index is None else index
    return index, runtime.get_device_properties(index)


def _detect_cuda(index: int | None) -> Platform | None:
    """PyTorch's builds for AMD answer to this name too."""
    if not (found := _properties(torch.cuda, index)):
        return None
    (index, gpu), amd = found, torch.version.hip is not None
    driver = _first_match(
        "/sys/module/amdgpu/version" if amd else "/proc/driver/nvidia/version", r"\d+\.\d+[.\d]*"
    )
    # AMD's integrated GPUs may have memory set aside for them, which only their driver knows of.
    unified = not amd and bool(getattr(gpu, "is_integrated", False))
    return Platform(
        kind="rocm" if amd else "cuda",
        arch=gpu.gcnArchName.split(":")[0] if amd else f"sm_{gpu.major}{gpu.minor}",
        name=gpu.name,
        index=index,
        memory=min(gpu.total_memory, host_memory().total) if unified else gpu.total_memory,
        unified_memory=unified,
        processors=gpu.multi_processor_count,
        shared_memory=getattr(gpu, "shared_memory_per_block_optin", 64 << 10),
        bfloat16=amd or gpu.major >= 8,
        graphs=True,
        asynchronous=True,
        dependent_launch=not amd and gpu.major >= 9,
        details=f"runtime {torch.version.hip or torch.version.cuda}, driver {driver}",
    )


def _detect_xpu(index: int | None) -> Platform | None:
    if not (found := _properties(torch.xpu, index)):
        return None
    index, gpu = found
    unified = getattr(gpu, "is_integrated_gpu", False)
    return Platform(
        kind="xpu",
        arch="xe",
        name=gpu.name,
        index=index,
        memory=min(gpu.total_memory, host_memory().total) if unified else gpu.total_memory,
        unified_memory=unified,
        processors=gpu.gpu_subslice_count,
        shared_memory=getattr(gpu, "local_mem_size", 64 << 10),
        asynchronous=True,
        details=f"driver {gpu.driver_version}",
    )


def _detect_npu(index: int | None) -> Platform | None:
    if not (found := _properties(_npu_runtime(), index)):
        return None
    index, chip = found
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


def _npu_runtime() -> Any:
    """PyTorch imports torch_npu by itself, unless it was told not to. Its driver's files show that a chip is here."""
    if (
        not hasattr(torch, "npu")
        and Path("/dev/davinci_manager").exists()
        and installed_versions(["torch_npu"])
    ):
        importlib.import_module("torch_npu")
    return getattr(torch, "npu", None)


def _detect_cpu(index: int | None) -> Platform | None:
    if index:
        return None
    model = _first_match("/proc/cpuinfo", r"(?<=model name\t: ).+") or host.processor()
    vectors = torch.backends.cpu.get_cpu_capability()
    if vectors == "AVX512" and _bfloat16_is_faster(model):
        vectors = AVX512_BF16
    return Platform(
        kind="cpu",
        arch=host.machine(),
        name="CPU",
        memory=host_memory().total,
        processors=usable_threads(),
        graphs=True,
        details=f"{model}, {vectors}",
        interpreted=("triton",) if os.environ.get("TRITON_INTERPRET") == "1" else (),
    )


def _bfloat16_is_faster(model: str) -> bool:
    """Intel's vector instruction for bfloat16 loses to widening, so only its matrix unit, AMX, counts."""
    features = torch.cpu.get_capabilities()
    return bool(
        features.get("avx512_bf16") and (features.get("amx_bf16") or "intel" not in model.lower())
    )


def _first_match(path: str, pattern: str) -> str:
    with contextlib.suppress(OSError), Path(path).open(errors="replace") as file:
        if match := re.search(pattern, file.read(4096)):
            return match[0]
    return ""


_BUILT_IN = (
    Backend(name="cuda", detect=_detect_cuda, open=CudaDevice),
    Backend(name="xpu", detect=_detect_xpu, open=lambda platform: Accelerator(platform, "xpu")),
    Backend(
        name="npu",
        detect=_detect_npu,
        open=lambda platform: _npu_runtime() and Accelerator(platform, "npu"),
    ),
    Backend(name="cpu", detect=_detect_cpu, open=Device),
)
