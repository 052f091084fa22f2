"""Compares two models' logits for the same tokens, over the whole vocabulary."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


class Divergence:
    """Collects a few numbers for each predicted token, and summarises them."""

    def __init__(self) -> None:
        self._batches: list[NDArray[np.float32]] = []

    def add(self, logits_a: torch.Tensor, logits_b: torch.Tensor, token_ids: list[int]) -> None:
        """Records rows of both sides' logits, and the tokens that came next in the text."""
        logprobs_a = logits_a.log_softmax(-1, dtype=torch.float32)
        logprobs_b = logits_b.log_softmax(-1, dtype=torch.float32)
        targets = torch.tensor(token_ids, device=logits_a.device)[:, None]
        kl = (logprobs_a.exp() * (logprobs_a - logprobs_b)).sum(-1)
        agrees = logits_a.argmax(-1) == logits_b.argmax(-1)
        loss_a = -logprobs_a.gather(1, targets)[:, 0]
        loss_b = -logprobs_b.gather(1, targets)[:, 0]
        self._batches.append(torch.stack([kl, agrees.float(), loss_a, loss_b]).cpu().numpy())

    def summary(self) -> dict[str, Any]:
        """Returns KL(A ‖ B) in nats, the top-1 agreement and the perplexities, as JSON values."""
        kl, agrees, loss_a, loss_b = np.concatenate(self._batches, axis=1, dtype=np.float64)
        return {
            # Rounding can take a divergence of nearly nothing below zero.
            "kl_divergence": max(float(kl.mean()), 0.0),
            "kl_divergence_p99": max(float(np.quantile(kl, 0.99)), 0.0),
            "top1_agreement": float(agrees.mean()),
            "perplexity": {"a": _perplexity(loss_a), "b": _perplexity(loss_b)},
        }


def _perplexity(losses: NDArray[np.float64]) -> float:
    max_exponent = 700  # JSON has no infinity
    return math.exp(min(losses.mean(), max_exponent))
