"""The linear op: its spec, reference and samples.

`linear(x, weight, bias=None, residual=None)` returns activation(x @ weight.T + bias) + residual.

x is [tokens, inputs] and weight is [outputs, inputs]. The activation "swiglu" takes the first half
of the outputs as gates and the second as their up projections, and gives silu(gate) * up.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import gelu, silu

from turnout.dispatch.op import Cost, Function, Op
from turnout.ops.launch import check_optional, check_tensor
from turnout.ops.samples import random_weight, with_outliers
from turnout.platforms.device import Device

ACTIVATIONS = (None, "gelu", "gelu_tanh", "swiglu")
_GELU_FORMS = {"gelu": "none", "gelu_tanh": "tanh"}
_WIDENED_VALUES = 1 << 24  # of the weight, at one time


@dataclass(frozen=True, kw_only=True)
class LinearSpec:
    """The shape, dtypes and fusions of a linear layer."""

    dtype: torch.dtype
    outputs: int
    inputs: int
    weight_dtype: torch.dtype | None = None  # a 16-bit one beside float32; None for the dtype
    bias: bool = False
    activation: str | None = None  # fusion: "gelu", "gelu_tanh" or "swiglu"
    residual: bool = False  # fusion

    @property
    def results(self) -> int:
        """Returns the number of values that the layer gives for each token."""
        return self.outputs // 2 if self.activation == "swiglu" else self.outputs


def check_arguments(
    spec: LinearSpec,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
) -> None:
    """Checks the arguments for a kernel that takes every tensor as contiguous."""
    check_tensor("x", x, spec.dtype, x.shape[0], spec.inputs, contiguous_dims=2)
    check_tensor(
        "weight",
        weight,
        spec.weight_dtype or spec.dtype,
        spec.outputs,
        spec.inputs,
        contiguous_dims=2,
    )
    check_optional(spec.bias, "bias", bias, spec.dtype, spec.outputs)
    check_optional(spec.residual, "residual", residual, spec.dtype, x.shape[0], spec.results)


def _reference(spec: LinearSpec, device: Device) -> Function:
    chunk_rows = max(_WIDENED_VALUES // spec.inputs, 1)

    def linear(
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        residual: None = None,
    ) -> Any:
        x_float = x.float()
        out = x.new_empty(len(x), spec.outputs)
        for start in range(0, spec.outputs, chunk_rows):
            chunk = slice(start, start + chunk_rows)
            product = x_float @ weight[chunk].float().T
            out[:, chunk] = product if bias is None else product + bias[chunk]
        return out

    return linear


def add_fusions(spec: Any, plain: Function) -> Function:
    """Returns `plain`, followed by a linear spec's activation and residual in PyTorch."""

    def linear(
        x: torch.Tensor,
        weight: Any,
        bias: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
    ) -> Any:
        out = plain(x, weight, bias)
        if spec.activation == "swiglu":
            out = silu(out[:, : spec.results]).mul_(out[:, spec.results :])
        elif spec.activation:
            out = gelu(out, approximate=_GELU_FORMS[spec.activation])
        return out.add_(residual) if spec.residual else out

    return linear


def _sample(spec: LinearSpec, tokens: int, device: torch.device) -> tuple[Any, ...]:
    x = torch.randn(tokens, spec.inputs, dtype=spec.dtype, device=device)
    weight = x.new_empty(spec.outputs, spec.inputs, dtype=spec.weight_dtype)
    random_weight(weight, lambda values: values.normal_(std=spec.inputs**-0.5))
    bias = x.new_empty(spec.outputs).normal_() if spec.bias else None
    residual = x.new_empty(tokens, spec.results).normal_() if spec.residual else None
    return x, weight, bias, residual


def _cost(spec: LinearSpec, tokens: int) -> Cost:
    weights = spec.outputs * spec.inputs
    values = tokens * (spec.inputs + spec.results * (1 + spec.residual))
    moved = weights * (spec.weight_dtype or spec.dtype).itemsize + values * spec.dtype.itemsize
    return Cost(moved, 2 * tokens * weights)


LINEAR = Op(
    name="linear",
    spec=LinearSpec,
    reference=_reference,
    sample=_sample,
    awkward=with_outliers(_sample),
    cost=_cost,
    weight_arguments=(1,),
    fusions=("activation", "residual"),
    complete=add_fusions,
)
