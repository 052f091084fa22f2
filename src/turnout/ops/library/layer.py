"""What the layers share, and the string in which each gives its settings to its operator."""

import functools
import json
import os
from typing import Any

import torch

from turnout import validation
from turnout.dispatch.overrides import VARIABLE, read_overrides
from turnout.ops.catalog import installed_catalog

SETTINGS_VERSION = 1  # exported programs and pickled layers store the string


class Layer(torch.nn.Module):
    """Holds only tensors and plain values, so that it can be copied, pickled and traced."""

    def __init__(self, kernels: str | None, trial: bool, **fields: Any) -> None:
        super().__init__()
        kernels = os.environ.get(VARIABLE, "") if kernels is None else kernels
        if not isinstance(kernels, str):
            raise ValueError(
                f"kernels must be a string such as 'rope=triton,-aiter', not {kernels!r}"
            )
        _check_names(kernels)
        own = dict(
            version=SETTINGS_VERSION, kernels=kernels, trial=validation.boolean("trial", trial)
        )
        self._settings = json.dumps(own | fields)

    def _amend(self, **fields: Any) -> None:
        self._settings = json.dumps(read_settings(self._settings) | fields)

    def _admit(self, *weights: torch.Tensor | None, **inputs: object) -> None:
        """What the operator cannot check for itself."""
        for name, value in inputs.items():
            if not isinstance(value, torch.Tensor):
                raise ValueError(f"{name} must be a tensor, not {type(value).__name__}")
        tensors = (*weights, *inputs.values())
        if torch.is_grad_enabled() and any(
            isinstance(each, torch.Tensor) and each.requires_grad for each in tensors
        ):
            raise RuntimeError(
                "turnout.ops is for inference and has no gradients, but an input or a weight requires one: "
                "call it under torch.inference_mode() or torch.no_grad()"
            )


@functools.cache
def read_settings(text: str) -> dict[str, Any]:
    """The result is shared, and must not be changed."""
    settings: dict[str, Any] = json.loads(text)
    if settings["version"] != SETTINGS_VERSION:
        raise ValueError(
            "this layer was saved by another release of Turnout, and must be made again"
        )
    return settings


def as_parameter(tensor: torch.Tensor | None) -> torch.nn.Parameter | None:
    """It shares the tensor's memory if that is contiguous. A parameter stays itself, so that tied weights stay tied."""
    if tensor is None or (isinstance(tensor, torch.nn.Parameter) and tensor.is_contiguous()):
        return tensor
    return torch.nn.Parameter(tensor.detach().contiguous(), tensor.requires_grad)


@functools.cache
def _check_names(kernels: str) -> None:
    if kernels:
        read_overrides(kernels, installed_catalog())
