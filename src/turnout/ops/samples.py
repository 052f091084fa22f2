"""What the makers of sample arguments share."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Spec = TypeVar("Spec")
Sample = Callable[[Spec, int, torch.device], tuple[Any, ...]]
_PERIOD = 262_147  # a prime, so that no two rows of a weight come out alike


def random_weight(weight: torch.Tensor, draw: Callable[[torch.Tensor], object]) -> torch.Tensor:
    """Fill it with one stretch of draws, over and over: a CPU would take seconds to draw a whole output head."""
    flat = weight.view(-1)
    draw(flat[:_PERIOD])
    if len(flat) > _PERIOD:
        whole = len(flat) - len(flat) % _PERIOD
        flat[_PERIOD:whole].view(-1, _PERIOD).copy_(flat[:_PERIOD])
        flat[whole:] = flat[: len(flat) - whole]
    return weight


def add_outliers(x: torch.Tensor) -> None:
    """As in trained models, a few channels are huge. Most tokens are spared, so that small errors still show."""
    x[2::3, ..., 5::61] *= 16


def with_outliers(sample: Sample[Spec]) -> Sample[Spec]:
    """The sample, with outliers in its first argument."""

    def awkward(spec: Spec, tokens: int, device: torch.device) -> tuple[Any, ...]:
        arguments = sample(spec, tokens, device)
        add_outliers(arguments[0])
        return arguments

    return awkward
