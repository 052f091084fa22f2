"""Finds out, without importing FlashInfer, whether its Hopper kernels for the experts are built."""

import importlib.metadata
import importlib.util
import os
from pathlib import Path

from turnout.platforms.platform import Platform

GENERIC_MODULE = "fused_moe_90"
H100_MODULE = "fused_moe_90_h100_prebuilt_d"
H20_MODULE = "fused_moe_90_h20_prebuilt_d"
H100_NAME = "NVIDIA H100 80GB HBM3"
H20_PROCESSORS = 78
_PROVIDERS = "flashinfer.jit_cache.providers"  # the entry points of its wheels of prebuilt kernels


def sm90_slow_build(platform: Platform) -> str | None:
    """Returns what FlashInfer would have to compile for this GPU, or None if that is built."""
    version = platform.libraries["flashinfer"]
    may_compile = not os.environ.get("FLASHINFER_DISABLE_JIT")
    module = _module_for(platform) if may_compile else GENERIC_MODULE
    # An H100 takes the prebuilt generic module before it compiles its own. An H20 does not.
    prebuilt = [module, GENERIC_MODULE] if module == H100_MODULE else [module]
    if any(_is_prebuilt(name, version) for name in prebuilt):
        return None
    if may_compile and _is_cached(module, version):
        return None
    return "is not prebuilt for this GPU, and compiling it can take an hour"


def _module_for(platform: Platform) -> str:
    """Returns the name of the module that FlashInfer compiles for this GPU."""
    if platform.processors == H20_PROCESSORS:
        return H20_MODULE
    return H100_MODULE if platform.name == H100_NAME else GENERIC_MODULE


def _is_prebuilt(module: str, version: str) -> bool:
    """Returns whether FlashInfer's own package, or a wheel of its version, holds the module."""
    library = f"{module}/{module}.so"
    spec = importlib.util.find_spec("flashinfer")
    if spec and spec.origin and (Path(spec.origin).parent / "data" / "aot" / library).exists():
        return True
    for provider in importlib.metadata.entry_points(group=_PROVIDERS):
        wheel = provider.dist
        if wheel is None or not provider.name.startswith("sm90"):
            continue
        same_version = wheel.version.partition("+")[0] == version.partition("+")[0]
        package = Path(str(wheel.locate_file(provider.module.replace(".", "/"))))
        usable = same_version or os.environ.get("FLASHINFER_DISABLE_VERSION_CHECK")
        if usable and (package / "jit_cache" / library).exists():
            return True
    return False


def _is_cached(module: str, version: str) -> bool:
    """Returns whether an earlier run has compiled the module, for any set of architectures."""
    home = os.path.expanduser("~")  # noqa: PTH111 - Path's may raise
    base = os.environ.get("FLASHINFER_WORKSPACE_BASE") or home
    workspace = Path(base, ".cache", "flashinfer", version)
    return any(workspace.glob(f"*/cached_ops/{module}/{module}.so"))
