"""Runs a kernel beside its reference: on the GPU if there is one, and otherwise in Triton's interpreter."""

import dataclasses

import pytest
import torch

from turnout.dispatch.layout import in_layout
from turnout.ops.catalog import built_in_catalog
from turnout.platforms.backends import detect, open_device
from turnout.platforms.torch_calls import tensors

CATALOG = built_in_catalog()
DEVICE = open_device(detect("auto", CATALOG.libraries))
CPU = open_device(detect("cpu", CATALOG.libraries))
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def device_for(provider):
    """Skips the test where the provider cannot run."""
    kernel = next((each for each in CATALOG.kernels if each.provider == provider), None)
    device = (
        CPU if kernel and "cpu" in kernel.platforms and "cuda" not in kernel.platforms else DEVICE
    )
    if kernel and any(name not in device.platform.libraries for name in kernel.libraries):
        pytest.skip(f"{provider} is not installed")
    if kernel and device.platform.kind != "cpu" and device.platform.arch not in kernel.archs:
        pytest.skip(f"{provider} is not made for this GPU")
    return device


def bind(op, spec, provider, device=None):
    """The function takes weights as the checkpoint stores them, whatever the kernel's layout."""
    device = device or device_for(provider)
    (kernel,) = (
        each for each in CATALOG.candidates(op, spec, device.platform) if each.provider == provider
    )
    assert kernel.objection(spec, device.platform, forced=True) is None
    function = kernel.bind(spec, device)

    def arranging(*arguments):
        arguments = list(arguments)
        for index in op.weight_arguments:
            arguments[index] = copied(arguments[index])
            assert kernel.layout.objection(arguments[index]) is None
        return function(*in_layout(kernel.layout, op, spec, arguments))

    return arranging if kernel.layout else function


def tensor(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE.torch)


def copied(value, dtype=None):
    """A deep copy of an op's arguments, with their floats in `dtype`."""
    if isinstance(value, torch.Tensor):
        return value.to(dtype if value.is_floating_point() else None, copy=True)
    if isinstance(value, tuple):
        items = [copied(each, dtype) for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value


def floats(value):
    return [each for each in tensors(value) if each.is_floating_point()]


def assert_matches_reference(op, spec, provider, arguments):
    """Compare the result, and every argument after the call, with the reference's in float32.

    The bound is three times the reference's own error at the spec's dtype. That error is often a single rounding,
    and attention on tensor cores also rounds its weights.
    """
    device = device_for(provider)

    def outcome(spec, provider, arguments):
        return floats((bind(op, spec, provider, device)(*arguments), arguments))

    exact = outcome(
        dataclasses.replace(spec, dtype=torch.float32),
        "reference",
        copied(arguments, torch.float32),
    )
    plain = outcome(spec, "reference", copied(arguments))
    for found, own, wanted in zip(outcome(spec, provider, arguments), plain, exact, strict=True):
        assert (found.dtype, found.shape) == (own.dtype, wanted.shape)
        bound = 3 * (own - wanted).nan_to_num().abs().max() + 1e-5 * wanted.nan_to_num().abs().max()
        torch.testing.assert_close(found.float(), wanted, rtol=0, atol=bound.item(), equal_nan=True)
