"""The layers that take the place of a dense MLP: Qwen's mixture of experts, and gpt-oss's."""

from dataclasses import replace

import torch

from turnout.config.model import ModelConfig
from turnout.layers.builder import Builder
from turnout.layers.linear import ColumnParallelLinear, ReplicatedLinear
from turnout.layers.mlp import MLP
from turnout.layers.moe.experts import RoutedExperts
from turnout.layers.moe.mxfp4 import Mxfp4Experts, has_mxfp4_experts
from turnout.layers.moe.stored import find_layout, gpt_oss_layout
from turnout.layers.sharding import Shard
from turnout.ops.quantize.format import ActivationFormat


class SparseMoeBlock:
    """Qwen's router and experts, and the shared expert of the models that have one.

    The shared expert's gate is one more output of the router, and the experts' op adds that
    expert's partial sum to its own. So the layer needs one all-reduce.
    """

    input_format: ActivationFormat | None = None

    def __init__(self, builder: Builder, config: ModelConfig, name: str) -> None:
        experts = config.experts
        assert experts is not None
        hidden_size = config.hidden_size
        self.all_reduce = builder.tp.all_reduce

        layout = find_layout(builder.headers, f"{name}.experts", experts, hidden_size)
        self.experts = RoutedExperts(builder, experts, hidden_size, layout)

        router_shards = {f"{name}.gate": Shard.of(experts.num_experts)}
        self.shared_expert = None
        if experts.shared_intermediate_size:
            extra_logits = self.experts.spec.num_logits - experts.num_experts
            gate_shard = replace(Shard.of(1), padded_size=extra_logits)
            router_shards[f"{name}.shared_expert_gate"] = gate_shard
            self.shared_expert = MLP(
                builder,
                up_names=(f"{name}.shared_expert.gate_proj", f"{name}.shared_expert.up_proj"),
                down_name=f"{name}.shared_expert.down_proj",
                input_size=hidden_size,
                intermediate_size=experts.shared_intermediate_size,
                output_size=hidden_size,
                activation="swiglu",
                bias=False,
                role_prefix="shared expert ",
                reduce_results=False,
                in_decode_graph=True,
            )
        # Its shards are whole, so every rank gets all the logits.
        self.router = ColumnParallelLinear(
            builder, hidden_size, router_shards, role="router", in_decode_graph=True
        )

    def __call__(self, hidden_states: torch.Tensor) -> torch.Tensor:
        shared_output = self.shared_expert(hidden_states) if self.shared_expert else None
        router_logits = self.router(hidden_states)
        partial_sum = self.experts(hidden_states, router_logits, shared_output)
        return self.all_reduce(partial_sum)


class GptOssMoE:
    """gpt-oss's router and experts, which are in MXFP4 as published, or else in 16 bits."""

    input_format: ActivationFormat | None = None

    def __init__(self, builder: Builder, config: ModelConfig, name: str) -> None:
        experts = config.experts
        assert experts is not None
        hidden_size = config.hidden_size
        self.all_reduce = builder.tp.all_reduce
        self.router = ReplicatedLinear(
            builder,
            f"{name}.router",
            input_shape=(hidden_size,),
            output_size=experts.num_experts,
            role="router",
            bias=True,
            in_decode_graph=True,
        )

        module = f"{name}.experts"
        self.experts: Mxfp4Experts | RoutedExperts
        if has_mxfp4_experts(builder.headers, config, module):
            self.experts = Mxfp4Experts(builder, experts, hidden_size, module)
        else:
            layout = gpt_oss_layout(builder.headers, module, experts)
            self.experts = RoutedExperts(builder, experts, hidden_size, layout)

    def __call__(self, hidden_states: torch.Tensor) -> torch.Tensor:
        router_logits = self.router(hidden_states)
        partial_sum = self.experts(hidden_states, router_logits)
        return self.all_reduce(partial_sum)
