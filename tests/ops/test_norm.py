"""The norm op: Triton's kernel against the reference, and the reference against PyTorch."""

import pytest
import torch
from torch.nn import functional

from tests.support.kernels import DEVICE, DTYPES, assert_matches_reference, bind, device_for
from turnout.ops.norm.op import NORM, NormSpec


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("size", "centered", "residual"), [(2560, False, True), (97, False, False), (1152, True, False)]
)
def test_norm(dtype, size, centered, residual):
    spec = NormSpec(dtype=dtype, size=size, eps=1e-6, centered=centered, residual=residual)
    arguments = NORM.sample(spec, 5, DEVICE.torch)
    x = arguments[0]
    x[0, 0] = 20000  # an outlier whose square overflows float16
    x[1] = 0
    assert_matches_reference(NORM, spec, "triton", arguments)


def test_the_norm_reference_is_pytorch_s():
    spec = NormSpec(dtype=torch.float32, size=33, eps=1e-5, centered=True, residual=True)
    x, weight, bias, residual = NORM.sample(spec, 4, DEVICE.torch)
    total = x + residual
    actual = bind(NORM, spec, "reference")(x, weight, bias, residual)
    torch.testing.assert_close(actual, functional.layer_norm(total, [33], weight, bias))
    assert torch.equal(residual, total)


@pytest.mark.parametrize("provider", ["reference", "triton", "numba"])
def test_the_unit_offset_is_added_in_float32(provider):
    spec = NormSpec(dtype=torch.float16, size=1000, eps=1e-6, unit_offset=True)
    x, weight, _, _ = NORM.sample(spec, 4, device_for(provider).torch)
    weight.fill_(0.0004)  # 1 + this is 1 in float16
    expected = functional.rms_norm(x.float(), [1000], 1 + weight.float(), 1e-6).half()
    actual = bind(NORM, spec, provider)(x, weight)
    assert (actual == expected).float().mean() > 0.99  # it would be about 0.4
