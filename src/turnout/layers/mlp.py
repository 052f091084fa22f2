"""The dense MLP, of the decoder and of the towers."""

from collections.abc import Sequence

import torch

from turnout.config.model import ModelConfig
from turnout.layers.builder import Builder
from turnout.layers.linear import ColumnParallelLinear, RowParallelLinear
from turnout.layers.products import find_input_format, find_tiled_input_format
from turnout.layers.sharding import Shard
from turnout.ops.quantize.format import Activations


class MLP:
    """`down_proj(activation(up_proj(x))) + residual`. The activation is fused into `up_proj`.

    For SwiGLU, `up_names` has the gate and then the up projection, which are merged. If both
    projections take 8-bit activations, the first quantizes its result for the second.
    `ProductConfig` explains `quantized_input`, `Builder.mlp_shard` explains `align`, and
    `RowParallelLinear` explains `reduce_results`.
    """

    def __init__(
        self,
        builder: Builder,
        up_names: Sequence[str],
        down_name: str,
        *,
        input_size: int,
        intermediate_size: int,
        output_size: int,
        activation: str,
        bias: bool,
        role_prefix: str = "",
        align: int | None = None,
        residual: bool = False,
        quantized_input: bool = False,
        reduce_results: bool = True,
        in_decode_graph: bool = False,
    ) -> None:
        intermediate = builder.mlp_shard(down_name, intermediate_size, output_size, align)
        up_shards = dict.fromkeys(up_names, intermediate)
        self.input_format = find_input_format(builder, up_shards, Shard.of(input_size))
        intermediate_format = None
        if self.input_format:
            intermediate_format = find_tiled_input_format(
                builder, down_name, intermediate, output_size
            )

        self.up_proj = ColumnParallelLinear(
            builder,
            input_size=input_size,
            output_shards=up_shards,
            role=role_prefix + ("gate and up" if activation == "swiglu" else "up"),
            bias=bias,
            activation=activation,
            quantized_input=quantized_input,
            output_format=intermediate_format,
            in_decode_graph=in_decode_graph,
        )
        self.down_proj = RowParallelLinear(
            builder,
            down_name,
            input_shard=intermediate,
            output_size=output_size,
            role=role_prefix + "down",
            bias=bias,
            residual=residual,
            input_format=intermediate_format,
            reduce_results=reduce_results,
            in_decode_graph=in_decode_graph,
        )

    def __call__(self, x: Activations, residual: torch.Tensor | None = None) -> torch.Tensor:
        """Returns the MLP's output plus the residual, if there is one, as a new tensor."""
        return self.down_proj(self.up_proj(x), residual)


class GatedMLP(MLP):
    """The decoder's MLP: `down_proj(silu(gate_proj(x)) * up_proj(x))`."""

    def __init__(self, builder: Builder, config: ModelConfig, name: str) -> None:
        super().__init__(
            builder,
            up_names=(f"{name}.gate_proj", f"{name}.up_proj"),
            down_name=f"{name}.down_proj",
            input_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            output_size=config.hidden_size,
            activation="swiglu",
            bias=config.mlp_bias,
            quantized_input=True,
            in_decode_graph=True,
        )
