"""The norm op: Triton's kernel against the reference, and the reference against PyTorch."""

import pytest
import torch
from torch.nn import functional

from tests.support.kernels import DEVICE, DTYPES, assert_matches_reference, bind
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
