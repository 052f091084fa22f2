"""Normalization layers. Every rank holds their whole weights."""

from dataclasses import replace
from typing import Any

import torch

from turnout.dispatch.op import Function
from turnout.layers.builder import Builder
from turnout.ops.norm.op import NORM, NormSpec
from turnout.ops.quantize.format import ActivationFormat
from turnout.ops.w8a8_linear.op import W8A8_TOKENS


class Norm:
    """The base of the norms. A norm can quantize its result to 8 bits for the next layer."""

    bias: torch.Tensor | None = None

    def __init__(
        self, builder: Builder, name: str, spec: NormSpec, role: str, in_decode_graph: bool = False
    ) -> None:
        self.spec = spec
        self.role = role
        self.in_decode_graph = in_decode_graph
        identity = 0.0 if spec.unit_offset else None
        self.weight = builder.weight(f"{name}.weight", spec.size, dummy_value=identity)
        self.kernel = builder.op(NORM, spec, role, in_decode_graph)
        self.quant_kernel: Function | None = None

    def fuse_output_quant(self, builder: Builder, output_format: ActivationFormat | None) -> None:
        """Fuses quantization to `output_format` into the norm, for batch sizes in W8A8_TOKENS."""
        if output_format is None:
            return
        spec = replace(self.spec, output_format=output_format)
        role = f"{self.role} to {output_format.code_type}"
        self.quant_kernel = builder.op(NORM, spec, role, self.in_decode_graph, tokens=W8A8_TOKENS)

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        """Returns `norm(x)`. With a residual, does `residual += x` in place and normalizes that.

        The result is a tensor, or `QuantizedActivations` after `fuse_output_quant`, at W8A8_TOKENS.
        """
        if self.quant_kernel is not None and x.shape[0] in W8A8_TOKENS:
            return self.quant_kernel(x, self.weight, self.bias, residual)
        return self.kernel(x, self.weight, self.bias, residual)


class RMSNorm(Norm):
    """RMSNorm, which with `residual` is fused with the addition to the residual stream."""

    unit_offset = False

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
        spec = NormSpec(
            dtype=builder.dtype,
            size=hidden_size,
            eps=eps,
            unit_offset=self.unit_offset,
            residual=residual,
        )
        super().__init__(builder, name, spec, role, in_decode_graph)


class UnitOffsetRMSNorm(RMSNorm):
    """RMSNorm that multiplies by 1 + weight, like vLLM's GemmaRMSNorm.

    The kernels add the 1 in float32, because a 16-bit sum would lose the weight's low bits.
    """

    unit_offset = True


class LayerNorm(Norm):
    """LayerNorm with a bias, which the vision and audio towers use."""

    def __init__(
        self, builder: Builder, name: str, hidden_size: int, eps: float, *, role: str
    ) -> None:
        spec = NormSpec(dtype=builder.dtype, size=hidden_size, eps=eps, centered=True)
        super().__init__(builder, name, spec, role)
        self.bias = builder.weight(f"{name}.bias", hidden_size)
