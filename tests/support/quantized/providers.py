"""The kernels that multiply by quantized weights, and the settings that make an engine run one."""

import pytest

from tests.support.described import setup_for
from tests.support.kernels import CATALOG, device_for
from turnout.dispatch.kernel import reference_kernel

OPS = [op for op in CATALOG.ops if op.name in ("quantized_linear", "w8a8_linear")]
# These take every format, size and dtype.
PORTABLE_PROVIDERS = ("reference", "numba", "triton")
GPU_KERNELS = [
    *(kernel for kernel in CATALOG.kernels if kernel.op in OPS and "cuda" in kernel.platforms),
    *map(reference_kernel, OPS),
]


def forcing(provider):
    """Returns the settings that force a portable provider on every quantized layer."""
    if provider == "triton":
        pytest.importorskip("triton")
    device = device_for(provider).platform.kind
    return dict(kernels=f"quantized_linear={provider}", device=device)


def preferring(kernel):
    """Returns the settings that run a kernel on all the layers that it takes."""
    return dict(kernels=f"+{kernel.name}")


def is_planned(kernel, folder, platform, **settings):
    """Returns whether a checkpoint runs a kernel on a platform, if the user prefers that kernel."""
    plan = setup_for(folder, platform, **preferring(kernel), **settings).plan
    return any(choice.kernel.name == kernel.name for choice in plan.choices)
