"""Checks on a user's tensors, which also hold for fake ones, and copies of those that a kernel could misread."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from turnout.ops.launch import FLOATS
from turnout.validation import listed

_ALIGNMENT = 16  # bytes, as in the trial. Vendors' kernels need it, and Triton compiles other code without it.


def check(
    name: str,
    tensor: object,
    shape: Sequence[Any],
    dtypes: Collection[torch.dtype] = FLOATS,
    device: torch.device | None = None,
) -> None:
    """In `shape`, a string names a dimension of any size, and a first "..." stands for any number of them."""
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if not _fits(tensor.shape, shape):
        raise ValueError(
            f"{name} must have shape [{', '.join(map(str, shape))}], not {list(tensor.shape)}"
        )
    if tensor.dtype not in dtypes:
        raise ValueError(
            f"{name} must be {listed(dict.fromkeys(dtypes), 'or')}, not {tensor.dtype}"
        )
    if device is not None and tensor.device != device:
        raise ValueError(
            f"{name} must be on {device} with the other tensors, not on {tensor.device}"
        )


def _fits(found: Sequence[Any], wanted: Sequence[Any]) -> bool:
    if wanted and isinstance(wanted[0], str) and wanted[0] == "...":
        wanted = wanted[1:]
        found = found[-len(wanted) :]
    if len(found) != len(wanted):
        return False
    return all(
        isinstance(size, str) or own == size for own, size in zip(found, wanted, strict=True)
    )


def is_aligned(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu or not tensor.data_ptr() % _ALIGNMENT


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Itself if it is contiguous and aligned, and otherwise a copy that is."""
    if tensor.is_contiguous() and is_aligned(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def rows(tensor: torch.Tensor) -> torch.Tensor:
    """Dense, with a row for each token."""
    return dense(tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1]))
