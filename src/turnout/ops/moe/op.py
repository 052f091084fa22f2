"""The op of a mixture of experts: its reference and samples. `spec.py` has its spec.

`moe(x, logits, gate_up, down, shared=None)` returns, for each token, the weighted sum of its chosen
experts' outputs.

x is [tokens, hidden] and the router's logits are [tokens, experts]. A token chooses its `top_k`
highest logits, the lower index winning a tie, and weights them by their softmax. An expert computes
down(activation(gate_up(x))), whose projections are `ExpertWeights`. There may be no tokens.

With a shared expert, `shared` [tokens, hidden] is that expert's output and the logits have
`num_logits` columns. `shared` is added to the sum, times the sigmoid of column `experts`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from turnout.dispatch.op import Cost, Function, Op
from turnout.ops.moe.format import ExpertWeights, dequantize
from turnout.ops.moe.spec import ExpertsSpec, ProjectionName, empty_weights
from turnout.ops.quantized_linear.op import draw_codes, draw_scales
from turnout.ops.samples import add_outliers, random_weight
from turnout.ops.w8a8_linear.op import BLOCK_ROWS
from turnout.platforms.device import Device

# Of a weight, at one time. A CPU is fastest while they fit its cache.
_DEQUANTIZED_VALUES = 1 << 22
_MXFP4_DEVIATION = 4  # about that of random codes, as a power of two
_MXFP4_SCALE_BIAS = 127


def route(
    logits: torch.Tensor, top_k: int, renormalize: bool = True
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each token's experts and their float32 weights, both [tokens, top_k]."""
    best, experts = logits.float().sort(dim=1, descending=True, stable=True)
    competing = best[:, :top_k] if renormalize else best
    return experts[:, :top_k], competing.softmax(1)[:, :top_k]


def _project(
    spec: ExpertsSpec, x: torch.Tensor, weights: ExpertWeights, expert: int
) -> torch.Tensor:
    """Returns one expert's projection of x in float32, dequantizing a chunk of rows at a time."""
    x = x.float()
    chunk_rows = max(_DEQUANTIZED_VALUES // x.shape[1], 1)
    products = []
    for start in range(0, weights.weight.shape[1], chunk_rows):
        rows = slice(start, start + chunk_rows)
        products.append(x @ dequantize(weights, spec.weight_type, spec.group_size, expert, rows).T)
    out = torch.cat(products, dim=1)
    return out if weights.bias is None else out.add_(weights.bias[expert])


def _activate(spec: ExpertsSpec, projected: torch.Tensor) -> torch.Tensor:
    if spec.interleaved:
        gate = projected[:, 0::2]
        up = projected[:, 1::2]
    else:
        gate, up = projected.chunk(2, dim=1)
    if spec.activation == "swiglu":
        return torch.nn.functional.silu(gate) * up
    assert spec.limit is not None and spec.alpha is not None
    gate = gate.clamp(max=spec.limit)
    up = up.clamp(-spec.limit, spec.limit)
    return gate * torch.sigmoid(spec.alpha * gate) * (up + 1)


def run_experts(
    spec: ExpertsSpec,
    x: torch.Tensor,
    logits: torch.Tensor,
    gate_up: ExpertWeights,
    down: ExpertWeights,
    shared: torch.Tensor | None,
    round_inner: Callable[[torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """Computes the op in float32, except that `round_inner` rounds the down projection's input."""
    experts, weights = route(logits[:, : spec.experts], spec.top_k, spec.renormalize)
    sorted_pairs = experts.flatten().argsort(stable=True)
    counts = experts.flatten().bincount(minlength=spec.experts).tolist()
    tokens_by_expert = (sorted_pairs // spec.top_k).split(counts)
    weights_by_expert = weights.take(sorted_pairs)[:, None].split(counts)

    out = torch.zeros_like(x, dtype=torch.float32)
    if shared is not None:
        out += logits[:, spec.experts, None].float().sigmoid() * shared.float()
    for expert, tokens in enumerate(tokens_by_expert):
        if counts[expert]:
            inner = round_inner(_activate(spec, _project(spec, x[tokens], gate_up, expert)))
            out[tokens] += _project(spec, inner, down, expert) * weights_by_expert[expert]
    return out


def _reference(spec: ExpertsSpec, device: Device) -> Function:
    def moe(
        x: torch.Tensor,
        logits: torch.Tensor,
        gate_up: ExpertWeights,
        down: ExpertWeights,
        shared: torch.Tensor | None = None,
    ) -> torch.Tensor:
        out = run_experts(spec, x, logits, gate_up, down, shared, lambda inner: inner.to(x.dtype))
        return out.to(x.dtype)

    return moe


def _sample_weights(
    spec: ExpertsSpec, name: ProjectionName, gain: float, device: torch.device
) -> ExpertWeights:
    """Returns a random projection that multiplies its input's deviation by about `gain`."""
    weights = empty_weights(spec, name, device)
    outputs, inputs = spec.shapes[name]
    deviation = gain / math.sqrt(inputs)
    if weights.scales is None:
        random_weight(weights.weight, lambda values: values.normal_(0, deviation))
    elif spec.weight_type == "mxfp4":
        scale = _MXFP4_SCALE_BIAS + round(math.log2(deviation / _MXFP4_DEVIATION))
        random_weight(weights.weight, torch.Tensor.random_)
        random_weight(weights.scales, lambda values: values.random_(scale - 1, scale + 2))
    else:
        assert spec.weight_type is not None
        quantized = weights.quantized(slice(None))
        draw_codes(quantized, spec.weight_type)
        draw_scales(quantized, spec.weight_type, deviation)
        if spec.block_scales:
            by_block = weights.scales[..., ::BLOCK_ROWS]
            weights.scales.copy_(by_block.repeat_interleave(BLOCK_ROWS, dim=2)[..., :outputs])
    if weights.bias is not None:
        weights.bias.normal_()
    return weights


def _sample(spec: ExpertsSpec, tokens: int, device: torch.device) -> tuple[Any, ...]:
    x = torch.randn(tokens, spec.hidden, dtype=spec.dtype, device=device)
    logits = x.new_empty(tokens, spec.num_logits).normal_()
    gate_up = _sample_weights(spec, "gate_up", 4, device)  # so that some values reach a limit
    down = _sample_weights(spec, "down", 0.2, device)
    shared = torch.randn_like(x) if spec.shared_expert else None
    return x, logits, gate_up, down, shared


def _awkward(spec: ExpertsSpec, tokens: int, device: torch.device) -> tuple[Any, ...]:
    """Returns arguments in which one expert gets most of the tokens, and some logits tie."""
    x, logits, *others = _sample(spec, tokens, device)
    add_outliers(x)
    logits[:, spec.experts - 1] += 2
    logits[1::4].round_().add_(0)  # which turns -0 into 0
    return x, logits, *others


def _cost(spec: ExpertsSpec, tokens: int) -> Cost:
    """Returns the cost with as many experts in use as random routing gives on average."""
    weight_bytes = 0
    for forms in spec.tensors.values():
        for field, form in forms.items():
            is_repeated = field == "scales" and spec.block_scales
            size = math.prod(form.shape) * form.dtype.itemsize
            weight_bytes += size // BLOCK_ROWS if is_repeated else size
    fraction_used = 1 - (1 - spec.top_k / spec.experts) ** tokens
    activation_bytes = (2 + spec.shared_expert) * tokens * spec.hidden * spec.dtype.itemsize
    flops = 6 * tokens * spec.top_k * spec.hidden * spec.inner
    return Cost(round(fraction_used * weight_bytes + activation_bytes), flops)


MOE = Op(
    name="moe",
    spec=ExpertsSpec,
    reference=_reference,
    reference_capturable=False,
    sample=_sample,
    awkward=_awkward,
    cost=_cost,
    weight_arguments=(2, 3),
    takes_layouts=True,
)
