"""The audio tower: from windows of a spectrogram to the features that the decoder takes."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from turnout.config.audio import AudioConfig
from turnout.layers.builder import Builder
from turnout.layers.linear import Linear
from turnout.models.tower_block import Block, tower_norm
from turnout.platforms.device import Device

_TAPS = np.array([-1, 0, 1])


class AudioTower:
    levels = 1

    def __init__(self, builder: Builder, config: AudioConfig, outputs: int) -> None:
        prefix, size, window = config.prefix, config.block.size, config.window // 2
        convolution = partial(Linear, builder, "audio convolution", bias=True, activation="gelu")
        self.first = convolution({f"{prefix}.conv1": size}, config.mel_bins, len(_TAPS))
        self.second = convolution({f"{prefix}.conv2": size}, size, len(_TAPS), residual=True)
        self.table = _sinusoids(window, size).to(builder.device, builder.dtype)
        names = (f"{prefix}.layers.{index}" for index in range(config.depth))
        self.blocks = [Block(builder, "audio", config.block, name, window) for name in names]
        self.norm = tower_norm(builder, "audio", config.block, f"{prefix}.ln_post")
        self.output = Linear(builder, "audio output", {f"{prefix}.proj": outputs}, size, bias=True)

    def __call__(self, pieces: Sequence[NDArray[Any]], device: Device) -> torch.Tensor:
        """From several of float32 [frames, mel bins] to [1, their tokens, outputs], in one pass."""
        frames = [len(piece) for piece in pieces]
        lengths = tuple((count + 1) // 2 for count in frames)
        starts = itertools.accumulate(lengths, initial=0)
        pairs = [
            start + np.arange(count // 2 * 2).reshape(-1, 2)
            for start, count in zip(starts, lengths, strict=False)
        ]
        arrays = dict(
            mel=np.concatenate(pieces),
            first=_taps(frames, stride=1),
            second=_taps(frames, stride=2),
            places=np.concatenate([np.arange(count) for count in lengths]),
            pairs=np.concatenate(pairs),
        )
        given = device.upload(arrays)
        x = self.first(_gathered(given["mel"].to(self.table.dtype), given["first"]))
        x = self.second(_gathered(x, given["second"]), self.table[given["places"]])
        for block in self.blocks:
            x = block(x, lengths)
        return self.output(self.norm(x[given["pairs"]].mean(1)))[None]


def _taps(frames: Sequence[int], stride: int) -> NDArray[np.int64]:
    """[outputs, taps]: the rows that a convolution reads. Past the edge of a window, that is one after the last row."""
    taps = []
    for start, count in zip(itertools.accumulate(frames, initial=0), frames, strict=False):
        own = np.arange(0, count, stride)[:, None] + _TAPS
        taps.append(np.where((own >= 0) & (own < count), start + own, sum(frames)))
    return np.concatenate(taps)


def _gathered(x: torch.Tensor, taps: torch.Tensor) -> torch.Tensor:
    """With this input, a linear layer is a convolution."""
    return torch.nn.functional.pad(x, (0, 0, 0, 1))[taps].transpose(1, 2).flatten(1)


def _sinusoids(count: int, size: int) -> torch.Tensor:
    angles = torch.arange(count)[:, None] * torch.exp(
        -math.log(10000) / (size // 2 - 1) * torch.arange(size // 2)
    )
    return torch.cat([angles.sin(), angles.cos()], dim=1)
