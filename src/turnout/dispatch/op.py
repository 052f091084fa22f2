"""An op: what an operation computes, apart from the kernels that compute it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from turnout.platforms.device import Device

# A frozen dataclass with everything that affects an op's result or the choice of kernel.
Spec = TypeVar("Spec")
# An op bound to a spec. Its first argument has one row for each token.
Function = Callable[..., Any]


class Cost(NamedTuple):
    """The memory traffic and arithmetic that no kernel can avoid."""

    bytes: int
    flops: int = 0


@dataclass(frozen=True, kw_only=True, eq=False)
class Op(Generic[Spec]):
    """An operation, with all that the trial needs to check and time any kernel for it."""

    name: str
    spec: type[Spec]
    # Builds the plain PyTorch implementation, which runs on any device in bounded memory.
    reference: Callable[[Spec, Device], Function]
    reference_capturable: bool = True  # false if the reference reads values on the host
    # Makes realistic arguments for a number of tokens, to time kernels on.
    sample: Callable[[Spec, int, torch.device], tuple[Any, ...]]
    # Makes valid arguments that are designed to expose bugs, to check kernels on.
    awkward: Callable[[Spec, int, torch.device], tuple[Any, ...]]
    cost: Callable[[Spec, int], Cost]  # of a call on a sample
    # The positions of the large, read-only arguments. The reference takes them in any float dtype.
    weight_arguments: tuple[int, ...] = ()
    takes_layouts: bool = False  # a kernel may repack those arguments into its own layout
    # For an op that quantizes: each FP8 or int8 tensor that it returns or writes is followed by its
    # scales. This takes the spec and those scales, and returns them broadcastable to the codes.
    expand_scales: Callable[[Spec, torch.Tensor], torch.Tensor] | None = None
    # The spec fields that ask for extra steps. A kernel that lacks one is built for the spec with
    # all of them at their defaults, and `complete` adds the steps around it. The reference is
    # always completed this way.
    fusions: tuple[str, ...] = ()
    complete: Callable[[Spec, Function], Function] = lambda spec, unfused: unfused
