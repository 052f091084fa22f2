"""The transformer block of every tower. A `BlockDesign` says what its tensors are called."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from turnout.config.rope import Frequencies
from turnout.config.towers import BlockConfig
from turnout.layers.builder import Builder
from turnout.layers.linear import Linear, Norm
from turnout.ops.norm.op import NormSpec
from turnout.ops.rope.op import ROPE, RopeSpec
from turnout.ops.vision_attention.op import VISION_ATTENTION, VisionAttentionSpec

_ALIGNMENT = (
    64  # Qwen2.5-VL's MLP has 3,420 units, and fast matrix products need rows that are aligned
)


def tower_norm(
    builder: Builder, role: str, config: BlockConfig, name: str, size: int | None = None
) -> Norm:
    design = config.design
    spec = NormSpec(
        dtype=builder.dtype, size=size or config.size, eps=design.eps, centered=design.centered
    )
    return Norm(builder, role, name, spec)


class Block:
    """No more rows than `window` attend to one another. With `theta`, positions turn q and k."""

    def __init__(
        self,
        builder: Builder,
        role: str,
        config: BlockConfig,
        name: str,
        window: int | None,
        theta: float = 0,
    ) -> None:
        design, size, own = config.design, config.size, builder.tp.share(config.heads)
        heads, head_dim = own.width, size // config.heads
        self.window, self.qkv_shape, values = window, (3, heads, head_dim), own.times(head_dim)
        linear = partial(Linear, builder, bias=True)
        self.attention_norm, self.mlp_norm = (
            tower_norm(builder, role, config, f"{name}.{n}") for n in design.norms
        )
        qkv = {
            f"{name}.{part}": replace(values, repeats=3 // len(design.qkv)) for part in design.qkv
        }
        self.qkv = linear(
            f"{role} qkv", qkv, size, unbiased=[f"{name}.{part}" for part in design.unbiased]
        )
        self.rope = (
            builder.op(ROPE, _axial_rope(builder.dtype, heads, head_dim, theta), role)
            if theta
            else None
        )
        attention = VisionAttentionSpec(
            dtype=builder.dtype, heads=heads, head_dim=head_dim, window=window
        )
        self.attention = builder.op(
            VISION_ATTENTION, attention, f"{role} windows" if window else role
        )
        self.output = linear(
            f"{role} attention output", {f"{name}.{design.output}": size}, values, residual=True
        )
        inner = (
            builder.tp.units(config.inner)
            if config.activation
            else builder.tp.share(config.inner, _ALIGNMENT)
        )
        up, title = (
            {f"{name}.{part}": inner for part in design.up},
            "up" if config.activation else "gate and up",
        )
        self.up = linear(f"{role} {title}", up, size, activation=config.activation or "swiglu")
        self.down = linear(f"{role} down", {f"{name}.{design.down}": size}, inner, residual=True)

    def __call__(
        self, x: torch.Tensor, lengths: Sequence[int], positions: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Attention stays within each run of `lengths` rows."""
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(1, self.qkv_shape).unbind(1)
        if self.rope:
            self.rope(q, k, positions)
        x = self.output(self.attention(q, k, v, lengths).flatten(1), x)
        return self.down(self.up(self.mlp_norm(x)), x)


def _axial_rope(dtype: torch.dtype, heads: int, head_dim: int, theta: float) -> RopeSpec:
    return RopeSpec(
        dtype=dtype,
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        rotary_dim=head_dim,
        frequencies=Frequencies(theta, "axial"),
        sections=(head_dim // 4, head_dim // 4),
    )
