"""Uploads several named tuples of arrays to the device in one copy."""

from typing import Any

import numpy as np

from turnout.platforms.device import Device


def upload_together(device: Device, *parts: Any) -> list[Any]:
    """Returns the parts with tensors in place of their arrays, without waiting for the device.

    A part is an array, a named tuple of arrays, or None.
    """
    arrays = []
    for part in parts:
        if isinstance(part, np.ndarray):
            arrays.append(part)
        elif part is not None:
            arrays += part
    if not arrays:
        return list(parts)

    by_name = {str(number): array for number, array in enumerate(arrays)}
    tensors = iter(device.upload(by_name).values())
    uploaded: list[Any] = []
    for part in parts:
        if isinstance(part, np.ndarray):
            uploaded.append(next(tensors))
        elif part is not None:
            uploaded.append(part._make(next(tensors) for _ in part))
        else:
            uploaded.append(None)
    return uploaded
