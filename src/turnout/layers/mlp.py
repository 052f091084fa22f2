"""The second half of a decoder layer: a gated MLP, or a mixture of them."""

from functools import partial

import torch

from turnout.config.experts import ExpertsConfig
from turnout.config.model import ModelConfig
from turnout.layers.builder import Builder, Repackable
from turnout.layers.linear import Linear
from turnout.ops.mxfp4_moe.format import GROUP, Projection
from turnout.ops.mxfp4_moe.op import MXFP4_MOE, MoeSpec


class GatedMLP:
    def __init__(self, builder: Builder, config: ModelConfig, name: str) -> None:
        size, inner = config.hidden_size, builder.tp.units(config.intermediate_size)
        linear = partial(Linear, builder, bias=config.mlp_bias, captured=True)
        gate_up = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        self.gate_up = linear("gate and up", gate_up, size, activation="swiglu")
        self.down = linear("down", {f"{name}.down_proj": size}, inner)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(self.gate_up(x))


class FusedMoE:
    """A rank holds some blocks of every expert's inner size, so all have the same work whatever the routing."""

    def __init__(
        self, builder: Builder, config: ModelConfig, experts: ExpertsConfig, name: str
    ) -> None:
        size, blocks = config.hidden_size, builder.tp.share(config.intermediate_size // GROUP)
        self.router = Linear(
            builder, "router", {f"{name}.router": experts.count}, size, bias=True, captured=True
        )
        self.sum = builder.tp.all_reduce
        spec = MoeSpec(
            dtype=builder.dtype,
            experts=experts.count,
            top_k=experts.top_k,
            hidden=size,
            inner=blocks.width * GROUP,
            limit=experts.limit,
            alpha=experts.alpha,
        )
        self.moe = builder.op(MXFP4_MOE, spec, "experts", captured=True)
        self.projections: dict[str, Projection] = {}
        gates_and_ups = blocks.times(2 * GROUP)  # which alternate
        for part, outputs, groups, bias in (
            ("gate_up", gates_and_ups, size // GROUP, gates_and_ups),
            ("down", size, blocks, builder.tp.once(size)),
        ):
            prefix, shape = f"{name}.experts.{part}_proj", (experts.count, outputs, groups)
            self.projections[prefix] = Projection(
                builder.weight(f"{prefix}_blocks", *shape, GROUP // 2, dtype=torch.uint8),
                builder.weight(f"{prefix}_scales", *shape, dtype=torch.uint8),
                builder.weight(f"{prefix}_bias", experts.count, bias),
            )
        builder.repackable.append(Repackable(MXFP4_MOE, spec, self.projections))

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self.sum(self.moe(x, self.router(x), *self.projections.values()))
