"""Runs the vision and audio towers for a step, and caches the features that they give."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from turnout.layers.batch import MediaFeatures
from turnout.models.audio import AudioTower
from turnout.models.vision import VisionTower
from turnout.multimodal.items import MediaItem, Placeholder, Tower
from turnout.platforms.device import Device

Towers = Mapping[Tower, VisionTower | AudioTower]


class MediaEncoder:
    """Encodes media items in batches, and keeps the latest features in an LRU cache."""

    def __init__(
        self,
        towers: Towers,
        device: Device,
        max_batch_tokens: int,
        max_cached_tokens: int,
        hidden_size: int,
        dtype: torch.dtype,
    ) -> None:
        self.towers = towers
        self.device = device
        self.max_batch_tokens = max_batch_tokens
        self.max_cached_tokens = max_cached_tokens
        self._num_levels = max(tower.levels for tower in towers.values())
        self._hidden_size = hidden_size
        self._dtype = dtype
        self.clear()

    def clear(self) -> None:
        """Empties the cache."""
        self._cache: OrderedDict[bytes, torch.Tensor] = OrderedDict()  # by the item's digest
        self._num_cached_tokens = 0

    def __contains__(self, item: object) -> bool:
        """Returns whether an item's features are cached."""
        return isinstance(item, MediaItem) and item.digest in self._cache

    def zeros(self, num_tokens: int) -> MediaFeatures:
        """Returns the features of tokens that are all text."""
        shape = (self._num_levels, num_tokens, self._hidden_size)
        levels = torch.zeros(shape, dtype=self._dtype, device=self.device.torch)
        return MediaFeatures(levels.new_zeros(num_tokens, 1, dtype=torch.bool), levels)

    def __call__(self, placeholders: list[Placeholder], num_tokens: int) -> MediaFeatures:
        """Returns the features of a step's tokens, in which the placeholders are counted."""
        placeholders_of: dict[bytes, list[Placeholder]] = defaultdict(list)
        for placeholder in placeholders:
            placeholders_of[placeholder.item.digest].append(placeholder)
        items = [uses[0].item for uses in placeholders_of.values()]
        # The next step goes on with an item that this one ends inside, so it must stay cached.
        pinned = {digest for digest, uses in placeholders_of.items() if _is_cut_short(uses[-1])}

        is_media = np.zeros((num_tokens, 1), np.bool_)
        levels = self.zeros(num_tokens).levels
        # Features are copied out as they come, since a step may use more than the cache holds.
        for digest, features in self._encode(items, pinned):
            for _, start, stop, first in placeholders_of[digest]:
                levels[: len(features), start:stop] = features[:, first : first + stop - start]
                is_media[start:stop] = True
            del features  # a view, which would keep its batch alive during the next
        return MediaFeatures(self.device.upload({"mask": is_media})["mask"], levels)

    def _encode(
        self, items: list[MediaItem], pinned: set[bytes]
    ) -> Iterator[tuple[bytes, torch.Tensor]]:
        """Yields each item's digest and features: first the cached ones, then batch by batch."""
        missing = []
        for item in items:
            if item in self:
                self._cache.move_to_end(item.digest)
                yield item.digest, self._cache[item.digest]
            else:
                missing.append(item)

        for name, tower in self.towers.items():
            tower_items = [item for item in missing if item.tower == name]
            for batch in _batches(tower_items, self.max_batch_tokens):
                output = tower([item.data for item in batch], self.device)
                lengths = [item.tokens for item in batch]
                for item, features in zip(batch, output.split(lengths, dim=1), strict=True):
                    self._add_to_cache(item.digest, features, pinned)
                    yield item.digest, features
                del output, features

    def _add_to_cache(self, digest: bytes, features: torch.Tensor, pinned: set[bytes]) -> None:
        """Caches features, and evicts the oldest that are not pinned to make room."""
        self._num_cached_tokens += features.shape[1]
        while self._num_cached_tokens > self.max_cached_tokens:
            oldest = next((cached for cached in self._cache if cached not in pinned), None)
            if oldest is None:
                break
            self._num_cached_tokens -= self._cache.pop(oldest).shape[1]
        self._cache[digest] = features.clone()  # a view would keep the whole batch alive


def _is_cut_short(placeholder: Placeholder) -> bool:
    """Returns whether a placeholder ends before its item does."""
    return placeholder.first + placeholder.stop - placeholder.start < placeholder.item.tokens


def _batches(items: list[MediaItem], max_tokens: int) -> list[list[MediaItem]]:
    """Splits items, in order, into batches of up to `max_tokens`."""
    batches: list[list[MediaItem]] = []
    room = 0
    for item in items:
        if item.tokens > room:
            batches.append([])
            room = max_tokens
        batches[-1].append(item)
        room -= item.tokens
    return batches
