"""Runs the towers for a step: several pieces in one pass, and none whose features are still at hand."""

from collections import OrderedDict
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
    """A pass takes up to `pass_tokens`. The features of the latest pieces are kept, up to `kept_tokens`."""

    def __init__(
        self,
        towers: Towers,
        device: Device,
        pass_tokens: int,
        kept_tokens: int,
        size: int,
        dtype: torch.dtype,
    ) -> None:
        self.towers, self.device, self.pass_tokens, self.kept_tokens = (
            towers,
            device,
            pass_tokens,
            kept_tokens,
        )
        self._levels, self._size, self._dtype = (
            max(tower.levels for tower in towers.values()),
            size,
            dtype,
        )
        self.clear()

    def clear(self) -> None:
        self._kept: OrderedDict[bytes, torch.Tensor] = OrderedDict()
        self._kept_count = 0

    def __contains__(self, piece: object) -> bool:
        """Whether its features are kept."""
        return isinstance(piece, MediaItem) and piece.digest in self._kept

    def blank(self, tokens: int) -> MediaFeatures:
        """Of text alone."""
        levels = torch.zeros(
            self._levels, tokens, self._size, dtype=self._dtype, device=self.device.torch
        )
        return MediaFeatures(levels.new_zeros(tokens, 1, dtype=torch.bool), levels)

    def __call__(self, spans: list[Placeholder], tokens: int) -> MediaFeatures:
        """The spans count the step's rows."""
        uses: dict[bytes, list[Placeholder]] = {}
        for span in spans:
            uses.setdefault(span.item.digest, []).append(span)
        unfinished = {
            key
            for key, (*_, last) in uses.items()
            if last.first + last.stop - last.start < last.item.tokens
        }
        mask, levels = np.zeros((tokens, 1), np.bool_), self.blank(tokens).levels
        # Each piece's share is copied out at once, since a step may touch more pieces than there is room for.
        for key, features in self._features([own[0].item for own in uses.values()], unfinished):
            for _, start, stop, first in uses[key]:
                levels[: len(features), start:stop] = features[:, first : first + stop - start]
                mask[start:stop] = True
            del features  # a view, which would keep its pass alive during the next
        return MediaFeatures(self.device.upload({"mask": mask})["mask"], levels)

    def _features(
        self, pieces: list[MediaItem], unfinished: set[bytes]
    ) -> Iterator[tuple[bytes, torch.Tensor]]:
        missing = [piece for piece in pieces if piece.digest not in self._kept]
        for key in (piece.digest for piece in pieces if piece.digest in self._kept):
            self._kept.move_to_end(key)
            yield key, self._kept[key]
        for name, tower in self.towers.items():
            for batch in _passes(
                [piece for piece in missing if piece.tower == name], self.pass_tokens
            ):
                together = tower([piece.data for piece in batch], self.device)
                for piece, features in zip(
                    batch, together.split([each.tokens for each in batch], 1), strict=True
                ):
                    self._keep(piece.digest, features, unfinished)
                    yield piece.digest, features
                del together, features

    def _keep(self, key: bytes, features: torch.Tensor, unfinished: set[bytes]) -> None:
        """The next step goes on with the unfinished pieces, so they stay."""
        self._kept_count += features.shape[1]
        while self._kept_count > self.kept_tokens:
            if (
                oldest := next((each for each in self._kept if each not in unfinished), None)
            ) is None:
                break
            self._kept_count -= self._kept.pop(oldest).shape[1]
        self._kept[key] = features.clone()  # a view would keep the whole pass alive


def _passes(pieces: list[MediaItem], most: int) -> list[list[MediaItem]]:
    passes: list[list[MediaItem]] = []
    room = 0
    for piece in pieces:
        if piece.tokens > room:
            passes.append([])
            room = most
        passes[-1].append(piece)
        room -= piece.tokens
    return passes
