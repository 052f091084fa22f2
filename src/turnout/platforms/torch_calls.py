"""What goes into a PyTorch call or an op, and what comes out."""

import torch

# The names of the functions that leave their result's memory as they found it.
UNFILLED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


def tensors(value: object) -> list[torch.Tensor]:
    """Those in a call's arguments or result."""
    if isinstance(value, tuple | list):
        return [found for each in value for found in tensors(each)]
    return [value] if isinstance(value, torch.Tensor) else []
