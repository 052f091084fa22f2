"""The op of a mixture of MXFP4 experts: its spec, reference and samples.

`mxfp4_moe(x, logits, gate_up, down)` returns, for each token, the weighted sum of its chosen
experts' outputs.

x is [tokens, hidden] and the router's logits are [tokens, experts]. A token chooses its `top_k`
highest logits, the lower index winning a tie, and weights them by their softmax. An expert computes
down(swiglu(gate_up(x))), where the even outputs of gate_up are the gates. There may be no tokens.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch

from turnout.dispatch.op import Cost, Function, Op
from turnout.ops.launch import check_tensor
from turnout.ops.mxfp4_moe.format import GROUP, Projection, unpack
from turnout.ops.samples import add_outliers, random_weight
from turnout.platforms.device import Device

_UNPACKED_VALUES = 1 << 21  # of a weight, at one time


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


def route(logits: torch.Tensor, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each token's experts and their float32 weights, both [tokens, top_k]."""
    best, experts = logits.float().sort(dim=1, descending=True, stable=True)
    return experts[:, :top_k], best[:, :top_k].softmax(1)


def _project(x: torch.Tensor, projection: Projection, expert: int) -> torch.Tensor:
    """Returns one expert's projection of x in float32, unpacking a chunk of rows at a time."""
    chunk_rows = max(_UNPACKED_VALUES // x.shape[1], 1)
    blocks = projection.blocks[expert].split(chunk_rows)
    scales = projection.scales[expert].split(chunk_rows)
    x = x.float()
    products = [x @ unpack(*chunk).T for chunk in zip(blocks, scales, strict=True)]
    return torch.cat(products, dim=1).add_(projection.bias[expert])


def _reference(spec: MoeSpec, device: Device) -> Function:
    def moe(
        x: torch.Tensor, logits: torch.Tensor, gate_up: Projection, down: Projection
    ) -> torch.Tensor:
        experts, weights = route(logits, spec.top_k)
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in experts.unique().tolist():
            tokens, choices = torch.where(experts == expert)
            projected = _project(x[tokens], gate_up, expert)
            gate = projected[:, 0::2].clamp(max=spec.limit)
            up = projected[:, 1::2].clamp(-spec.limit, spec.limit)
            inner = (gate * torch.sigmoid(spec.alpha * gate) * (up + 1)).to(x.dtype)
            out[tokens] += _project(inner, down, expert) * weights[tokens, choices, None]
        return out.to(x.dtype)

    return moe


def _sample(spec: MoeSpec, tokens: int, device: torch.device) -> tuple[Any, ...]:
    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=spec.dtype, device=device)

    def projection(outputs: int, inputs: int, gain: float) -> Projection:
        shape = (spec.experts, outputs, inputs // GROUP)
        blocks = torch.empty(*shape, GROUP // 2, dtype=torch.uint8, device=device)
        random_weight(blocks, torch.Tensor.random_)
        scale = 127 + round(math.log2(gain / 4 / math.sqrt(inputs)))
        scales = blocks.new_empty(shape)
        random_weight(scales, lambda values: values.random_(scale - 1, scale + 2))
        return Projection(blocks, scales, normal(spec.experts, outputs))

    x = normal(tokens, spec.hidden)
    logits = normal(tokens, spec.experts)
    gate_up = projection(*spec.shapes["gate_up"], gain=4)  # so that some values reach the limit
    down = projection(*spec.shapes["down"], gain=0.2)
    return x, logits, gate_up, down


def _awkward(spec: MoeSpec, tokens: int, device: torch.device) -> tuple[Any, ...]:
    """Returns arguments in which one expert gets most of the tokens, and some logits tie."""
    x, logits, *projections = _sample(spec, tokens, device)
    add_outliers(x)
    logits[:, -1] += 2
    logits[1::4].round_().add_(0)  # which turns -0 into 0
    return x, logits, *projections


def _cost(spec: MoeSpec, tokens: int) -> Cost:
    """Returns the cost with as many experts in use as random routing gives on average."""
    weights = 3 * spec.hidden * spec.inner
    experts_used = spec.experts * (1 - (1 - spec.top_k / spec.experts) ** tokens)
    weight_bytes = experts_used * weights * (1 / 2 + 1 / GROUP)
    activation_bytes = 2 * tokens * spec.hidden * spec.dtype.itemsize
    return Cost(round(weight_bytes + activation_bytes), 2 * tokens * spec.top_k * weights)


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
