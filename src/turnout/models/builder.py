"""Where a model gets its ops and its weights from.

A model is constructed twice. The first time, on the meta device, only lists what it needs, so the plan is made and
the checkpoint is checked before any memory is taken. The second time it gets the planned kernels and real tensors.
"""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from turnout.dispatch.contest import Need
from turnout.dispatch.op import Function, Op


class Split(enum.Enum):
    """The dimension of a weight [outputs, inputs] that ranks share out."""

    NONE = None
    OUTPUTS = 0
    INPUTS = 1


@dataclass(frozen=True)
class Ranks:
    """This process's place among those that share a model."""

    rank: int = 0
    count: int = 1
    sum: Callable[[torch.Tensor], torch.Tensor] = lambda partial: partial

    def share(self, size: int) -> slice:
        if size % self.count:
            raise ValueError(f"a size of {size} cannot be split over {self.count} ranks")
        return slice(size // self.count * self.rank, size // self.count * (self.rank + 1))


class Slot(NamedTuple):
    """Where one tensor of the checkpoint goes."""

    shape: tuple[int, ...]  # in the checkpoint
    part: tuple[slice, ...]  # that this rank holds
    destination: torch.Tensor


class Arrangeable(NamedTuple):
    """Weights that go into their kernel's layout once they are filled."""

    op: Op[Any]
    spec: Any
    weights: dict[str, Any]  # by name. The layer holds this dict, so that they can be replaced.


@dataclass
class Builder:
    dtype: torch.dtype
    block_size: int
    device: torch.device = field(default_factory=lambda: torch.device("meta"))
    bind: Callable[[Op[Any], Any], Function] | None = None  # None while needs are only listed
    ranks: Ranks = field(default_factory=Ranks)
    weight_dtype: torch.dtype | None = None  # of linear layers and embeddings; None if it is the dtype
    needs: list[Need] = field(default_factory=list)
    slots: dict[str, Slot] = field(default_factory=dict)
    arrangeable: list[Arrangeable] = field(default_factory=list)
    _bound: dict[tuple[Op[Any], Any], Function] = field(default_factory=dict)

    def op(self, op: Op[Any], spec: Any, role: str, captured: bool = False, per_sequence: bool = False) -> Function:
        self.needs.append(Need(op, spec, role, captured, per_sequence))
        if self.bind and (op, spec) not in self._bound:
            self._bound[op, spec] = self.bind(op, spec)
        return self._bound.get((op, spec), _unplanned)

    def weight(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self.stacked({name: shape}, dtype=dtype)

    def stacked(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        split: Split = Split.NONE,
        dtype: torch.dtype | None = None,
        align: int = 1,
    ) -> torch.Tensor:
        """One tensor, still to be filled, that holds this rank's part of each named tensor, one below the other.

        Along `split`, zeros pad each part to a multiple of `align`.
        """
        parts = {name: [slice(0, size) for size in shape] for name, shape in shapes.items()}
        if split.value is not None:
            for name, part in parts.items():
                part[split.value] = self.ranks.share(shapes[name][split.value])
        sizes = [[each.stop - each.start for each in part] for part in parts.values()]
        padded = [[n + (-n % align if axis == split.value else 0) for axis, n in enumerate(size)] for size in sizes]
        rows, allocate = [size[0] for size in padded], torch.empty if padded == sizes else torch.zeros
        whole = allocate(sum(rows), *padded[0][1:], dtype=dtype or self.dtype, device=self.device)
        for name, size, place in zip(shapes, sizes, whole.split(rows), strict=True):
            self.slots[name] = Slot(shapes[name], tuple(parts[name]), place[tuple(map(slice, size))])
        return whole

    @property
    def weight_bytes(self) -> int:
        return sum(slot.destination.nbytes for slot in self.slots.values())


def _unplanned(*arguments: Any) -> Any:
    raise RuntimeError("this model was built only to list its needs")
