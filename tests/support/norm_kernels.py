"""Declarations of made-up `norm` kernels, for tests that make up their verdicts too."""

from dataclasses import replace

import torch

from turnout.dispatch import ANY, Kernel
from turnout.ops import NORM, NormSpec

OP = replace(NORM, takes_layouts=True)
SPEC = NormSpec(dtype=torch.float32, size=8, eps=1e-6)


def kernel(provider, priority, build=NORM.reference, **declaration):
    """Returns a kernel for `OP` that runs on any platform."""
    return Kernel(
        op=OP,
        provider=provider,
        build=build,
        handles=dict(dtype=ANY, size=ANY, eps=ANY),
        platforms=ANY,
        priority=priority,
        **declaration,
    )
