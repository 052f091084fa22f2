"""Runs the vision tower, once for an image whose tokens take several steps."""

from collections import OrderedDict

import numpy as np
import torch

from turnout.dispatch.device import Device
from turnout.engine.step import ImagePart
from turnout.models.batch import ImageFeatures
from turnout.models.vision import VisionTower


class ImageEncoder:
    """Keeps the features of the latest images, up to `capacity` tokens. An unfinished image is always the latest."""

    def __init__(self, tower: VisionTower, device: Device, capacity: int) -> None:
        self.tower, self.device, self.capacity = tower, device, capacity
        self._features: OrderedDict[bytes, torch.Tensor] = OrderedDict()

    def __call__(self, parts: list[ImagePart]) -> ImageFeatures:
        # Copies, because a view would keep the whole of an evicted image alive.
        levels = torch.cat([self._encode(part)[:, part.start : part.stop].clone() for part in parts], dim=1)
        rows = np.concatenate([np.arange(part.row, part.row + part.stop - part.start) for part in parts])
        return ImageFeatures(self.device.upload({"rows": rows})["rows"], levels)

    def clear(self) -> None:
        self._features.clear()

    def _encode(self, part: ImagePart) -> torch.Tensor:
        if part.digest not in self._features:
            tokens = part.pixels[..., 0].size // self.tower.config.token_side**2
            while self._features and tokens + sum(each.shape[1] for each in self._features.values()) > self.capacity:
                self._features.popitem(last=False)
            self._features[part.digest] = self.tower(self.device.upload({"pixels": part.pixels})["pixels"])
        self._features.move_to_end(part.digest)
        return self._features[part.digest]
