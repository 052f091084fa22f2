"""Stacking the tensors of separate experts as they are loaded."""

import pytest
import torch

from tests.support.kernels import DEVICE
from turnout.layers.moe.stacking import stack_on_device


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int32], ids=str)
@pytest.mark.parametrize(
    ("shape", "index"),
    [
        ((), ...),
        ((1, 1), ...),
        ((6, 10), (slice(1, 4), slice(2, 3))),
        ((1024, 1024), slice(16, None)),  # enough for several threads
    ],
    ids=str,
)
def test_the_stack_has_each_part_in_order(dtype, shape, index):
    torch.manual_seed(0)
    parts = [(torch.randn(shape) * 50).to(dtype)[index] for _ in range(7)]
    stack = stack_on_device(parts, DEVICE.torch)
    assert (stack.dtype, stack.device.type) == (dtype, DEVICE.torch.type)
    assert torch.equal(stack.cpu().float(), torch.stack([part.float() for part in parts]))
