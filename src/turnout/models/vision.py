"""The vision tower, which turns the pixels of images and video into features for the decoder.

The tower's input is a list of items, each an image or one step of a video. An item is cut into
patches, the blocks run on the patches, and a merger turns each square of `merge_size` x
`merge_size` patches into one of the decoder's tokens.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from turnout.config.towers import Normalization, VisionConfig
from turnout.layers.builder import Builder
from turnout.layers.linear import ReplicatedLinear
from turnout.layers.mlp import MLP
from turnout.models.tower_block import TowerBlock, tower_norm
from turnout.platforms.device import Device

_NUM_CHANNELS = 3


class Grid(NamedTuple):
    """The size of an item, in tokens."""

    rows: int
    columns: int

    @property
    def num_tokens(self) -> int:
        return self.rows * self.columns


class PatchOrder(NamedTuple):
    """The order of the tower's rows: a token's patches are adjacent, and so are a window's tokens.

    Attention within a window is then attention within a run of rows.
    """

    # For each token in this order, its index in raster order (item by item, and row by row).
    token_indices: NDArray[np.int64]
    positions: NDArray[np.int32]  # [2, num_patches]: each patch's row and column in its item
    item_lengths: tuple[int, ...]  # in patches
    window_lengths: tuple[int, ...]  # Those at an item's bottom and right edges may be smaller.


def order_patches(grids: Sequence[Grid], merge_size: int, window_size: int) -> PatchOrder:
    """Returns the order for these items. `window_size` is in tokens, and 0 means no windows."""
    patches_per_token = merge_size**2
    token_indices = []
    token_coordinates = []
    window_lengths = []
    first_token = 0
    for grid in grids:
        side = window_size or max(grid)
        windows_per_row = math.ceil(grid.columns / side)
        coordinates = np.indices(grid).reshape(2, -1)
        rows, columns = coordinates
        window_of_token = (rows // side) * windows_per_row + columns // side
        by_window = np.argsort(window_of_token, kind="stable")

        token_indices.append(first_token + by_window)
        token_coordinates.append(coordinates[:, by_window])
        window_lengths += (np.bincount(window_of_token) * patches_per_token).tolist()
        first_token += grid.num_tokens

    top_left_patches = np.concatenate(token_coordinates, axis=1)[..., None] * merge_size
    offsets_in_token = np.indices((merge_size, merge_size)).reshape(2, 1, -1)
    positions = top_left_patches + offsets_in_token  # [2, num_tokens, patches_per_token]
    return PatchOrder(
        token_indices=np.concatenate(token_indices),
        positions=positions.reshape(2, -1).astype(np.int32),
        item_lengths=tuple(grid.num_tokens * patches_per_token for grid in grids),
        window_lengths=tuple(window_lengths),
    )


class PatchEmbed:
    """Cuts items into patches, normalizes them and embeds them. It is replicated on every rank."""

    def __init__(self, builder: Builder, config: VisionConfig) -> None:
        spec = config.spec
        self.config = config
        self.dtype = builder.dtype
        self.patch_shape = (
            _NUM_CHANNELS,
            config.temporal_patch_size,
            config.patch_size,
            config.patch_size,
        )

        self.image_affine = _scale_and_shift(config.normalization, builder.device)
        self.video_affine = None  # None if videos are normalized like images
        if config.video and config.video.normalization != config.normalization:
            self.video_affine = _scale_and_shift(config.video.normalization, builder.device)

        # The checkpoint's convolution has patches that do not overlap, so it is a linear layer.
        self.proj = ReplicatedLinear(
            builder,
            f"{spec.prefix}.patch_embed.proj",
            input_shape=self.patch_shape,
            output_size=config.block.hidden_size,
            role="patches",
            bias=spec.patch_bias,
            residual=spec.learned_positions,
        )
        self.pos_embed = None
        if spec.learned_positions:
            self.pos_embed = builder.weight(
                f"{spec.prefix}.pos_embed.weight",
                config.position_grid**2,
                config.block.hidden_size,
            )

    def __call__(
        self, items: list[torch.Tensor], grids: list[Grid], token_indices: torch.Tensor
    ) -> torch.Tensor:
        """Returns [num_patches, hidden_size], with the tokens in the order of `token_indices`."""
        patches = self._normalize(self._cut_patches(items, grids, token_indices), items, grids)
        if self.pos_embed is None:
            return self.proj(patches)
        position_embeddings = self._position_embeddings(self.pos_embed, grids, token_indices)
        return self.proj(patches, residual=position_embeddings)

    def _cut_patches(
        self, items: list[torch.Tensor], grids: list[Grid], token_indices: torch.Tensor
    ) -> torch.Tensor:
        """Returns the patches' bytes, as [num_patches, channels, frames * height * width]."""
        merge = self.config.merge_size
        patch = self.config.patch_size
        num_tokens = len(token_indices)
        tokens = items[0].new_empty(num_tokens, merge, merge, *self.patch_shape)
        tokens_by_item = tokens.split([grid.num_tokens for grid in grids])
        for frames, grid, item_tokens in zip(items, grids, tokens_by_item, strict=True):
            tiled = frames.view(
                -1, grid.rows, merge, patch, grid.columns, merge, patch, _NUM_CHANNELS
            )
            # To [rows, columns, merge, merge, channels, frames, patch, patch]. The tower was made
            # for video, so the copy broadcasts an image's one frame to all frames of a patch.
            tiled = tiled.permute(1, 4, 2, 5, 7, 0, 3, 6)
            item_tokens.unflatten(0, grid).copy_(tiled)
        return tokens.index_select(0, token_indices).view(num_tokens * merge**2, _NUM_CHANNELS, -1)

    def _normalize(
        self, patches: torch.Tensor, items: list[torch.Tensor], grids: list[Grid]
    ) -> torch.Tensor:
        """Turns the patches' bytes into the normalized rows that `proj` takes."""
        if self.video_affine is None:
            return self._apply_affine(patches, self.image_affine)
        patches_per_token = self.config.merge_size**2
        patches_by_item = patches.split([grid.num_tokens * patches_per_token for grid in grids])
        normalized = []
        for frames, item_patches in zip(items, patches_by_item, strict=True):
            is_image = len(frames) == 1
            affine = self.image_affine if is_image else self.video_affine
            normalized.append(self._apply_affine(item_patches, affine))
        return torch.cat(normalized)

    def _apply_affine(self, patches: torch.Tensor, affine: torch.Tensor) -> torch.Tensor:
        scale, shift = affine
        return torch.addcmul(shift, patches, scale).to(self.dtype).flatten(1)

    def _position_embeddings(
        self, pos_embed: torch.Tensor, grids: list[Grid], token_indices: torch.Tensor
    ) -> torch.Tensor:
        """Returns each patch's learned position embedding, as [num_patches, hidden_size]."""
        side = self.config.position_grid
        # The permutation leaves the channels last in memory, where interpolation is fastest.
        table = pos_embed.float().view(1, side, side, -1).permute(0, 3, 1, 2)
        by_grid = {grid: self._interpolate(table, grid) for grid in set(grids)}
        in_raster_order = torch.cat([by_grid[grid] for grid in grids])
        return in_raster_order.index_select(0, token_indices).flatten(0, 2)

    def _interpolate(self, table: torch.Tensor, grid: Grid) -> torch.Tensor:
        """Stretches the table over an item. Returns [num_tokens, merge, merge, hidden_size]."""
        merge = self.config.merge_size
        size = (grid.rows * merge, grid.columns * merge)
        stretched = F.interpolate(table, size, mode="bilinear", align_corners=True)
        stretched = stretched[0].to(self.dtype).permute(1, 2, 0)  # [height, width, hidden_size]
        by_token = stretched.reshape(grid.rows, merge, grid.columns, merge, -1).transpose(1, 2)
        return by_token.flatten(0, 1)


class PatchMerger:
    """An MLP that turns the patches of each token into one row of the decoder's hidden size.

    A DeepStack merger normalizes a token's patches together, and the last merger each one alone.
    """

    def __init__(
        self, builder: Builder, config: VisionConfig, name: str, output_size: int, deepstack: bool
    ) -> None:
        names = config.spec.merger
        self.merged_size = config.block.hidden_size * config.merge_size**2
        self.norm_size = self.merged_size if deepstack else config.block.hidden_size
        self.norm = tower_norm(
            builder, config.block, f"{name}.{names.norm}", role="vision", size=self.norm_size
        )
        self.mlp = MLP(
            builder,
            up_names=[f"{name}.{names.up_proj}"],
            down_name=f"{name}.{names.down_proj}",
            input_size=self.merged_size,
            intermediate_size=self.merged_size,
            output_size=output_size,
            activation="gelu",
            bias=True,
            role_prefix="merger ",
        )

    def __call__(self, hidden_states: torch.Tensor) -> torch.Tensor:
        hidden_states = self.norm(hidden_states.view(-1, self.norm_size))
        return self.mlp(hidden_states.view(-1, self.merged_size))


class VisionTower:
    """The vision transformer of the Qwen families. `output_size` is the decoder's hidden size."""

    def __init__(self, builder: Builder, config: VisionConfig, output_size: int) -> None:
        prefix = config.spec.prefix
        self.config = config
        self.levels = 1 + len(config.deepstack_blocks)  # of `MediaFeatures`
        self.patch_embed = PatchEmbed(builder, config)

        patches_per_window = (config.window_size * config.merge_size) ** 2
        self.blocks = []
        for index in range(config.depth):
            is_windowed = config.window_size > 0 and index not in config.full_attention_blocks
            block = TowerBlock(
                builder,
                config.block,
                f"{prefix}.blocks.{index}",
                role="vision",
                window=patches_per_window if is_windowed else None,
                rope_theta=config.rope_theta,
            )
            self.blocks.append(block)

        self.deepstack_mergers = {}  # by the index of the block whose output they take
        for index, block_index in enumerate(config.deepstack_blocks):
            name = f"{prefix}.deepstack_merger_list.{index}"
            merger = PatchMerger(builder, config, name, output_size, deepstack=True)
            self.deepstack_mergers[block_index] = merger
        self.merger = PatchMerger(builder, config, f"{prefix}.merger", output_size, deepstack=False)

    def __call__(self, items: Sequence[NDArray[Any]], device: Device) -> torch.Tensor:
        """Encodes several items of uint8 [frames, height, width, 3] in one pass.

        Returns [levels, num_tokens, output_size], with the tokens in raster order.
        """
        side = self.config.token_side
        grids = [Grid(item.shape[1] // side, item.shape[2] // side) for item in items]
        order = order_patches(grids, self.config.merge_size, self.config.window_size)

        # One copy takes everything to the device.
        arrays: dict[str, NDArray[Any]] = {
            "positions": order.positions,
            "token_indices": order.token_indices,
            "raster_indices": np.argsort(order.token_indices),
        }
        item_keys = [f"item {index}" for index in range(len(items))]
        arrays.update(zip(item_keys, items, strict=True))
        inputs = device.upload(arrays)

        pixels = [inputs[key] for key in item_keys]
        hidden_states = self.patch_embed(pixels, grids, inputs["token_indices"])
        deepstack_features = []
        for index, block in enumerate(self.blocks):
            seq_lens = order.window_lengths if block.window else order.item_lengths
            hidden_states = block(hidden_states, seq_lens, inputs["positions"])
            if index in self.deepstack_mergers:
                deepstack_features.append(self.deepstack_mergers[index](hidden_states))
        features = torch.stack([self.merger(hidden_states), *deepstack_features])
        return features.index_select(1, inputs["raster_indices"])


def _scale_and_shift(normalization: Normalization, device: torch.device) -> torch.Tensor:
    """Returns [2, channels, 1]: the scale and the shift that normalize each channel's bytes."""
    mean = np.array(normalization.mean)[:, None]
    std = np.array(normalization.std)[:, None]
    scale = normalization.rescale / std
    shift = -mean / std
    return torch.tensor(np.array([scale, shift], np.float32), device=device)
