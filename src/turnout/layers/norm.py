"""Normalization layers. Every rank holds their whole weights."""

import torch

from turnout.layers.builder import Builder
from turnout.ops.norm.op import NORM, NormSpec


class RMSNorm:
    """RMSNorm, which with `residual` is fused with the addition to the residual stream."""

    def __init__(
        self,
        builder: Builder,
        name: str,
        hidden_size: int,
        eps: float,
        *,
        role: str,
        residual: bool = False,
        in_decode_graph: bool = False,
    ) -> None:
        self.weight = builder.weight(f"{name}.weight", hidden_size)
        spec = NormSpec(dtype=builder.dtype, size=hidden_size, eps=eps, residual=residual)
        self.kernel = builder.op(NORM, spec, role, in_decode_graph)

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        """Returns `norm(x)`. With a residual, does `residual += x` in place and normalizes that."""
        output: torch.Tensor = self.kernel(x, self.weight, None, residual)
        return output


class LayerNorm:
    """LayerNorm with a bias, which the vision and audio towers use."""

    def __init__(
        self, builder: Builder, name: str, hidden_size: int, eps: float, *, role: str
    ) -> None:
        self.weight = builder.weight(f"{name}.weight", hidden_size)
        self.bias = builder.weight(f"{name}.bias", hidden_size)
        spec = NormSpec(dtype=builder.dtype, size=hidden_size, eps=eps, centered=True)
        self.kernel = builder.op(NORM, spec, role)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = self.kernel(x, self.weight, self.bias, None)
        return output
