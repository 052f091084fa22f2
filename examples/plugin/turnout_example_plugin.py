"""A worked plugin: RMSNorm by PyTorch's own function. After `pip install .`, `turnout explain MODEL` lists it."""

from collections.abc import Callable

import torch

from turnout.dispatch import ANY, Device, Kernel
from turnout.ops import NORM, NormSpec


def build(spec: NormSpec, device: Device) -> Callable[..., torch.Tensor]:
    """Called once for each spec. A vendor's library is imported here, and named in `requires`."""
    shape = [spec.size]

    def norm(x: torch.Tensor, weight: torch.Tensor, bias: None = None, residual: None = None) -> torch.Tensor:
        return torch.rms_norm(x, shape, weight, spec.eps)

    return norm


KERNEL = Kernel(
    op=NORM,
    provider="example",
    build=build,
    platforms=ANY,
    priority=1,  # above the reference and below Triton, unless the trial finds otherwise
    # `centered` is left out, so LayerNorm is refused. `residual` is a fusion, so Turnout adds it around this kernel.
    handles=dict(dtype=(torch.float32, torch.bfloat16, torch.float16), size=ANY, eps=ANY),
)
