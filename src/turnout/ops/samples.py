"""Helpers for making the sample arguments of ops."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Spec = TypeVar("Spec")
Sample = Callable[[Spec, int, torch.device], tuple[Any, ...]]
_PERIOD = 262_147  # a prime, so that no two rows of a weight come out alike


def random_weight(weight: torch.Tensor, draw: Callable[[torch.Tensor], object]) -> torch.Tensor:
    """Fills `weight` with one repeated stretch of random values, and returns it.

    A CPU would take seconds to draw a whole output head.
    """
    flat = weight.view(-1)
    draw(flat[:_PERIOD])
    if len(flat) > _PERIOD:
        last_period = len(flat) - len(flat) % _PERIOD
        flat[_PERIOD:last_period].view(-1, _PERIOD).copy_(flat[:_PERIOD])
        flat[last_period:] = flat[: len(flat) - last_period]
    return weight


def add_outliers(x: torch.Tensor) -> None:
    """Makes a few channels of `x` huge, as they are in trained models.

    Most tokens are spared, so that small errors still show.
    """
    x[2::3, ..., 5::61] *= 16


def with_outliers(sample: Sample[Spec]) -> Sample[Spec]:
    """Returns a sample function that adds outliers to the first argument of `sample`'s."""

    def awkward(spec: Spec, tokens: int, device: torch.device) -> tuple[Any, ...]:
        arguments = sample(spec, tokens, device)
        add_outliers(arguments[0])
        return arguments

    return awkward
