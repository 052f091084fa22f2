"""A prompt as the engine takes it: checked, tokenized, with its media in place."""

import bisect
import hashlib
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import numpy as np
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


@dataclass(frozen=True, eq=False)
class Prompt:
    token_ids: list[int]
    text: str | None = None  # before placeholders were expanded; None if the user gave token ids
    placeholders: tuple[Placeholder, ...] = ()  # in order
    positions: NDArray[np.int32] | None = (
        None  # [3, tokens] time, height, width; None if they simply count up
    )
    position_delta: int = 0  # a generated token's position is its index plus this
    cache_scope: bytes = (
        b""  # prompts share cached keys, values and media features only where this is equal
    )

    def salted(self, salt: bytes) -> "Prompt":
        """Returns the same prompt in a cache scope of its own, which only the same salt reaches."""
        scope = hashlib.sha256(hashlib.sha256(salt).digest() + self.cache_scope).digest()
        pieces = {span.item for span in self.placeholders}
        salted = {
            piece: replace(piece, digest=hashlib.sha256(scope + piece.digest).digest())
            for piece in pieces
        }
        spans = tuple(span._replace(item=salted[span.item]) for span in self.placeholders)
        return replace(self, placeholders=spans, cache_scope=scope)

    @property
    def media_bytes(self) -> int:
        return sum(piece.data.nbytes for piece in {span.item for span in self.placeholders})

    def placeholders_within(self, start: int, stop: int) -> list[Placeholder]:
        """Cut to tokens [start, stop)."""
        low = bisect.bisect_right(self.placeholders, start, key=attrgetter("stop"))
        high = bisect.bisect_left(self.placeholders, stop, key=attrgetter("start"))
        return [
            Placeholder(
                span.item,
                max(span.start, start),
                min(span.stop, stop),
                span.first + max(start - span.start, 0),
            )
            for span in self.placeholders[low:high]
        ]

    def position_shifts(self, start: int, stop: int) -> NDArray[np.int32]:
        """How far the positions of tokens [start, stop), generated ones included, are from their indices."""
        shifts = np.full((3, stop - start), self.position_delta, np.int32)
        if self.positions is not None:
            given = self.positions[:, start:stop]
            shifts[:, : given.shape[1]] = given - np.arange(start, start + given.shape[1])
        return shifts
