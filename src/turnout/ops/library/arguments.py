"""Validates a user's tensors, real or fake, and copies those that a kernel could misread."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from turnout.ops.launch import FLOATS
from turnout.validation import listed

# In bytes, as in the trial. Vendors' kernels need it, and Triton compiles other code without it.
_ALIGNMENT = 16


def require_tensor(name: str, value: object) -> torch.Tensor:
    """Returns `value` if it is a tensor, and otherwise raises ValueError."""
    if not isinstance(value, torch.Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(value).__name__}")
    return value


def check_tensor(
    name: str,
    value: object,
    shape: Sequence[Any],
    dtypes: Collection[torch.dtype] = FLOATS,
    device: torch.device | None = None,
) -> None:
    """Raises ValueError unless `value` is a tensor of this shape, dtype and device.

    In `shape`, a string names a dimension of any size, and a leading "..." stands for any number
    of dimensions.
    """
    tensor = require_tensor(name, value)
    if not _shape_matches(tensor.shape, shape):
        pattern = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{pattern}], not {list(tensor.shape)}")
    if tensor.dtype not in dtypes:
        allowed = listed(dict.fromkeys(dtypes), "or")
        raise ValueError(f"{name} must be {allowed}, not {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise ValueError(
            f"{name} must be on {device} with the other tensors, not on {tensor.device}"
        )


def is_aligned(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu or tensor.data_ptr() % _ALIGNMENT == 0


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor if it is contiguous and aligned, and otherwise a copy that is."""
    if tensor.is_contiguous() and is_aligned(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def dense_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor as a dense matrix with a row for each token."""
    return dense(tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1]))


def _shape_matches(shape: Sequence[Any], pattern: Sequence[Any]) -> bool:
    # The type is tested first, because a symbolic size cannot be compared with a string.
    if pattern and isinstance(pattern[0], str) and pattern[0] == "...":
        pattern = pattern[1:]
        shape = shape[-len(pattern) :]
    if len(shape) != len(pattern):
        return False
    pairs = zip(shape, pattern, strict=True)
    return all(isinstance(expected, str) or size == expected for size, expected in pairs)
