"""The routed experts of gpt-oss as published, whose MXFP4 weights are used as they are stored."""

import torch

from turnout.config.experts import ExpertsConfig
from turnout.config.model import ModelConfig
from turnout.layers.builder import Builder, Repackable
from turnout.layers.sharding import Dimension
from turnout.layers.stored import Headers
from turnout.ops.mxfp4_moe.format import GROUP as MXFP4_BLOCK_SIZE
from turnout.ops.mxfp4_moe.format import Projection
from turnout.ops.mxfp4_moe.op import MXFP4_MOE, MoeSpec


def has_mxfp4_experts(headers: Headers | None, config: ModelConfig, module: str) -> bool:
    """Returns whether a layer's experts are in MXFP4: by its tensors, or else by the config.

    A merged fine-tune has 16-bit experts, but may keep the `quantization_config` of its base.
    """
    names = [name for name in headers or () if name.startswith(f"{module}.")]
    if not names:
        return config.quantization is not None
    has_blocks = any(name.endswith("_blocks") for name in names)
    if has_blocks and config.quantization is None:
        raise ValueError(f"{module} is in MXFP4, but config.json has no quantization_config")
    return has_blocks


class Mxfp4Experts:
    """One op that picks each token's top-k experts and runs them. It returns a partial sum."""

    def __init__(
        self, builder: Builder, experts: ExpertsConfig, hidden_size: int, module: str
    ) -> None:
        assert experts.swiglu_limit is not None and experts.swiglu_alpha is not None
        sizes = {"hidden_size": hidden_size, "intermediate_size": experts.intermediate_size}
        for key, size in sizes.items():
            if size % MXFP4_BLOCK_SIZE:
                raise ValueError(
                    f"MXFP4 comes in blocks of {MXFP4_BLOCK_SIZE} weights, but {key} is {size}"
                )

        # The weights of an MXFP4 block share one scale, so a shard consists of whole blocks.
        intermediate_blocks = builder.tp.shard(experts.intermediate_size // MXFP4_BLOCK_SIZE)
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
        gate_up_name = f"{module}.gate_up_proj"
        gate_up_proj = _mxfp4_projection(
            builder,
            gate_up_name,
            experts.num_experts,
            input_blocks=hidden_size // MXFP4_BLOCK_SIZE,
            output_size=gate_up_rows,
            bias_size=gate_up_rows,
        )
        down_name = f"{module}.down_proj"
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

    def __call__(self, hidden_states: torch.Tensor, router_logits: torch.Tensor) -> torch.Tensor:
        gate_up_proj, down_proj = self.projections.values()
        output: torch.Tensor = self.kernel(hidden_states, router_logits, gate_up_proj, down_proj)
        return output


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
