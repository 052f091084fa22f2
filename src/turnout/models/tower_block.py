"""The transformer block that the vision and audio towers share.

A tower is the encoder for one kind of media. Its family's `BlockSpec` gives the names of a block's
tensors in the checkpoint.
"""

from collections.abc import Sequence

import torch

from turnout.config.rope import Frequencies
from turnout.config.towers import BlockConfig
from turnout.layers.builder import Builder
from turnout.layers.linear import ColumnParallelLinear, RowParallelLinear
from turnout.layers.mlp import MLP
from turnout.layers.norm import LayerNorm, RMSNorm
from turnout.ops.quantize.format import Activations
from turnout.ops.rope.op import ROPE, RopeSpec
from turnout.ops.vision_attention.op import VISION_ATTENTION, VisionAttentionSpec

# Qwen2.5-VL's gated MLP has 3,420 units, and fast matrix products need aligned rows.
_GATED_MLP_ALIGNMENT = 64


def tower_norm(
    builder: Builder, config: BlockConfig, name: str, *, role: str, size: int | None = None
) -> LayerNorm | RMSNorm:
    """Builds a norm of the kind that a tower uses, over `size` or the tower's hidden size."""
    norm_class = LayerNorm if config.spec.layer_norm else RMSNorm
    return norm_class(builder, name, size or config.hidden_size, config.spec.eps, role=role)


class TowerAttention:
    """Bidirectional self-attention with no KV cache. Tensor parallelism splits it by heads."""

    def __init__(
        self,
        builder: Builder,
        config: BlockConfig,
        name: str,
        *,
        role: str,
        window: int | None,
        rope_theta: float | None,
    ) -> None:
        spec = config.spec
        head_shard = builder.tp.shard(config.num_heads)
        self.num_heads = head_shard.padded_size  # on this rank
        self.head_dim = config.hidden_size // config.num_heads
        hidden_shard = head_shard.times(self.head_dim)

        # The checkpoint has either three tensors, or one that holds q, k and v in turn.
        stored_shard = hidden_shard.in_runs(1, 1, 1) if len(spec.qkv_proj) == 1 else hidden_shard
        self.qkv_proj = ColumnParallelLinear(
            builder,
            input_size=config.hidden_size,
            output_shards={f"{name}.{part}": stored_shard for part in spec.qkv_proj},
            role=f"{role} qkv",
            bias=True,
            unbiased=[f"{name}.{part}" for part in spec.unbiased],
            quantized_input=True,
        )

        self.rope = None
        if rope_theta is not None:
            # Half of the rotary pairs turn with a patch's row, and half with its column.
            rope_spec = RopeSpec(
                dtype=builder.dtype,
                heads=self.num_heads,
                kv_heads=self.num_heads,
                head_dim=self.head_dim,
                rotary_dim=self.head_dim,
                frequencies=Frequencies(rope_theta, "axial"),
                sections=(self.head_dim // 4, self.head_dim // 4),
            )
            self.rope = builder.op(ROPE, rope_spec, role)

        attention_spec = VisionAttentionSpec(
            dtype=builder.dtype, heads=self.num_heads, head_dim=self.head_dim, window=window
        )
        attention_role = f"{role} windows" if window else role
        self.attention = builder.op(VISION_ATTENTION, attention_spec, attention_role)

        self.o_proj = RowParallelLinear(
            builder,
            f"{name}.{spec.o_proj}",
            input_shard=hidden_shard,
            output_size=config.hidden_size,
            role=f"{role} attention output",
            bias=True,
            residual=True,
        )

    def __call__(
        self,
        hidden_states: Activations,
        residual: torch.Tensor,
        seq_lens: Sequence[int],
        positions: torch.Tensor | None,
    ) -> torch.Tensor:
        """Returns `residual` plus the attention's output, as a new tensor."""
        qkv = self.qkv_proj(hidden_states)
        q, k, v = qkv.unflatten(1, (3, self.num_heads, self.head_dim)).unbind(1)
        if self.rope is not None:
            self.rope(q, k, positions)  # in place
        attn_output = self.attention(q, k, v, seq_lens)
        return self.o_proj(attn_output.flatten(1), residual)


class TowerMLP(MLP):
    """A two-layer MLP, or a gated one where the block has no `activation` of its own."""

    def __init__(self, builder: Builder, config: BlockConfig, name: str, *, role: str) -> None:
        is_gated = config.activation is None
        super().__init__(
            builder,
            up_names=[f"{name}.{part}" for part in config.spec.up_proj],
            down_name=f"{name}.{config.spec.down_proj}",
            input_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            output_size=config.hidden_size,
            activation=config.activation or "swiglu",
            bias=True,
            role_prefix=f"{role} ",
            align=_GATED_MLP_ALIGNMENT if is_gated else None,
            residual=True,
            quantized_input=True,
        )


class TowerBlock:
    """One pre-norm encoder layer: attention, then an MLP.

    `window` is the longest sequence that the block's attention gets, or None if there is no limit.
    Without a `rope_theta`, the block has no rotary embedding.
    """

    def __init__(
        self,
        builder: Builder,
        config: BlockConfig,
        name: str,
        *,
        role: str,
        window: int | None,
        rope_theta: float | None = None,
    ) -> None:
        self.window = window
        self.norm1 = tower_norm(builder, config, f"{name}.{config.spec.norm1}", role=role)
        self.norm2 = tower_norm(builder, config, f"{name}.{config.spec.norm2}", role=role)
        self.attn = TowerAttention(
            builder, config, name, role=role, window=window, rope_theta=rope_theta
        )
        self.mlp = TowerMLP(builder, config, name, role=role)
        self.norm1.fuse_output_quant(builder, self.attn.qkv_proj.input_format)
        self.norm2.fuse_output_quant(builder, self.mlp.input_format)

    def __call__(
        self,
        hidden_states: torch.Tensor,
        seq_lens: Sequence[int],
        positions: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Runs the block on packed sequences of `seq_lens` rows. Attention stays within each."""
        hidden_states = self.attn(self.norm1(hidden_states), hidden_states, seq_lens, positions)
        return self.mlp(self.norm2(hidden_states), hidden_states)
