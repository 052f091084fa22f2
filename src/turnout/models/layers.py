"""The layers that the decoder and the towers share. Each holds its weights and its planned kernel."""

from collections.abc import Collection, Mapping

import torch

from turnout.models.builder import Builder, Split
from turnout.ops.linear.op import LINEAR, LinearSpec
from turnout.ops.norm.op import NORM, NormSpec


class Linear:
    """One product for all the checkpoint's layers that `outputs` names, with their outputs side by side."""

    def __init__(
        self,
        builder: Builder,
        role: str,
        outputs: Mapping[str, int],
        *inputs: int,
        split: Split = Split.NONE,
        align: int = 1,
        bias: bool = False,
        unbiased: Collection[str] = (),
        activation: str | None = None,
        residual: bool = False,
        captured: bool = False,
        per_sequence: bool = False,
    ) -> None:
        # Split by inputs, every rank makes a partial sum, and only the first adds what must be added once.
        self.sum = builder.ranks.sum if split is Split.INPUTS else None
        adds = split is not Split.INPUTS or builder.ranks.rank == 0
        if self.sum and activation:
            raise ValueError(f"{role}: an activation cannot be applied to a partial sum")
        shapes = {f"{name}.weight": (size, *inputs) for name, size in outputs.items()}
        self.weight = builder.stacked(shapes, split, builder.weight_dtype, align).flatten(1)
        self.bias = None
        if bias and adds:
            biases: dict[str, tuple[int, ...]] = {f"{name}.bias": (size,) for name, size in outputs.items()}
            self.bias = builder.stacked(biases, Split.NONE if self.sum else split, align=align)
            for name in unbiased:
                builder.slots.pop(f"{name}.bias").destination.zero_()
        self.adds_residual = residual and adds
        spec = LinearSpec(
            dtype=builder.dtype,
            outputs=self.weight.shape[0],
            inputs=self.weight.shape[1],
            weight_dtype=builder.weight_dtype,
            bias=self.bias is not None,
            activation=activation,
            residual=self.adds_residual,
        )
        self.linear = builder.op(LINEAR, spec, role, captured, per_sequence)

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        out: torch.Tensor = self.linear(x, self.weight, self.bias, residual if self.adds_residual else None)
        return self.sum(out) if self.sum else out


class Norm:
    def __init__(self, builder: Builder, role: str, name: str, spec: NormSpec, captured: bool = False) -> None:
        self.weight = builder.weight(f"{name}.weight", spec.size)
        self.bias = builder.weight(f"{name}.bias", spec.size) if spec.centered else None
        self.norm = builder.op(NORM, spec, role, captured)

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        out: torch.Tensor = self.norm(x, self.weight, self.bias, residual)
        return out
