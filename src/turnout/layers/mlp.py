"""The decoder's dense MLP."""

import torch

from turnout.config.model import ModelConfig
from turnout.layers.builder import Builder
from turnout.layers.linear import ColumnParallelLinear, RowParallelLinear


class GatedMLP:
    """`down_proj(silu(gate_proj(x)) * up_proj(x))`. The activation is fused into `gate_up_proj`."""

    def __init__(self, builder: Builder, config: ModelConfig, name: str) -> None:
        intermediate = builder.mlp_shard(
            f"{name}.down_proj", config.intermediate_size, config.hidden_size
        )
        self.gate_up_proj = ColumnParallelLinear(
            builder,
            input_size=config.hidden_size,
            output_shards={f"{name}.gate_proj": intermediate, f"{name}.up_proj": intermediate},
            role="gate and up",
            bias=config.mlp_bias,
            activation="swiglu",
            in_decode_graph=True,
        )
        self.down_proj = RowParallelLinear(
            builder,
            f"{name}.down_proj",
            input_shard=intermediate,
            output_size=config.hidden_size,
            role="down",
            bias=config.mlp_bias,
            in_decode_graph=True,
        )

    def __call__(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self.down_proj(self.gate_up_proj(hidden_states))
