"""Fixtures that the tests of several ops share."""

import pytest
import torch


@pytest.fixture
def new_buffers_hold_nan(monkeypatch):
    """Fills new tensors with bytes of 0xFF, which are NaN as floats and -1 as integers."""

    def poisoning(make):
        def poisoned(*arguments, **options):
            tensor = make(*arguments, **options)
            tensor.view(-1).view(torch.uint8).fill_(255)
            return tensor

        return poisoned

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoning(torch.Tensor.new_empty))
    monkeypatch.setattr(torch, "empty_like", poisoning(torch.empty_like))
