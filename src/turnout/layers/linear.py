"""The layers that the decoder and the towers share. Each holds its weights and its planned kernel."""

from collections.abc import Collection, Mapping

import torch

from turnout.layers.builder import Builder
from turnout.layers.sharding import Dimension, Shard
from turnout.ops.linear.op import LINEAR, LinearSpec
from turnout.ops.norm.op import NORM, NormSpec


class Linear:
    """One product for all the checkpoint's layers that `outputs` names, with their outputs side by side.

    With a share of the inputs, each rank makes a partial sum. They are added up, with the bias and the residual once.
    """

    def __init__(
        self,
        builder: Builder,
        role: str,
        outputs: Mapping[str, Dimension],
        *inputs: Dimension,
        bias: bool = False,
        unbiased: Collection[str] = (),
        activation: str | None = None,
        residual: bool = False,
        captured: bool = False,
        per_sequence: bool = False,
    ) -> None:
        ranks = builder.tp
        self.sum = ranks.all_reduce if ranks.size > 1 and isinstance(inputs[0], Shard) else None
        if self.sum and activation:
            raise ValueError(f"{role}: an activation cannot be applied to a partial sum")
        shapes = {f"{name}.weight": (size, *inputs) for name, size in outputs.items()}
        self.weight = builder.stacked(shapes, builder.weight_dtype).flatten(1)
        self.bias = None
        if bias:
            own = {
                name: ranks.once(Shard.of(size).size) if self.sum else size
                for name, size in outputs.items()
            }
            self.bias = builder.stacked({f"{name}.bias": [size] for name, size in own.items()})
            for name in unbiased:
                builder.params.pop(f"{name}.bias").destination.zero_()
        spec = LinearSpec(
            dtype=builder.dtype,
            outputs=self.weight.shape[0],
            inputs=self.weight.shape[1],
            weight_dtype=builder.weight_dtype,
            bias=bias,
            activation=activation,
            residual=residual and not self.sum,
        )
        self.linear = builder.op(LINEAR, spec, role, captured, per_sequence)

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        out: torch.Tensor = self.linear(x, self.weight, self.bias, None if self.sum else residual)
        if not self.sum:
            return out
        return self.sum(out) if residual is None else self.sum(out).add_(residual)


class Norm:
    def __init__(
        self, builder: Builder, role: str, name: str, spec: NormSpec, captured: bool = False
    ) -> None:
        self.weight = builder.weight(f"{name}.weight", spec.size)
        self.bias = builder.weight(f"{name}.bias", spec.size) if spec.centered else None
        self.norm = builder.op(NORM, spec, role, captured)

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        out: torch.Tensor = self.norm(x, self.weight, self.bias, residual)
        return out
