"""The audio tower, which turns windows of a mel spectrogram into features for the decoder.

It is a Whisper-style encoder: two convolutions, of which the second halves the frames, transformer
blocks, and a pooling that halves the frames again. No window sees another.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from turnout.config.towers import AudioConfig
from turnout.layers.builder import Builder
from turnout.layers.linear import ReplicatedLinear
from turnout.models.tower_block import TowerBlock, tower_norm
from turnout.platforms.device import Device

_TAP_OFFSETS = np.array([-1, 0, 1])  # the frames that a convolution reads, around its center


class AudioTower:
    """The audio encoder of Qwen2.5-Omni. `output_size` is the decoder's hidden size."""

    levels = 1  # of `MediaFeatures`

    def __init__(self, builder: Builder, config: AudioConfig, output_size: int) -> None:
        prefix = config.prefix
        hidden_size = config.block.hidden_size
        max_seq_len = config.window // 2  # after the second convolution

        # The convolutions are linear layers over gathered frames; see `_unfold`.
        self.conv1 = ReplicatedLinear(
            builder,
            f"{prefix}.conv1",
            input_shape=(config.mel_bins, len(_TAP_OFFSETS)),
            output_size=hidden_size,
            role="audio convolution",
            bias=True,
            activation="gelu",
        )
        self.conv2 = ReplicatedLinear(
            builder,
            f"{prefix}.conv2",
            input_shape=(hidden_size, len(_TAP_OFFSETS)),
            output_size=hidden_size,
            role="audio convolution",
            bias=True,
            activation="gelu",
            residual=True,  # the positional embedding
        )
        sinusoids = _sinusoids(max_seq_len, hidden_size)
        self.positional_embedding = sinusoids.to(builder.device, builder.dtype)
        self.layers = [
            TowerBlock(
                builder, config.block, f"{prefix}.layers.{index}", role="audio", window=max_seq_len
            )
            for index in range(config.depth)
        ]
        self.ln_post = tower_norm(builder, config.block, f"{prefix}.ln_post", role="audio")
        self.proj = ReplicatedLinear(
            builder,
            f"{prefix}.proj",
            input_shape=(hidden_size,),
            output_size=output_size,
            role="audio output",
            bias=True,
        )

    def __call__(self, windows: Sequence[NDArray[Any]], device: Device) -> torch.Tensor:
        """Encodes several windows of float32 [frames, mel_bins] in one pass.

        Returns [1, num_tokens, output_size].
        """
        frame_counts = [len(window) for window in windows]
        seq_lens = tuple((num_frames + 1) // 2 for num_frames in frame_counts)
        arrays = {
            "mel": np.concatenate(windows),
            "conv1_taps": _tap_indices(frame_counts, stride=1),
            "conv2_taps": _tap_indices(frame_counts, stride=2),
            "positions": np.concatenate([np.arange(seq_len) for seq_len in seq_lens]),
            "pooled_pairs": _pair_indices(seq_lens),
        }
        inputs = device.upload(arrays)

        hidden_states = inputs["mel"].to(self.positional_embedding.dtype)
        hidden_states = self.conv1(_unfold(hidden_states, inputs["conv1_taps"]))
        hidden_states = self.conv2(
            _unfold(hidden_states, inputs["conv2_taps"]),
            residual=self.positional_embedding[inputs["positions"]],
        )
        for layer in self.layers:
            hidden_states = layer(hidden_states, seq_lens)
        pooled = hidden_states[inputs["pooled_pairs"]].mean(1)
        return self.proj(self.ln_post(pooled))[None]


def _tap_indices(frame_counts: Sequence[int], stride: int) -> NDArray[np.int64]:
    """Returns [num_outputs, num_taps]: the rows of the packed windows that a convolution reads.

    A tap beyond the edge of its window reads the row of zeros that `_unfold` appends.
    """
    zero_row = sum(frame_counts)
    indices = []
    first_row = 0
    for num_frames in frame_counts:
        taps = np.arange(0, num_frames, stride)[:, None] + _TAP_OFFSETS
        inside_window = (taps >= 0) & (taps < num_frames)
        indices.append(np.where(inside_window, first_row + taps, zero_row))
        first_row += num_frames
    return np.concatenate(indices)


def _unfold(frames: torch.Tensor, tap_indices: torch.Tensor) -> torch.Tensor:
    """Returns [num_outputs, channels * num_taps], over which a linear layer is a convolution."""
    with_zero_row = F.pad(frames, (0, 0, 0, 1))
    return with_zero_row[tap_indices].transpose(1, 2).flatten(1)


def _pair_indices(seq_lens: Sequence[int]) -> NDArray[np.int64]:
    """Returns [num_tokens, 2]: the rows that pooling averages. An odd last row is dropped."""
    pairs = []
    first_row = 0
    for seq_len in seq_lens:
        pairs.append(first_row + np.arange(seq_len // 2 * 2).reshape(-1, 2))
        first_row += seq_len
    return np.concatenate(pairs)


def _sinusoids(num_positions: int, hidden_size: int) -> torch.Tensor:
    """Returns Whisper's positional embedding, [num_positions, hidden_size]."""
    num_frequencies = hidden_size // 2
    log_step = -math.log(10000) / (num_frequencies - 1)
    frequencies = torch.exp(log_step * torch.arange(num_frequencies))
    angles = torch.arange(num_positions)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1)
