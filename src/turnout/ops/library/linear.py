"""The `Linear` layer and its operator."""

import functools
from typing import Any

import torch
from torch import Tensor

from turnout import validation
from turnout.dispatch.report import plan_as_json
from turnout.ops.library.arguments import check, dense, rows
from turnout.ops.library.layer import Layer, as_parameter, read_settings
from turnout.ops.library.planned import Planned
from turnout.ops.library.planning import Request, plan_for
from turnout.ops.linear.op import LINEAR, LinearSpec

_ACTIVATIONS = ("gelu", "gelu_tanh")


class Linear(Layer):
    """activation(x @ weight.T + bias) + residual, for a weight of [outputs, inputs].

    It shares the tensors given, as the parameters `weight` and `bias`. `activation` is "gelu" or "gelu_tanh".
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
        check("weight", weight, ("outputs", "inputs"))
        if not weight.numel():
            raise ValueError(
                f"weight must have outputs and inputs, unlike one of shape {list(weight.shape)}"
            )
        if bias is not None:
            check("bias", bias, weight.shape[:1], device=weight.device)
        self.register_parameter("weight", as_parameter(weight))
        self.register_parameter("bias", as_parameter(bias))

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """x is [..., inputs]. The residual and the result, which is a new tensor, are [..., outputs]."""
        self._admit(
            self.weight, self.bias, x=x, **({} if residual is None else {"residual": residual})
        )
        out: Tensor = _linear(x, self.weight, self.bias, residual, self._settings)
        return out

    def explain(self, x: Tensor, residual: Tensor | None = None) -> dict[str, Any]:
        """The plan for a call like this one, which is made now if there is none."""
        _check(x, self.weight, self.bias, residual)
        return plan_as_json(_kernels(x, self.weight, self.bias, residual, self._settings).plan)


@torch.library.custom_op("turnout::linear", mutates_args=())
def _linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, settings: str
) -> Tensor:
    if not x.numel():
        return _empty_result(x, weight, bias, residual, settings)
    _check(x, weight, bias, residual)
    out: Tensor = _kernels(x, weight, bias, residual, settings)(
        rows(x),
        dense(weight),
        None if bias is None else dense(bias if bias.dtype == x.dtype else bias.to(x.dtype)),
        None if residual is None else rows(residual),
    )
    return out if x.ndim == 2 else out.view(*x.shape[:-1], -1)


def _empty_result(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, settings: str
) -> Tensor:
    _check(x, weight, bias, residual)
    return x.new_empty(*x.shape[:-1], weight.shape[0])


_linear.register_fake(_empty_result)


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> None:
    check("weight", weight, ("outputs", "inputs"))
    (outputs, inputs), device = weight.shape, weight.device
    check("x", x, ("...", inputs), (weight.dtype, torch.float32), device)
    if bias is not None:
        check("bias", bias, (outputs,), (x.dtype, weight.dtype), device)
    if residual is not None:
        check("residual", residual, (*x.shape[:-1], outputs), (x.dtype,), device)


def _kernels(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, settings: str
) -> Planned:
    return _planned(
        settings,
        x.device,
        x.dtype,
        weight.dtype,
        weight.shape,
        bias is not None,
        residual is not None,
    )


@functools.cache
def _planned(
    settings: str,
    device: torch.device,
    dtype: torch.dtype,
    weight_dtype: torch.dtype,
    shape: torch.Size,
    bias: bool,
    residual: bool,
) -> Planned:
    own = read_settings(settings)
    spec = LinearSpec(
        dtype=dtype,
        outputs=shape[0],
        inputs=shape[1],
        weight_dtype=None if weight_dtype == dtype else weight_dtype,
        bias=bias,
        activation=own["activation"],
        residual=residual,
    )
    return Planned(
        *plan_for(Request(LINEAR, spec, own["kernels"], own["trial"], device)),
        token_axes={0: 0, 3: 0},
    )
