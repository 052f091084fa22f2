"""The vision tower: from the bytes of images and frames to the features that the decoder takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from turnout.config.vision import Normalization, VisionConfig
from turnout.layers.builder import Builder
from turnout.layers.linear import Linear
from turnout.models.patch_order import Grid, patch_order
from turnout.models.tower_block import Block, tower_norm
from turnout.platforms.device import Device


def _affine(normalization: Normalization, device: torch.device) -> torch.Tensor:
    """Returns [2, 3, 1]: the scale and the shift that normalize each channel's bytes."""
    mean, std = np.array([normalization.mean, normalization.std])[..., None]
    return torch.tensor(
        np.array([normalization.rescale / std, -mean / std], np.float32), device=device
    )


class Merger:
    """Turns each square of patches into one token. Deepstack mergers normalise the square, the last one each patch."""

    def __init__(
        self, builder: Builder, config: VisionConfig, name: str, outputs: int, deepstack: bool
    ) -> None:
        self.size = size = config.block.size * config.merge_size**2
        norm, up, down = (f"{config.design.prefix}.{name}.{part}" for part in config.design.merger)
        self.norm = tower_norm(builder, "vision", config.block, norm, size if deepstack else None)
        inner = builder.tp.units(size)
        self.up = Linear(builder, "merger up", {up: inner}, size, bias=True, activation="gelu")
        self.down = Linear(builder, "merger down", {down: outputs}, inner, bias=True)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(self.up(self.norm(x.view(-1, len(self.norm.weight))).view(-1, self.size)))


class VisionTower:
    def __init__(self, builder: Builder, config: VisionConfig, outputs: int) -> None:
        self.config, self.dtype, self.levels = (
            config,
            builder.dtype,
            1 + len(config.deepstack_blocks),
        )
        design, prefix, size = config.design, config.design.prefix, config.block.size
        self.image_affine = _affine(config.normalization, builder.device)
        self.video_affine = None  # unless it differs from the images'
        if config.video and config.video.normalization != config.normalization:
            self.video_affine = _affine(config.video.normalization, builder.device)
        self.patch_shape = (3, config.temporal_patch_size, config.patch_size, config.patch_size)
        embed, learned = {f"{prefix}.patch_embed.proj": size}, design.learned_positions
        self.embed = Linear(
            builder, "patches", embed, *self.patch_shape, bias=design.patch_bias, residual=learned
        )
        self.table = (
            builder.weight(f"{prefix}.pos_embed.weight", config.position_grid**2, size)
            if learned
            else None
        )
        window = (config.window * config.merge_size) ** 2 or None
        windows = [None if index in config.full_blocks else window for index in range(config.depth)]
        self.blocks = [
            Block(
                builder,
                "vision",
                config.block,
                f"{prefix}.blocks.{index}",
                window,
                config.rope_theta,
            )
            for index, window in enumerate(windows)
        ]
        self.deepstack = {
            block: Merger(
                builder, config, f"deepstack_merger_list.{index}", outputs, deepstack=True
            )
            for index, block in enumerate(config.deepstack_blocks)
        }
        self.merger = Merger(builder, config, "merger", outputs, deepstack=False)

    def __call__(self, pieces: Sequence[NDArray[Any]], device: Device) -> torch.Tensor:
        """From several of uint8 [frames, height, width, 3] to [levels, their tokens, outputs], in one pass."""
        side = self.config.token_side
        grids = [(piece.shape[1] // side, piece.shape[2] // side) for piece in pieces]
        order = patch_order(grids, self.config.merge_size, self.config.window)
        arrays: list[NDArray[Any]] = [
            order.positions,
            order.tokens,
            np.argsort(order.tokens),
            *pieces,
        ]
        positions, tokens, restore, *pixels = device.upload(
            {str(n): x for n, x in enumerate(arrays)}
        ).values()
        x, levels = (
            self.embed(
                self._patches(pixels, grids, tokens), self._learned_positions(grids, tokens)
            ),
            [],
        )
        for index, block in enumerate(self.blocks):
            x = block(x, order.windows if block.window else order.pieces, positions)
            if index in self.deepstack:
                levels.append(self.deepstack[index](x))
        return torch.stack([self.merger(x), *levels]).index_select(1, restore)

    def _patches(
        self, pixels: list[torch.Tensor], grids: list[Grid], tokens: torch.Tensor
    ) -> torch.Tensor:
        """The tower was made for video, so a patch of an image holds it once for each of its frames."""
        merge, patch = self.config.merge_size, self.config.patch_size
        squares = pixels[0].new_empty(len(tokens), merge, merge, *self.patch_shape)
        places = squares.split([rows * columns for rows, columns in grids])
        for frames, (rows, columns), place in zip(pixels, grids, places, strict=True):
            cut = frames.view(-1, rows, merge, patch, columns, merge, patch, 3).permute(
                1, 4, 2, 5, 7, 0, 3, 6
            )
            place.unflatten(0, (rows, columns)).copy_(cut)
        channels = squares.index_select(0, tokens).view(len(tokens) * merge**2, 3, -1)
        if self.video_affine is None:
            return self._normalize(channels, self.image_affine)
        normalized = []
        by_piece = channels.split([rows * columns * merge**2 for rows, columns in grids])
        for frames, patches in zip(pixels, by_piece, strict=True):
            normalized.append(
                self._normalize(
                    patches, self.image_affine if len(frames) == 1 else self.video_affine
                )
            )
        return torch.cat(normalized)

    def _normalize(self, channels: torch.Tensor, affine: torch.Tensor) -> torch.Tensor:
        scale, shift = affine
        return torch.addcmul(shift, channels, scale).to(self.dtype).flatten(1)

    def _learned_positions(self, grids: list[Grid], tokens: torch.Tensor) -> torch.Tensor | None:
        if self.table is None:
            return None
        side, merge = self.config.position_grid, self.config.merge_size
        table = (
            self.table.float().view(1, side, side, -1).permute(0, 3, 1, 2)
        )  # channels last is fastest

        def stretched(rows: int, columns: int) -> torch.Tensor:
            size = rows * merge, columns * merge
            grid = torch.nn.functional.interpolate(
                table, size, mode="bilinear", align_corners=True
            )[0].to(self.dtype)
            return (
                grid.permute(1, 2, 0)
                .reshape(rows, merge, columns, merge, -1)
                .transpose(1, 2)
                .flatten(0, 1)
            )

        by_grid = {grid: stretched(*grid) for grid in set(grids)}
        return torch.cat([by_grid[grid] for grid in grids]).index_select(0, tokens).flatten(0, 2)
