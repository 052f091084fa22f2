"""Qwen3-VL's vision tower: from an image's bytes to the features that the decoder takes."""

from functools import partial

import torch

from turnout.config.rope import Frequencies
from turnout.config.vision import VisionConfig
from turnout.models.builder import Builder
from turnout.models.layers import Linear, Norm
from turnout.ops.norm.op import NormSpec
from turnout.ops.rope.op import ROPE, RopeSpec
from turnout.ops.vision_attention.op import VISION_ATTENTION, VisionAttentionSpec

PREFIX = "model.visual"


def _layer_norm(builder: Builder, name: str, size: int) -> Norm:
    return Norm(builder, "vision", name, NormSpec(dtype=builder.dtype, size=size, eps=1e-6, centered=True))


class Block:
    def __init__(self, builder: Builder, config: VisionConfig, name: str) -> None:
        size, inner, heads = config.hidden_size, config.intermediate_size, config.num_heads
        self.qkv_shape = (3, heads, head_dim := size // heads)
        linear = partial(Linear, builder, bias=True)
        self.attention_norm = _layer_norm(builder, f"{name}.norm1", size)
        self.qkv = linear("vision qkv", {f"{name}.attn.qkv": 3 * size}, size)
        rope = RopeSpec(
            dtype=builder.dtype,
            heads=heads,
            kv_heads=heads,
            head_dim=head_dim,
            rotary_dim=head_dim,
            frequencies=Frequencies(config.rope_theta, "axial"),
            sections=(head_dim // 4, head_dim // 4),
        )
        self.rope = builder.op(ROPE, rope, "vision")
        attention = VisionAttentionSpec(dtype=builder.dtype, heads=heads, head_dim=head_dim)
        self.attention = builder.op(VISION_ATTENTION, attention, "vision")
        self.output = linear("vision attention output", {f"{name}.attn.proj": size}, size, residual=True)
        self.mlp_norm = _layer_norm(builder, f"{name}.norm2", size)
        self.up = linear("vision up", {f"{name}.mlp.linear_fc1": inner}, size, activation=config.activation)
        self.down = linear("vision down", {f"{name}.mlp.linear_fc2": size}, inner, residual=True)

    def __call__(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(1, self.qkv_shape).unbind(1)
        self.rope(q, k, positions)
        x = self.output(self.attention(q, k, v, [len(x)]).flatten(1), x)
        return self.down(self.up(self.mlp_norm(x)), x)


class Merger:
    """Turns each square of patches into one token. Deepstack mergers normalise the square, the last one each patch."""

    def __init__(self, builder: Builder, config: VisionConfig, name: str, outputs: int, deepstack: bool) -> None:
        self.size = size = config.hidden_size * config.merge_size**2
        self.norm = _layer_norm(builder, f"{name}.norm", size if deepstack else config.hidden_size)
        self.up = Linear(builder, "merger up", {f"{name}.linear_fc1": size}, size, bias=True, activation="gelu")
        self.down = Linear(builder, "merger down", {f"{name}.linear_fc2": outputs}, size, bias=True)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(self.up(self.norm(x.view(-1, len(self.norm.weight))).view(-1, self.size)))


class VisionTower:
    def __init__(self, builder: Builder, config: VisionConfig, outputs: int) -> None:
        self.config, size, patch = config, config.hidden_size, config.patch_size
        self.mean, self.std = (torch.tensor(x, device=builder.device) for x in (config.image_mean, config.image_std))
        shape = (3, config.temporal_patch_size, patch, patch)
        self.embed = Linear(builder, "patches", {f"{PREFIX}.patch_embed.proj": size}, *shape, bias=True, residual=True)
        self.position_table = builder.weight(f"{PREFIX}.pos_embed.weight", config.position_grid**2, size)
        self.blocks = [Block(builder, config, f"{PREFIX}.blocks.{index}") for index in range(config.depth)]
        self.deepstack = {
            block: Merger(builder, config, f"{PREFIX}.deepstack_merger_list.{index}", outputs, deepstack=True)
            for index, block in enumerate(config.deepstack_blocks)
        }
        self.merger = Merger(builder, config, f"{PREFIX}.merger", outputs, deepstack=False)

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        """From uint8 [height, width, 3] to [levels, tokens, outputs], as in `ImageFeatures`."""
        grid = [side // self.config.patch_size for side in pixels.shape[:2]]
        sides = [torch.arange(side, dtype=torch.int32, device=pixels.device) for side in grid]
        positions = self._by_square(torch.stack(torch.meshgrid(sides, indexing="ij"), dim=-1)).T
        x, levels = self.embed(self._patches(pixels), self._learned_positions(grid)), []
        for index, block in enumerate(self.blocks):
            x = block(x, positions)
            if index in self.deepstack:
                levels.append(self.deepstack[index](x))
        return torch.stack([self.merger(x), *levels])

    def _patches(self, pixels: torch.Tensor) -> torch.Tensor:
        """The tower was made for video, so each patch holds the image once for each of its frames."""
        patch, frames = self.config.patch_size, self.config.temporal_patch_size
        scaled = (pixels / 255).sub_(self.mean).div_(self.std).to(self.position_table.dtype)
        grid = scaled.unflatten(1, (-1, patch)).unflatten(0, (-1, patch)).permute(0, 2, 4, 1, 3)
        return self._by_square(grid)[:, :, None].expand(-1, -1, frames, -1, -1).flatten(1)

    def _learned_positions(self, grid: list[int]) -> torch.Tensor:
        side = self.config.position_grid
        table = self.position_table.float().view(1, side, side, -1).permute(0, 3, 1, 2)  # channels last is fastest
        stretched = torch.nn.functional.interpolate(table, grid, mode="bilinear", align_corners=True)
        return self._by_square(stretched[0].permute(1, 2, 0).to(self.position_table.dtype))

    def _by_square(self, grid: torch.Tensor) -> torch.Tensor:
        """From [rows, columns, ...] to [patches, ...], with the patches of one token next to each other."""
        side = self.config.merge_size
        squares: torch.Tensor = grid.unflatten(1, (-1, side)).unflatten(0, (-1, side))
        return squares.transpose(1, 2).flatten(0, 3)
