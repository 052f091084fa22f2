"""The units in which towers encode media, and their placeholders in a prompt."""

import hashlib
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

Tower = Literal["vision", "audio"]


@dataclass(frozen=True, eq=False)
class MediaItem:
    """What a tower encodes on its own: an image, one step of a video, or a window of audio.

    So no tower ever holds a whole video or recording, and their length costs no device memory.
    """

    tower: Tower
    # Vision: uint8 RGB [frames, height, width, 3], resized to whole tokens.
    # Audio: float32 [frames, mel bins].
    data: NDArray[Any]
    tokens: int
    # The key in the caches: a hash of the data, its shape and the prompt's cache scope.
    digest: bytes

    @classmethod
    def of(cls, tower: Tower, data: NDArray[Any], tokens: int) -> "MediaItem":
        """Returns an item whose digest is computed from its data."""
        digest = hashlib.sha256(str(data.shape).encode())
        digest.update(data.data)
        return cls(tower, data, tokens, digest.digest())


class Placeholder(NamedTuple):
    """A run of a prompt's tokens, [start, stop), whose embeddings come from a media item."""

    item: MediaItem
    start: int
    stop: int
    first: int = 0  # the index, among the item's tokens, of the one at `start`

    def moved(self, distance: int) -> "Placeholder":
        """Returns the same placeholder, `distance` tokens later."""
        return self._replace(start=self.start + distance, stop=self.stop + distance)
