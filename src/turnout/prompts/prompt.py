"""A prompt as the engine takes it: checked, tokenized, with its media in place."""

import bisect
import hashlib
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from turnout.multimodal.items import MediaItem, Placeholder


@dataclass(frozen=True, eq=False)
class Prompt:
    """The token ids of one prompt, with the media and the 3-D positions that belong to them."""

    token_ids: list[int]
    text: str | None = None  # before placeholders were expanded; None if the user gave token ids
    placeholders: tuple[Placeholder, ...] = ()  # in order
    # [3, tokens] in time, height and width, or None if the positions simply count up.
    positions: NDArray[np.int32] | None = None
    position_delta: int = 0  # a generated token's position is its index plus this
    # Prompts share cached keys, values and media features only where this is equal.
    cache_scope: bytes = b""

    def salted(self, salt: bytes) -> "Prompt":
        """Returns the same prompt in a cache scope of its own, which only the same salt reaches."""
        scope = hashlib.sha256(hashlib.sha256(salt).digest() + self.cache_scope).digest()
        salted_items = {
            item: replace(item, digest=hashlib.sha256(scope + item.digest).digest())
            for item in self._media_items()
        }
        placeholders = tuple(
            placeholder._replace(item=salted_items[placeholder.item])
            for placeholder in self.placeholders
        )
        return replace(self, placeholders=placeholders, cache_scope=scope)

    @property
    def media_bytes(self) -> int:
        """The memory that the decoded media hold."""
        return sum(item.data.nbytes for item in self._media_items())

    def placeholders_within(self, start: int, stop: int) -> list[Placeholder]:
        """Returns the placeholders that overlap tokens [start, stop), cut to that range."""
        low = bisect.bisect_right(self.placeholders, start, key=attrgetter("stop"))
        high = bisect.bisect_left(self.placeholders, stop, key=attrgetter("start"))
        return [
            Placeholder(
                item=placeholder.item,
                start=max(placeholder.start, start),
                stop=min(placeholder.stop, stop),
                first=placeholder.first + max(start - placeholder.start, 0),
            )
            for placeholder in self.placeholders[low:high]
        ]

    def position_shifts(self, start: int, stop: int) -> NDArray[np.int32]:
        """Returns each position minus its token's index, [3, stop - start].

        The range may reach past the prompt, into generated tokens.
        """
        shifts = np.full((3, stop - start), self.position_delta, np.int32)
        if self.positions is not None:
            positions = self.positions[:, start:stop]
            num_prompt_tokens = positions.shape[1]
            shifts[:, :num_prompt_tokens] = positions - np.arange(start, start + num_prompt_tokens)
        return shifts

    def _media_items(self) -> set[MediaItem]:
        return {placeholder.item for placeholder in self.placeholders}
