"""The kernels that multiply by quantized weights, and the settings that make an engine run one."""

import pytest

from tests.support.described import setup_for
from tests.support.engines import small_llm
from tests.support.kernels import CATALOG, DEVICE, device_for
from tests.support.ranks import SHARED_DEVICE
from tests.support.trials import planned_kernels
from turnout.dispatch.kernel import reference_kernel

OPS = [op for op in CATALOG.ops if op.name in ("quantized_linear", "w8a8_linear")]
# These take every format, size and dtype.
PORTABLE_PROVIDERS = ("reference", "numba", "triton")
# By name, because a provider may declare a kernel for each type of code.
_CUDA_KERNELS = {
    kernel.name: kernel
    for kernel in CATALOG.kernels
    if kernel.op in OPS and "cuda" in kernel.platforms
}
GPU_KERNELS = [*_CUDA_KERNELS.values(), *map(reference_kernel, OPS)]
_OTHER_OPS_PLAIN = ",".join(
    f"{op.name}=reference" for op in CATALOG.ops if op not in OPS and op.name != "quantize"
)
# Settings under which only the ops that quantization adds are compiled, which saves time.
QUANTIZED_OPS_ONLY = dict(kernels=_OTHER_OPS_PLAIN, enforce_eager=True)


def forcing(provider):
    """Returns the settings that force a portable provider on every quantized layer."""
    if provider == "triton":
        pytest.importorskip("triton")
    device = str(device_for(provider).torch)  # Ranks share a device that is named by its index.
    return dict(kernels=f"reference,quantized_linear={provider}", device=device)


def only(kernel):
    """Returns the settings that run a kernel wherever it can run, and the references elsewhere."""
    others = {other.name for other in CATALOG.kernels if other.op in OPS} - {kernel.name}
    bans = [f"-{name}" for name in sorted(others)]
    return dict(kernels=",".join([f"+{kernel.name}", *bans, _OTHER_OPS_PLAIN]), enforce_eager=True)


def llm_through(kernel, folder, world_size=1):
    """Returns a bfloat16 engine that runs a GPU kernel, or skips the test if no layer can."""
    settings = dict(dtype="bfloat16", tensor_parallel_size=world_size)
    if not is_planned(kernel, folder, DEVICE.platform, **settings):
        pytest.skip(f"{kernel.name} takes no layer of this format here")
    llm = small_llm(folder, device=SHARED_DEVICE, **settings, **only(kernel))
    assert kernel.name in planned_kernels(llm)
    return llm


def is_planned(kernel, folder, platform, **settings):
    """Returns whether any of a checkpoint's layers can run a kernel on a platform."""
    plan = setup_for(folder, platform, **only(kernel), **settings).plan
    return any(choice.kernel.name == kernel.name for choice in plan.choices)
