"""The op of gpt-oss's MXFP4 experts, which is `moe` with gpt-oss's settings and its tensors.

`mxfp4_moe(x, logits, gate_up, down)` takes each projection as the checkpoint stores it. It is an op
of its own because vendors' kernels are made for just this case. Turnout's own kernels are `moe`'s.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from turnout.dispatch.op import Function, Op
from turnout.ops.launch import check_tensor
from turnout.ops.moe.format import ExpertWeights
from turnout.ops.moe.op import MOE
from turnout.ops.moe.spec import ExpertsSpec
from turnout.ops.mxfp4_moe.format import GROUP, Projection
from turnout.ops.samples import Sample
from turnout.platforms.device import Device


@dataclass(frozen=True, kw_only=True)
class MoeSpec:
    """The sizes and activation settings of one layer of experts."""

    dtype: torch.dtype
    experts: int
    top_k: int
    hidden: int
    inner: int
    limit: float = 7.0  # caps the gate, and clamps the up projection on both sides
    alpha: float = 1.702  # the sigmoid's slope

    def __post_init__(self) -> None:
        if self.hidden % GROUP or self.inner % GROUP or not 1 <= self.top_k <= self.experts:
            raise ValueError(
                f"sizes must be multiples of {GROUP}, and top_k from 1 to the experts, "
                f"unlike {self}"
            )

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """Returns each projection's outputs and inputs, by its name."""
        return {"gate_up": (2 * self.inner, self.hidden), "down": (self.hidden, self.inner)}

    @functools.cached_property
    def general(self) -> ExpertsSpec:
        """The same layer's spec for the `moe` op."""
        return ExpertsSpec(
            dtype=self.dtype,
            experts=self.experts,
            top_k=self.top_k,
            hidden=self.hidden,
            inner=self.inner,
            weight_type="mxfp4",
            bias=True,
            interleaved=True,
            activation="swiglu_oai",
            limit=self.limit,
            alpha=self.alpha,
        )


def check_arguments(
    spec: MoeSpec, x: torch.Tensor, logits: torch.Tensor, *projections: Projection
) -> None:
    """Checks the arguments for a kernel that takes every tensor as contiguous."""
    check_tensor("x", x, spec.dtype, x.shape[0], spec.hidden, contiguous_dims=2)
    check_tensor("logits", logits, spec.dtype, x.shape[0], spec.experts, contiguous_dims=2)
    for (name, shape), projection in zip(spec.shapes.items(), projections, strict=True):
        outputs, inputs = shape
        blocks, scales, bias = projection
        sizes = (spec.experts, outputs, inputs // GROUP)
        check_tensor(f"{name}.blocks", blocks, torch.uint8, *sizes, GROUP // 2, contiguous_dims=4)
        check_tensor(f"{name}.scales", scales, torch.uint8, *sizes, contiguous_dims=3)
        check_tensor(f"{name}.bias", bias, spec.dtype, spec.experts, outputs, contiguous_dims=2)


def from_general(
    build: Callable[[ExpertsSpec, Device], Function],
) -> Callable[[MoeSpec, Device], Function]:
    """Returns the `build` of an `mxfp4_moe` kernel, given that of a `moe` kernel."""

    def build_mxfp4(spec: MoeSpec, device: Device) -> Function:
        moe = build(spec.general, device)

        def mxfp4_moe(
            x: torch.Tensor, logits: torch.Tensor, gate_up: Projection, down: Projection
        ) -> Any:
            check_arguments(spec, x, logits, gate_up, down)
            return moe(x, logits, _as_expert_weights(gate_up), _as_expert_weights(down))

        return mxfp4_moe

    return build_mxfp4


def _as_expert_weights(projection: Projection) -> ExpertWeights:
    return ExpertWeights(projection.blocks.flatten(2), projection.scales, bias=projection.bias)


def _as_projection(weights: ExpertWeights) -> Projection:
    assert weights.scales is not None and weights.bias is not None
    return Projection(weights.weight.unflatten(2, (-1, GROUP // 2)), weights.scales, weights.bias)


def _with_projections(sample: Sample[ExpertsSpec]) -> Sample[MoeSpec]:
    """Returns a sample function for this op, given one of `moe`'s."""

    def sample_mxfp4(spec: MoeSpec, tokens: int, device: torch.device) -> tuple[Any, ...]:
        x, logits, gate_up, down, _ = sample(spec.general, tokens, device)
        return x, logits, _as_projection(gate_up), _as_projection(down)

    return sample_mxfp4


def _reference(spec: MoeSpec, device: Device) -> Function:
    moe = MOE.reference(spec.general, device)

    def mxfp4_moe(
        x: torch.Tensor, logits: torch.Tensor, gate_up: Projection, down: Projection
    ) -> Any:
        return moe(x, logits, _as_expert_weights(gate_up), _as_expert_weights(down))

    return mxfp4_moe


MXFP4_MOE = Op(
    name="mxfp4_moe",
    spec=MoeSpec,
    reference=_reference,
    reference_capturable=False,
    sample=_with_projections(MOE.sample),
    awkward=_with_projections(MOE.awkward),
    cost=lambda spec, tokens: MOE.cost(spec.general, tokens),
    weight_arguments=(2, 3),
    takes_layouts=True,
)
