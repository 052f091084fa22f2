"""Uploads several named tuples of arrays to the device in one copy."""

from typing import Any

import numpy as np

from turnout.platforms.device import Device


def upload_groups(device: Device, *groups: Any) -> list[Any]:
    """Returns the groups with tensors in place of their arrays, without waiting for the device.

    A group is an array, a named tuple of arrays, or None.
    """
    arrays = []
    for group in groups:
        if isinstance(group, np.ndarray):
            arrays.append(group)
        elif group is not None:
            arrays += group
    if not arrays:
        return list(groups)

    by_name = {str(number): array for number, array in enumerate(arrays)}
    tensors = iter(device.upload(by_name).values())
    uploaded: list[Any] = []
    for group in groups:
        if isinstance(group, np.ndarray):
            uploaded.append(next(tensors))
        elif group is not None:
            uploaded.append(group._make(next(tensors) for _ in group))
        else:
            uploaded.append(None)
    return uploaded
