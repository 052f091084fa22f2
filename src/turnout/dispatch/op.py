"""An operation: what it computes, apart from who computes it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from turnout.platforms.device import Device

Spec = TypeVar(
    "Spec"
)  # a frozen dataclass with everything that affects an op's result or the choice of kernel
Function = Callable[
    ..., Any
]  # an op bound to a spec; its first argument has one row for each token


class Cost(NamedTuple):
    """The least that any kernel must move and compute."""

    bytes: int
    flops: int = 0


@dataclass(frozen=True, kw_only=True, eq=False)
class Op(Generic[Spec]):
    name: str
    spec: type[Spec]
    reference: Callable[
        [Spec, Device], Function
    ]  # plain PyTorch, for any device, in bounded memory
    reference_capturable: bool = True  # false if it reads values on the host
    sample: Callable[
        [Spec, int, torch.device], tuple[Any, ...]
    ]  # realistic arguments for a number of tokens
    awkward: Callable[
        [Spec, int, torch.device], tuple[Any, ...]
    ]  # valid ones that are made to expose faults
    cost: Callable[[Spec, int], Cost]  # of a call on a sample
    weight_arguments: tuple[
        int, ...
    ] = ()  # large and only read; the reference takes them in any float dtype
    takes_layouts: bool = False  # a kernel may hold those in a layout of its own
    # Spec fields that ask for extra steps. A kernel that lacks one is built for the spec with all of them at
    # their defaults, and `complete` adds the steps around it. The reference is always completed this way.
    fusions: tuple[str, ...] = ()
    complete: Callable[[Spec, Function], Function] = lambda spec, plain: plain
