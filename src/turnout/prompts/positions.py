"""Qwen3-VL's positions in time, height and width."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from turnout.prompts.prompt import ImageSpan


def positions_3d(length: int, images: Sequence[ImageSpan]) -> tuple[NDArray[np.int32], int]:
    """Positions [3, length], and what to add to a later token's index to get its position.

    Text advances all three axes together. In an image that starts at position p, the token at (row, column) is at
    (p, p + row, p + column). What follows resumes after the largest of those.
    """
    positions = np.empty((3, length), dtype=np.int32)
    done = delta = 0
    for image in images:
        positions[:, done : image.start] = np.arange(done, image.start) + delta
        cells = np.indices((1, image.rows, image.columns)).reshape(3, -1)
        positions[:, image.start : image.end] = cells + image.start + delta
        delta += max(image.rows, image.columns) - image.rows * image.columns
        done = image.end
    positions[:, done:] = np.arange(done, length) + delta
    return positions, delta
