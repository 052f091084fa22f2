"""`mxfp4_moe(x, logits, gate_up, down)` returns, for each token, the weighted sum of its chosen experts' outputs.

x is [tokens, hidden] and the router's logits are [tokens, experts]. A token chooses its `top_k` highest logits, the
lower index winning a tie, and weights them by their softmax. An expert computes down(swiglu(gate_up(x))), where the
even outputs of gate_up are the gates. There may be no tokens.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch

from turnout.dispatch.op import Cost, Function, Op
from turnout.ops.launch import expect
from turnout.ops.mxfp4_moe.format import GROUP, Projection, unpack
from turnout.ops.samples import add_outliers, random_weight
from turnout.platforms.device import Device

_UNPACKED_VALUES = 1 << 21  # of a weight, at one time


@dataclass(frozen=True, kw_only=True)
class MoeSpec:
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
                f"sizes must be multiples of {GROUP}, and top_k from 1 to the experts, unlike {self}"
            )

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """Each projection's outputs and inputs."""
        return {"gate_up": (2 * self.inner, self.hidden), "down": (self.hidden, self.inner)}


def check_arguments(
    spec: MoeSpec, x: torch.Tensor, logits: torch.Tensor, *projections: Projection
) -> None:
    """For kernels that take every tensor as contiguous."""
    expect("x", x, spec.dtype, x.shape[0], spec.hidden, dense=2)
    expect("logits", logits, spec.dtype, x.shape[0], spec.experts, dense=2)
    for (name, (outputs, inputs)), (blocks, scales, bias) in zip(
        spec.shapes.items(), projections, strict=True
    ):
        expect(
            f"{name}.blocks",
            blocks,
            torch.uint8,
            spec.experts,
            outputs,
            inputs // GROUP,
            GROUP // 2,
            dense=4,
        )
        expect(
            f"{name}.scales", scales, torch.uint8, spec.experts, outputs, inputs // GROUP, dense=3
        )
        expect(f"{name}.bias", bias, spec.dtype, spec.experts, outputs, dense=2)


def route(logits: torch.Tensor, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's experts and their float32 weights, both [tokens, top_k]."""
    best, experts = logits.float().sort(dim=1, descending=True, stable=True)
    return experts[:, :top_k], best[:, :top_k].softmax(1)


def _project(x: torch.Tensor, projection: Projection, expert: int) -> torch.Tensor:
    rows = max(_UNPACKED_VALUES // x.shape[1], 1)
    pieces = zip(
        projection.blocks[expert].split(rows), projection.scales[expert].split(rows), strict=True
    )
    wide = x.float()
    return torch.cat([wide @ unpack(*piece).T for piece in pieces], dim=1).add_(
        projection.bias[expert]
    )


def _reference(spec: MoeSpec, device: Device) -> Function:
    def moe(
        x: torch.Tensor, logits: torch.Tensor, gate_up: Projection, down: Projection
    ) -> torch.Tensor:
        experts, weights = route(logits, spec.top_k)
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in experts.unique().tolist():
            tokens, ranks = torch.where(experts == expert)
            both = _project(x[tokens], gate_up, expert)
            gate, up = (
                both[:, 0::2].clamp(max=spec.limit),
                both[:, 1::2].clamp(-spec.limit, spec.limit),
            )
            inner = (gate * torch.sigmoid(spec.alpha * gate) * (up + 1)).to(x.dtype)
            out[tokens] += _project(inner, down, expert) * weights[tokens, ranks, None]
        return out.to(x.dtype)

    return moe


def _sample(spec: MoeSpec, tokens: int, device: torch.device) -> tuple[Any, ...]:
    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=spec.dtype, device=device)

    def projection(outputs: int, inputs: int, gain: float) -> Projection:
        shape, middle = (
            (spec.experts, outputs, inputs // GROUP),
            127 + round(math.log2(gain / 4 / math.sqrt(inputs))),
        )
        blocks = random_weight(
            torch.empty(*shape, GROUP // 2, dtype=torch.uint8, device=device), torch.Tensor.random_
        )
        scales = random_weight(
            blocks.new_empty(shape), lambda values: values.random_(middle - 1, middle + 2)
        )
        return Projection(blocks, scales, normal(spec.experts, outputs))

    gate_up, down = spec.shapes.values()  # the first gain makes some values reach the limit
    return (
        normal(tokens, spec.hidden),
        normal(tokens, spec.experts),
        projection(*gate_up, 4),
        projection(*down, 0.2),
    )


def _awkward(spec: MoeSpec, tokens: int, device: torch.device) -> tuple[Any, ...]:
    """One expert gets most of the tokens, and some tokens' logits tie."""
    x, logits, *projections = _sample(spec, tokens, device)
    add_outliers(x)
    logits[:, -1] += 2
    logits[1::4].round_().add_(0)  # which turns -0 into 0
    return x, logits, *projections


def _cost(spec: MoeSpec, tokens: int) -> Cost:
    """The experts in use are as many as random routing gives on average."""
    weights, used = (
        3 * spec.hidden * spec.inner,
        spec.experts * (1 - (1 - spec.top_k / spec.experts) ** tokens),
    )
    moved = used * weights * (1 / 2 + 1 / GROUP) + 2 * tokens * spec.hidden * spec.dtype.itemsize
    return Cost(round(moved), 2 * tokens * spec.top_k * weights)


MXFP4_MOE = Op(
    name="mxfp4_moe",
    spec=MoeSpec,
    reference=_reference,
    reference_capturable=False,
    sample=_sample,
    awkward=_awkward,
    cost=_cost,
    weight_arguments=(2, 3),
    takes_layouts=True,
)
