"""A prompt as the engine takes it: checked, tokenized, with its media in place."""

import bisect
import hashlib
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from turnout.multimodal.items import Placeholder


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
