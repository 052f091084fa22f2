"""The `Linear` layer and its custom operator."""

import functools
from typing import Any

import torch
from torch import Tensor

from turnout import validation
from turnout.dispatch.plan_file import plan_as_json
from turnout.ops.library.arguments import check_tensor, dense, dense_rows
from turnout.ops.library.layer import OpLayer, as_parameter, read_settings
from turnout.ops.library.planning import BoundOp, PlanRequest, plan_for
from turnout.ops.linear.op import LINEAR, LinearSpec

_ACTIVATIONS = ("gelu", "gelu_tanh")
_TOKEN_AXES = {0: 0, 3: 0}  # of x and the residual


class Linear(OpLayer):
    """Computes activation(x @ weight.T + bias) + residual, for a weight of [outputs, inputs].

    `weight` and `bias` become its parameters, with no copy if they are contiguous. `activation`
    is "gelu" or "gelu_tanh".
    """

    weight: torch.nn.Parameter
    bias: torch.nn.Parameter | None

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        activation: str | None = None,
        kernels: str | None = None,
        trial: bool = True,
    ) -> None:
        if activation is not None:
            validation.one_of("activation", activation, _ACTIVATIONS)
        super().__init__(kernels, trial, activation=activation)
        check_tensor("weight", weight, ("outputs", "inputs"))
        if not weight.numel():
            raise ValueError(
                f"weight must have outputs and inputs, unlike one of shape {list(weight.shape)}"
            )
        if bias is not None:
            check_tensor("bias", bias, weight.shape[:1], device=weight.device)
        self.register_parameter("weight", as_parameter(weight))
        self.register_parameter("bias", as_parameter(bias))

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Returns a new [..., outputs] for x of [..., inputs] and a residual of [..., outputs]."""
        inputs = {"x": x}
        if residual is not None:
            inputs["residual"] = residual
        self._check_inputs(self.weight, self.bias, **inputs)
        out: Tensor = _linear(x, self.weight, self.bias, residual, self._settings)
        return out

    def explain(self, x: Tensor, residual: Tensor | None = None) -> dict[str, Any]:
        """Returns the plan for a call like this one, making it now if there is none."""
        _check_arguments(x, self.weight, self.bias, residual)
        bound_op = _bound_op_for(x, self.weight, self.bias, residual, self._settings)
        return plan_as_json(bound_op.plan)


@torch.library.custom_op("turnout::linear", mutates_args=())
def _linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, settings: str
) -> Tensor:
    if not x.numel():
        return _empty_result(x, weight, bias, residual, settings)
    _check_arguments(x, weight, bias, residual)
    bound_op = _bound_op_for(x, weight, bias, residual, settings)
    if bias is not None:
        bias = dense(bias if bias.dtype == x.dtype else bias.to(x.dtype))
    if residual is not None:
        residual = dense_rows(residual)
    out: Tensor = bound_op(dense_rows(x), dense(weight), bias, residual)
    return out if x.ndim == 2 else out.view(*x.shape[:-1], -1)


def _empty_result(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, settings: str
) -> Tensor:
    _check_arguments(x, weight, bias, residual)
    return x.new_empty(*x.shape[:-1], weight.shape[0])


_linear.register_fake(_empty_result)


def _check_arguments(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None
) -> None:
    check_tensor("weight", weight, ("outputs", "inputs"))
    outputs, inputs = weight.shape
    device = weight.device
    check_tensor("x", x, ("...", inputs), (weight.dtype, torch.float32), device)
    if bias is not None:
        check_tensor("bias", bias, (outputs,), (x.dtype, weight.dtype), device)
    if residual is not None:
        check_tensor("residual", residual, (*x.shape[:-1], outputs), (x.dtype,), device)


def _bound_op_for(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, settings: str
) -> BoundOp:
    has_bias = bias is not None
    has_residual = residual is not None
    return _bind(settings, x.device, x.dtype, weight.dtype, weight.shape, has_bias, has_residual)


@functools.cache
def _bind(
    settings_json: str,
    device: torch.device,
    dtype: torch.dtype,
    weight_dtype: torch.dtype,
    weight_shape: torch.Size,
    has_bias: bool,
    has_residual: bool,
) -> BoundOp:
    settings = read_settings(settings_json)
    outputs, inputs = weight_shape
    spec = LinearSpec(
        dtype=dtype,
        outputs=outputs,
        inputs=inputs,
        weight_dtype=None if weight_dtype == dtype else weight_dtype,
        bias=has_bias,
        activation=settings["activation"],
        residual=has_residual,
    )
    request = PlanRequest(LINEAR, spec, settings["kernels"], settings["trial"], device)
    return BoundOp(*plan_for(request), token_axes=_TOKEN_AXES)
