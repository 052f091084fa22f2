"""The units in which towers encode media, and their placeholders in a prompt."""

import hashlib
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

Tower = Literal["vision", "audio"]


@dataclass(frozen=True, eq=False)
class MediaItem:
    """What a tower encodes without regard to anything else: an image, one step of a video, or a window of sound.

    So no tower ever holds a whole video or recording, and their length costs no memory on the device.
    """

    tower: Tower
    data: NDArray[
        Any
    ]  # uint8 [frames, height, width, 3] RGB, resized to whole tokens; or float32 [frames, mel bins]
    tokens: int
    digest: bytes  # its key in the caches: a hash of the data and its shape, and of the prompt's cache scope

    @classmethod
    def of(cls, tower: Tower, data: NDArray[Any], tokens: int) -> "MediaItem":
        digest = hashlib.sha256(str(data.shape).encode())
        digest.update(data.data)
        return cls(tower, data, tokens, digest.digest())


class Placeholder(NamedTuple):
    """Tokens [start, stop) are placeholders for those of a piece from `first` on."""

    item: MediaItem
    start: int
    stop: int
    first: int = 0

    def moved(self, distance: int) -> "Placeholder":
        return self._replace(start=self.start + distance, stop=self.stop + distance)
