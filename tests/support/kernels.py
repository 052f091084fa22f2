"""Runs a kernel beside its reference: on the GPU, or else in Triton's interpreter."""

import dataclasses
import os

import pytest
import torch

from turnout.dispatch.layout import apply_layout
from turnout.dispatch.trial.check import Expected, check
from turnout.ops.catalog import built_in_catalog
from turnout.platforms.backends import detect, open_device
from turnout.platforms.cpu_graph import find_tensors

CATALOG = built_in_catalog()
DEVICE = open_device(detect("auto", CATALOG.libraries))
CPU = open_device(detect("cpu", CATALOG.libraries))
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# Under compute-sanitizer nothing is cached, and a CUDA graph cannot capture an allocation.
CAPTURES = "PYTORCH_NO_CUDA_MEMORY_CACHING" not in os.environ


def device_for(provider):
    """Returns the device that the provider runs on, or skips the test if there is none."""
    kernel = next((kernel for kernel in CATALOG.kernels if kernel.provider == provider), None)
    if kernel is None:  # the reference
        return DEVICE
    cpu_only = "cpu" in kernel.platforms and "cuda" not in kernel.platforms
    device = CPU if cpu_only else DEVICE
    if any(name not in device.platform.libraries for name in kernel.libraries):
        pytest.skip(f"{provider} is not installed")
    if device.platform.kind != "cpu" and device.platform.arch not in kernel.archs:
        pytest.skip(f"{provider} is not made for this GPU")
    return device


def find_kernel(op, spec, provider, device):
    """Returns the provider's kernel for the op, which must take the spec."""
    candidates = CATALOG.candidates(op, spec, device.platform)
    (kernel,) = (kernel for kernel in candidates if kernel.provider == provider)
    assert kernel.objection(spec, device.platform, forced=True) is None
    return kernel


def bind(op, spec, provider, device=None):
    """Returns the provider's function for the op.

    It takes weights as the checkpoint stores them, whatever the kernel's layout.
    """
    device = device or device_for(provider)
    kernel = find_kernel(op, spec, provider, device)
    function = kernel.bind(spec, device)

    def arranging(*arguments):
        arguments = list(arguments)
        for index in op.weight_arguments:
            arguments[index] = copied(arguments[index])
            assert kernel.layout.objection(arguments[index]) is None
        return function(*apply_layout(kernel.layout, op, spec, arguments))

    return arranging if kernel.layout else function


@torch.inference_mode()
def run_trial_check(op, spec, provider, tokens):
    """Runs the trial's check of the provider's kernel, which raises KernelFault if it fails.

    Returns the kernel, the reference's `Expected` outputs and the kernel's error.
    """
    device = device_for(provider)
    kernel = find_kernel(op, spec, provider, device)
    expected = Expected(op, spec, tokens, device)
    in_graph = device.platform.graphs and kernel.capturable and CAPTURES
    return kernel, expected, check(kernel, spec, device, expected, in_graph)


def tensor(values, dtype=torch.int32):
    """Returns a tensor on the default device."""
    return torch.tensor(values, dtype=dtype, device=DEVICE.torch)


def copied(value, dtype=None):
    """Returns a deep copy of an op's arguments, with their floats in `dtype`."""
    if isinstance(value, torch.Tensor):
        is_float = value.is_floating_point() and value.itemsize > 1  # FP8 codes stay codes
        return value.to(dtype if is_float else None, copy=True)
    if isinstance(value, tuple):
        items = [copied(item, dtype) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value


def floats(value):
    """Returns the floating-point tensors in a nested value, with FP8 as float32."""
    tensors = [tensor for tensor in find_tensors(value) if tensor.is_floating_point()]
    return [tensor.float() if tensor.itemsize == 1 else tensor for tensor in tensors]


def assert_matches_reference(op, spec, provider, arguments):
    """Compares the result, and every argument after the call, with the reference's in float32.

    The bound is three times the reference's own error at the spec's dtype. That error is often a
    single rounding, and attention on tensor cores also rounds its weights. The trial's measure
    would allow any value where the reference has NaN, and this one does not.
    """
    device = device_for(provider)

    def outputs(spec, provider, arguments):
        result = bind(op, spec, provider, device)(*arguments)
        return floats((result, arguments))

    float32_spec = dataclasses.replace(spec, dtype=torch.float32)
    all_exact = outputs(float32_spec, "reference", copied(arguments, torch.float32))
    all_plain = outputs(spec, "reference", copied(arguments))
    all_actual = outputs(spec, provider, arguments)
    for actual, plain, exact in zip(all_actual, all_plain, all_exact, strict=True):
        assert (actual.dtype, actual.shape) == (plain.dtype, exact.shape)
        reference_error = (plain - exact).nan_to_num().abs().max()
        bound = 3 * reference_error + 1e-5 * exact.nan_to_num().abs().max()
        torch.testing.assert_close(actual.float(), exact, rtol=0, atol=bound.item(), equal_nan=True)
