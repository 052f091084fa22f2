"""Scaling an image, or a video's frames, to a whole number of tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from turnout.multimodal.items import MediaItem


@dataclass(frozen=True)
class Resizer:
    token_side: int
    min_pixels: int
    max_pixels: int  # wins over min_pixels, because memory is set aside by it
    frames: int = 1  # that share those bounds

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """Rows and columns of tokens: Qwen's choice, except where that would exceed `max_pixels`."""
        side, pixels = self.token_side, self.frames * height * width
        cell = self.frames * side**2
        rows, columns = round(height / side), round(width / side)
        if rows * columns * cell < self.min_pixels and rows * columns * cell <= self.max_pixels:
            growth = math.sqrt(self.min_pixels / pixels)
            rows, columns = math.ceil(height * growth / side), math.ceil(width * growth / side)
        if rows * columns * cell > self.max_pixels:
            shrink, most = math.sqrt(pixels / self.max_pixels), max(1, self.max_pixels // cell)
            # Where the short side stops at one token, the long side has to give way.
            rows, columns = (
                min(most, max(1, math.floor(length / shrink / side))) for length in (height, width)
            )
        return rows, columns


def scaled(
    frames: Sequence[Image.Image],
    grid: tuple[int, int],
    token_side: int,
    resample: int = Image.Resampling.BICUBIC,
) -> MediaItem:
    size = (grid[1] * token_side, grid[0] * token_side)
    pixels = [
        np.asarray(frame if frame.size == size else frame.resize(size, resample))
        for frame in frames
    ]
    return MediaItem.of("vision", np.stack(pixels), math.prod(grid))
