"""Copies many small tensors from a mapped checkpoint into one stack on a device."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray

_THREADS = 4
_MIN_THREAD_BYTES = 1 << 20  # Less is copied sooner than a thread starts.


def stack_on_device(parts: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """Returns `torch.stack(parts)` on the device, after one transfer.

    Page faults take most of the time, so a few threads share the parts. They copy with NumPy,
    because PyTorch would wake all its threads for each part, which is very slow on a busy host.
    """
    first = parts[0]
    shape = (len(parts), *first.shape)
    stack = torch.empty(shape, dtype=first.dtype, pin_memory=device.type == "cuda")
    rows = _as_bytes(stack).reshape(len(parts), -1)
    sources = [_as_bytes(part) for part in parts]
    num_threads = min(_THREADS, max(stack.nbytes // _MIN_THREAD_BYTES, 1))

    def copy_share(thread: int) -> None:
        for index in range(thread, len(parts), num_threads):
            np.copyto(rows[index], sources[index])

    if num_threads == 1:
        copy_share(0)
    else:
        with ThreadPoolExecutor(num_threads) as pool:
            list(pool.map(copy_share, range(num_threads)))
    return stack.to(device)


def _as_bytes(tensor: torch.Tensor) -> NDArray[np.uint8]:
    """Returns a tensor's bytes as a flat array, which is a view if the tensor is contiguous."""
    return tensor.contiguous().view(-1).view(torch.uint8).numpy()
