"""The base class of the library's modules, and the settings that they pass to their operators."""

import functools
import json
import os
from typing import Any

import torch

from turnout import validation
from turnout.dispatch.overrides import VARIABLE, read_overrides
from turnout.ops.catalog import installed_catalog
from turnout.ops.library.arguments import require_tensor

SETTINGS_VERSION = 1  # exported programs and pickled layers store the string


class OpLayer(torch.nn.Module):
    """A module that calls a custom operator, with its settings as a JSON string.

    It holds only tensors and plain values, so that it can be copied, pickled and traced.
    """

    def __init__(self, kernels: str | None, trial: bool, **fields: Any) -> None:
        super().__init__()
        if kernels is None:
            kernels = os.environ.get(VARIABLE, "")
        if not isinstance(kernels, str):
            raise ValueError(
                f"kernels must be a string such as 'rope=triton,-aiter', not {kernels!r}"
            )
        _validate_kernels_setting(kernels)
        trial = validation.boolean("trial", trial)
        settings = dict(version=SETTINGS_VERSION, kernels=kernels, trial=trial, **fields)
        self._settings = json.dumps(settings)

    def _update_settings(self, **fields: Any) -> None:
        self._settings = json.dumps(read_settings(self._settings) | fields)

    def _check_inputs(self, *weights: torch.Tensor | None, **inputs: object) -> None:
        """Makes the checks that the operator cannot: for tensors, and against gradients."""
        tensors = [require_tensor(name, value) for name, value in inputs.items()]
        tensors += [weight for weight in weights if weight is not None]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise RuntimeError(
                "turnout.ops is for inference and has no gradients, "
                "but an input or a weight requires one: "
                "call it under torch.inference_mode() or torch.no_grad()"
            )


@functools.cache
def read_settings(settings_json: str) -> dict[str, Any]:
    """Parses a layer's settings. The result is cached, so it must not be changed."""
    settings: dict[str, Any] = json.loads(settings_json)
    if settings["version"] != SETTINGS_VERSION:
        raise ValueError(
            "this layer was saved by another release of Turnout, and must be made again"
        )
    return settings


def as_parameter(tensor: torch.Tensor | None) -> torch.nn.Parameter | None:
    """Returns the tensor as a contiguous parameter, in the same memory if it can.

    A contiguous parameter is returned as it is, so that tied weights stay tied.
    """
    if tensor is None or (isinstance(tensor, torch.nn.Parameter) and tensor.is_contiguous()):
        return tensor
    return torch.nn.Parameter(tensor.detach().contiguous(), tensor.requires_grad)


@functools.cache
def _validate_kernels_setting(kernels: str) -> None:
    if kernels:
        read_overrides(kernels, installed_catalog())
