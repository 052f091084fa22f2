"""The sampling op: its spec, reference and samples.

`sampling(logits, settings)` returns one int32 token for each row of logits [rows, vocab_size].

After the temperature, min-p, top-k and top-p narrow the tokens in that order, each working on what
the last one left. Tokens that tie with the last one kept are kept too. The draw then falls along
the survivors in the order of their ids, so that all providers turn the same draw into the same
token.

A row with NaN, or whose highest logit is infinite, gives NO_TOKEN.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from turnout.dispatch.op import Cost, Function, Op
from turnout.ops.launch import check_tensor
from turnout.platforms.device import Device

NO_TOKEN = -1
_KINDS_WITH_FLOAT64 = ("cpu", "cuda", "rocm")  # Intel's Arc A-series and Ascend have none


@dataclass(frozen=True, kw_only=True)
class SamplingSpec:
    """The dtype and width of the logits."""

    dtype: torch.dtype
    vocab_size: int


class RowSettings(NamedTuple):
    """The sampling settings, with a value for each row. `top_k` is int32, and the rest float32."""

    temperature: torch.Tensor  # 0 takes the first of the highest logits
    top_k: torch.Tensor  # 0 keeps every token
    top_p: torch.Tensor
    min_p: torch.Tensor
    draw: torch.Tensor  # uniform in [0, 1), from the request's own random stream


def check_arguments(spec: SamplingSpec, logits: torch.Tensor, settings: RowSettings) -> int:
    """Checks the tensors for a kernel that reads by address. Returns the number of rows."""
    rows = logits.shape[0]
    check_tensor("logits", logits, spec.dtype, rows, spec.vocab_size, contiguous_dims=2)
    for name, values in zip(RowSettings._fields, settings, strict=True):
        check_tensor(name, values, torch.int32 if name == "top_k" else torch.float32, rows)
    return rows


def _reference(spec: SamplingSpec, device: Device) -> Function:
    has_float64 = device.platform.kind in _KINDS_WITH_FLOAT64

    def sampling(logits: torch.Tensor, settings: RowSettings) -> torch.Tensor:
        best, argmax = logits.max(-1)
        tokens = torch.where(best.isfinite(), argmax, NO_TOKEN).int()
        draws = settings.draw if has_float64 else settings.draw.cpu()
        filters = zip(*(column.tolist() for column in settings[:-1]), strict=True)
        has_token = (tokens != NO_TOKEN).tolist()
        for row, (temperature, top_k, top_p, min_p) in enumerate(filters):
            if temperature > 0 and has_token[row]:
                row_logits = logits[row] if has_float64 else logits[row].cpu()
                tokens[row] = _draw(
                    row_logits.double(), temperature, top_k, top_p, min_p, draws[row]
                )
        return tokens

    return sampling


def _draw(
    logits: torch.Tensor,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    draw: torch.Tensor,
) -> torch.Tensor:
    """Returns the token that `draw` falls on, after the filters, for one row of float64 logits."""
    weights = ((logits - logits.max()) / temperature).exp()
    weights *= weights >= min_p
    if 0 < top_k < len(logits):
        weights *= logits >= logits.topk(top_k).values[-1]
    if top_p < 1:
        survivors = weights.nonzero()[:, 0]
        ranked = survivors[logits[survivors].argsort(descending=True)]
        mass = weights[ranked].cumsum(0)
        last_kept = ranked[torch.searchsorted(mass, top_p * mass[-1:])]
        weights *= logits >= logits[last_kept]
    mass = weights.cumsum(0)
    return torch.searchsorted(mass, draw * mass[-1], right=True)


def _sample(spec: SamplingSpec, tokens: int, device: torch.device) -> tuple[Any, ...]:
    """Returns random logits, with Qwen3's recommended settings."""
    logits = 3 * torch.randn(tokens, spec.vocab_size, dtype=spec.dtype, device=device)
    return logits, RowSettings(
        temperature=torch.full((tokens,), 0.7, device=device),
        top_k=torch.full((tokens,), 20, dtype=torch.int32, device=device),
        top_p=torch.full((tokens,), 0.8, device=device),
        min_p=torch.zeros(tokens, device=device),
        draw=torch.rand(tokens, device=device),
    )


def _awkward(spec: SamplingSpec, tokens: int, device: torch.device) -> tuple[Any, ...]:
    """Returns arguments that use every filter, on a few likely tokens.

    Their logits and the draws are fixed, so that no draw is near a boundary at which rounding
    would decide.
    """

    def cycled(values: list[Any]) -> torch.Tensor:
        indices = torch.arange(tokens, device=device) % len(values)
        return torch.tensor(values, device=device)[indices]

    logits = torch.randn(tokens, spec.vocab_size, dtype=spec.dtype, device=device) - 60
    logits[1::2, ::3] = -torch.inf
    # Each peak falls at random within its own stretch of the vocabulary.
    peaks = logits.new_tensor([2, 0.5, 3, 1, 2.5, 0, 3, 2.5])[: spec.vocab_size]
    stretch = spec.vocab_size // len(peaks)
    peak_ids = torch.randint(stretch, (tokens, len(peaks)), device=device)
    peak_ids += stretch * torch.arange(len(peaks), device=device)
    peak_ids[::2, -1] = spec.vocab_size - 1
    logits.scatter_(1, peak_ids, peaks.expand(tokens, -1))

    return logits, RowSettings(
        temperature=cycled([0.7, 0, 1, 2, 1.3, 1]),
        top_k=cycled([3, 0, 0, 5, 0, 20]).int(),
        top_p=cycled([0.8, 1, 1, 1, 0.7, 1]),
        min_p=cycled([0, 0, 0, 0, 0, 0.5]),
        draw=cycled([0.63, 0.03, 0.21, 0.97, 0.44, 0.8, 0.35]),
    )


def _cost(spec: SamplingSpec, tokens: int) -> Cost:
    return Cost(tokens * spec.vocab_size * spec.dtype.itemsize)


SAMPLING = Op(
    name="sampling",
    spec=SamplingSpec,
    reference=_reference,
    reference_capturable=False,
    sample=_sample,
    awkward=_awkward,
    cost=_cost,
)
