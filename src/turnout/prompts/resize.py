"""Scaling an image to a whole number of tokens."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from turnout.prompts.prompt import ImageSpan


@dataclass(frozen=True)
class Resizer:
    token_side: int
    min_pixels: int
    max_pixels: int  # wins over min_pixels, because memory is set aside by it

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """Rows and columns of tokens: Qwen's choice, except where that would exceed `max_pixels`."""
        side, most = self.token_side, max(1, self.max_pixels // self.token_side**2)
        rows, columns = round(height / side), round(width / side)
        area = rows * columns * side**2
        if area < self.min_pixels and area <= self.max_pixels:
            growth = math.sqrt(self.min_pixels / (height * width))
            rows, columns = math.ceil(height * growth / side), math.ceil(width * growth / side)
        if rows * columns * side**2 > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            # Where the short side stops at one token, the long side has to give way.
            rows, columns = (min(most, max(1, math.floor(length / shrink / side))) for length in (height, width))
        return rows, columns

    def span(self, image: Image.Image, start: int) -> ImageSpan:
        rows, columns = self.grid(*image.size)
        size = (columns * self.token_side, rows * self.token_side)
        pixels = np.array(image if image.size == size else image.resize(size, Image.Resampling.BICUBIC))
        digest = hashlib.sha256(str(pixels.shape).encode())
        digest.update(pixels.data)
        return ImageSpan(pixels, digest.digest(), start, rows, columns)
