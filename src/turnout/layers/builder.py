"""Where a model gets its ops and its weights from.

A model is constructed twice. The first time, on the meta device, only lists what it needs, so the plan is made and
the checkpoint is checked before any memory is taken. The second time it gets the planned kernels and real tensors.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from turnout.dispatch.candidates import OpUse
from turnout.dispatch.op import Function, Op
from turnout.layers.sharding import Dimension, Shard, TPInfo, pieces


class Param(NamedTuple):
    """Where one tensor of the checkpoint goes."""

    shape: tuple[int, ...]  # in the checkpoint
    destination: torch.Tensor  # this rank's share, with its padding
    pieces: list[
        tuple[tuple[slice, ...], tuple[slice, ...]]
    ]  # to copy: where each is there, and here


class Repackable(NamedTuple):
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
    tp: TPInfo = field(default_factory=TPInfo)
    weight_dtype: torch.dtype | None = (
        None  # of linear layers and embeddings; None if it is the dtype
    )
    op_uses: list[OpUse] = field(default_factory=list)
    params: dict[str, Param] = field(default_factory=dict)
    repackable: list[Repackable] = field(default_factory=list)
    _bound: dict[tuple[Op[Any], Any], Function] = field(default_factory=dict)

    def op(
        self, op: Op[Any], spec: Any, role: str, captured: bool = False, per_sequence: bool = False
    ) -> Function:
        self.op_uses.append(OpUse(op, spec, role, captured, per_sequence))
        if self.bind and (op, spec) not in self._bound:
            self._bound[op, spec] = self.bind(op, spec)
        return self._bound.get((op, spec), _unplanned)

    def weight(
        self, name: str, *shape: Dimension, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        return self.stacked({name: shape}, dtype)

    def stacked(
        self, shapes: Mapping[str, Sequence[Dimension]], dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """One tensor, still to be filled, that holds this rank's share of each named tensor, one below the other."""
        shares = {name: list(map(Shard.of, shape)) for name, shape in shapes.items()}
        sizes = [[each.repeats * each.width for each in own] for own in shares.values()]
        padded = any(each.stop - each.start < each.width for own in shares.values() for each in own)
        rows, allocate = [size[0] for size in sizes], torch.zeros if padded else torch.empty
        whole = allocate(sum(rows), *sizes[0][1:], dtype=dtype or self.dtype, device=self.device)
        for (name, own), place in zip(shares.items(), whole.split(rows), strict=True):
            self.params[name] = Param(
                tuple(each.repeats * each.size for each in own), place, pieces(own)
            )
        return whole

    @property
    def weight_bytes(self) -> int:
        return sum(slot.destination.nbytes for slot in self.params.values())


def _unplanned(*arguments: Any) -> Any:
    raise RuntimeError("this model was built only to list its needs")
