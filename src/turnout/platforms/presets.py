"""Platforms described from their makers' data sheets, to plan for hardware that is not here.

Each has only the libraries that installing Turnout brings.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace

from packaging.version import InvalidVersion, Version

from turnout.platforms.platform import UNKNOWN_VERSION, Platform

_TORCH = {"torch": "2.11.0"}
# The import names of libraries that pip knows by another name.
_IMPORT_NAMES = {"flashinfer_python": "flashinfer", "amd_aiter": "aiter"}


def _gpu(kind: str, arch: str, name: str, gib: float, processors: int, shared_kib: int) -> Platform:
    return Platform(
        kind=kind,
        arch=arch,
        name=name,
        memory=int(gib * 2**30),
        processors=processors,
        shared_memory=shared_kib << 10,
        bfloat16=arch != "sm_75",
        graphs=kind in ("cuda", "rocm"),
        asynchronous=True,
        dependent_launch=kind == "cuda" and int(arch[3:]) >= 90,
        libraries=_TORCH if kind == "npu" else {**_TORCH, "triton": "3.6.0"},
    )


# The numbers are GiB of memory, multiprocessors and KiB of shared memory.
PRESETS = {
    "t4": _gpu("cuda", "sm_75", "NVIDIA T4", 15, 40, 64),
    "a100": _gpu("cuda", "sm_80", "NVIDIA A100 80GB", 79, 108, 163),
    "rtx-3090": _gpu("cuda", "sm_86", "NVIDIA GeForce RTX 3090", 23.5, 82, 99),
    "h100": _gpu("cuda", "sm_90", "NVIDIA H100 80GB", 79, 132, 227),
    "b200": _gpu("cuda", "sm_100", "NVIDIA B200", 178, 148, 227),
    "rtx-pro-6000": _gpu("cuda", "sm_120", "NVIDIA RTX PRO 6000 Blackwell", 95, 188, 99),
    "mi300x": _gpu("rocm", "gfx942", "AMD Instinct MI300X", 192, 304, 64),
    "mi355x": _gpu("rocm", "gfx950", "AMD Instinct MI355X", 288, 256, 160),
    "xpu": _gpu("xpu", "xe", "Intel Data Center GPU Max 1100", 48, 56, 128),
    "ascend-910b": _gpu("npu", "ascend910b3", "Huawei Ascend 910B3", 61, 40, 0),
    "cpu": Platform(
        kind="cpu",
        arch="x86_64",
        name="CPU",
        memory=64 << 30,
        processors=8,
        graphs=True,
        libraries={"numba": "0.61.0", **_TORCH},
    ),
}


def preset_platform(
    base: str | Platform,
    add: Iterable[str] = (),
    remove: Iterable[str] = (),
    known: Collection[str] | None = None,
) -> Platform:
    """Returns a preset or a platform with other libraries. The result cannot be opened.

    `add` holds LIB or LIB==VERSION. If `known` is given, every library must be in it.
    """
    if isinstance(base, str) and base not in PRESETS:
        raise ValueError(f"platform {base!r} is not known; choose from {', '.join(PRESETS)}")
    platform = PRESETS[base] if isinstance(base, str) else base
    added = dict(_parse_library(text, known) for text in add)
    removed = dict(_parse_library(text, known) for text in remove)
    conflicts = removed.keys() & added.keys()
    if conflicts:
        raise ValueError(f"{min(conflicts)} is both added and removed")
    versions = {**platform.libraries, **added}
    libraries = {name: versions[name] for name in sorted(versions) if name not in removed}
    return replace(platform, backend="", libraries=libraries)


def _parse_library(text: str, known: Collection[str] | None) -> tuple[str, str]:
    """Returns the import name and the version in LIB or LIB==VERSION."""
    name, separator, version = map(str.strip, text.partition("=="))
    if name not in (known or ()):
        name = name.lower().replace("-", "_")
        name = _IMPORT_NAMES.get(name, name)
    if known is not None and name not in known:
        raise ValueError(
            f"{text!r} must be LIB or LIB==VERSION, where LIB is one of {', '.join(sorted(known))}"
        )
    if not separator:
        return name, UNKNOWN_VERSION
    try:
        return name, str(Version(version))
    except InvalidVersion:
        raise ValueError(f"in {text!r}, {version!r} is not a version") from None
