"""The mixture of experts of gpt-oss, with MXFP4 weights."""

import torch

from turnout.config.model import ModelConfig
from turnout.layers.builder import Builder, Repackable
from turnout.layers.linear import ReplicatedLinear
from turnout.layers.sharding import Dimension
from turnout.ops.mxfp4_moe.format import GROUP as MXFP4_BLOCK_SIZE
from turnout.ops.mxfp4_moe.format import Projection
from turnout.ops.mxfp4_moe.op import MXFP4_MOE, MoeSpec


class FusedMoE:
    """A router, and one op that picks each token's top-k experts and runs them.

    The experts are tensor-parallel, not expert-parallel: in each of them, gate_up_proj is
    column-parallel and down_proj is row-parallel. All ranks then have the same work, whatever the
    routing.
    """

    input_format = None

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

        # The weights of an MXFP4 block share one scale, so a shard consists of whole blocks.
        intermediate_blocks = builder.tp.shard(config.intermediate_size // MXFP4_BLOCK_SIZE)
        spec = MoeSpec(
            dtype=builder.dtype,
            experts=experts.num_experts,
            top_k=experts.top_k,
            hidden=hidden_size,
            inner=intermediate_blocks.padded_size * MXFP4_BLOCK_SIZE,
            limit=experts.swiglu_limit,
            alpha=experts.swiglu_alpha,
        )
        self.kernel = builder.op(MXFP4_MOE, spec, "experts", in_decode_graph=True)

        # The gate and up rows alternate, so one contiguous shard holds both.
        gate_up_rows = intermediate_blocks.times(2 * MXFP4_BLOCK_SIZE)
        gate_up_name = f"{name}.experts.gate_up_proj"
        gate_up_proj = _mxfp4_projection(
            builder,
            gate_up_name,
            experts.num_experts,
            input_blocks=hidden_size // MXFP4_BLOCK_SIZE,
            output_size=gate_up_rows,
            bias_size=gate_up_rows,
        )
        down_name = f"{name}.experts.down_proj"
        down_proj = _mxfp4_projection(
            builder,
            down_name,
            experts.num_experts,
            input_blocks=intermediate_blocks,
            output_size=hidden_size,
            bias_size=builder.tp.on_first_rank(hidden_size),
        )
        # After loading, the entries may be replaced with ones in the kernel's own layout.
        self.projections = {gate_up_name: gate_up_proj, down_name: down_proj}
        param_names = tuple(
            f"{projection}_{tensor}"
            for projection in self.projections
            for tensor in Projection._fields
        )
        builder.repackable.append(Repackable(MXFP4_MOE, spec, self.projections, param_names))

    def __call__(self, hidden_states: torch.Tensor) -> torch.Tensor:
        gate_up_proj, down_proj = self.projections.values()
        router_logits = self.router(hidden_states)
        partial_sum = self.kernel(hidden_states, router_logits, gate_up_proj, down_proj)
        return self.all_reduce(partial_sum)


def _mxfp4_projection(
    builder: Builder,
    name: str,
    num_experts: int,
    *,
    input_blocks: Dimension,
    output_size: Dimension,
    bias_size: Dimension,
) -> Projection:
    """Allocates one linear layer of every expert."""
    shape = (num_experts, output_size, input_blocks)
    bytes_per_block = MXFP4_BLOCK_SIZE // 2
    return Projection(
        blocks=builder.weight(f"{name}_blocks", *shape, bytes_per_block, dtype=torch.uint8),
        scales=builder.weight(f"{name}_scales", *shape, dtype=torch.uint8),
        bias=builder.weight(f"{name}_bias", num_experts, bias_size),
    )
