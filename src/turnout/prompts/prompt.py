"""A prompt as the engine takes it: checked, tokenized, with its images in place."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class ImageSpan:
    """One image, and the run of placeholder tokens that its features replace."""

    pixels: NDArray[np.uint8]  # [height, width, 3] RGB, resized to whole tokens
    digest: bytes  # of the pixels and their shape
    start: int
    rows: int  # of tokens
    columns: int

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns


@dataclass(frozen=True, eq=False)
class Prompt:
    token_ids: list[int]
    text: str | None = None  # before placeholders were expanded; None if the user gave token ids
    images: tuple[ImageSpan, ...] = ()
    positions: NDArray[np.int32] | None = None  # [3, tokens] time, height, width; None if they simply count up
    position_delta: int = 0  # a generated token's position is its index plus this
