"""The second half of a decoder layer: a gated MLP, or a mixture of them."""

from functools import partial

import torch

from turnout.config.experts import ExpertsConfig
from turnout.config.model import ModelConfig
from turnout.models.builder import Arrangeable, Builder, Split
from turnout.models.layers import Linear
from turnout.ops.activation.op import ACTIVATION, ActivationSpec
from turnout.ops.mxfp4_moe.format import GROUP, Projection
from turnout.ops.mxfp4_moe.op import MXFP4_MOE, MoeSpec


class GatedMlp:
    def __init__(self, builder: Builder, config: ModelConfig, name: str) -> None:
        size, inner = config.hidden_size, config.intermediate_size
        linear = partial(Linear, builder, bias=config.mlp_bias, captured=True)
        gate_up = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        self.gate_up = linear("gate and up", gate_up, size, split=Split.OUTPUTS)
        self.activation = builder.op(ACTIVATION, ActivationSpec(dtype=builder.dtype, size=inner), "mlp", captured=True)
        self.down = linear("down", {f"{name}.down_proj": size}, inner, split=Split.INPUTS)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(self.activation(self.gate_up(x)))


class Experts:
    def __init__(self, builder: Builder, config: ModelConfig, experts: ExpertsConfig, name: str) -> None:
        router = {f"{name}.router": experts.count}
        self.router = Linear(builder, "router", router, config.hidden_size, bias=True, captured=True)
        spec = MoeSpec(
            dtype=builder.dtype,
            experts=experts.count,
            top_k=experts.top_k,
            hidden=config.hidden_size,
            inner=config.intermediate_size,
            limit=experts.limit,
            alpha=experts.alpha,
        )
        self.moe = builder.op(MXFP4_MOE, spec, "experts", captured=True)
        self.projections: dict[str, Projection] = {}
        for part, (outputs, inputs) in spec.shapes.items():
            prefix, shape = f"{name}.experts.{part}_proj", (experts.count, outputs, inputs // GROUP)
            self.projections[prefix] = Projection(
                builder.weight(f"{prefix}_blocks", *shape, GROUP // 2, dtype=torch.uint8),
                builder.weight(f"{prefix}_scales", *shape, dtype=torch.uint8),
                builder.weight(f"{prefix}_bias", experts.count, outputs),
            )
        builder.arrangeable.append(Arrangeable(MXFP4_MOE, spec, self.projections))

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = self.moe(x, self.router(x), *self.projections.values())
        return out
