"""How ranks share out a model's dimensions.

Where a dimension does not divide, zeros pad the smaller shares. Every rank then has the same shapes, and so one plan.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from turnout.config.model import ModelConfig
from turnout.validation import listed

_ROW_MULTIPLE = 8  # values. Fast matrix products need rows that start at multiples of 16 bytes.


@dataclass(frozen=True)
class Shard:
    """Of a dimension of `size`, a rank holds [start, stop), padded to `width`."""

    size: int
    start: int
    stop: int
    width: int
    repeats: int = 1  # the dimension is this many such runs, as where one tensor holds q, k and v

    @classmethod
    def of(cls, dimension: "int | Shard") -> "Shard":
        """A plain size is held whole."""
        return (
            dimension if isinstance(dimension, Shard) else cls(dimension, 0, dimension, dimension)
        )

    def times(self, unit: int) -> "Shard":
        """From a share of heads or blocks to that of their values."""
        return Shard(self.size * unit, self.start * unit, self.stop * unit, self.width * unit)

    @property
    def runs(self) -> list[tuple[slice, slice]]:
        """Where each lies in the checkpoint's tensor, and in the rank's."""
        length, repeats = self.stop - self.start, range(self.repeats)
        starts = ((each * self.size + self.start, each * self.width) for each in repeats if length)
        return [
            (slice(there, there + length), slice(here, here + length)) for there, here in starts
        ]


Dimension = int | Shard


@dataclass(frozen=True)
class TPInfo:
    """This process's place among those that share a model."""

    rank: int = 0
    size: int = 1
    all_reduce: Callable[[torch.Tensor], torch.Tensor] = lambda part: part  # for every rank
    gather: Callable[[torch.Tensor], list[torch.Tensor]] = lambda part: [
        part
    ]  # for the first; the others get none

    def share(self, size: int, align: int = 1) -> Shard:
        start, stop = (size * rank // self.size for rank in (self.rank, self.rank + 1))
        return Shard(size, start, stop, -(-size // (self.size * align)) * align)

    def units(self, size: int) -> Shard:
        """Of an MLP or a vocabulary, which splitting must not leave unaligned."""
        return self.share(size, _ROW_MULTIPLE if self.size > 1 else 1)

    def once(self, size: int) -> Shard:
        """Of a bias that is added to partial sums: all for the first rank, and zeros for the others."""
        return Shard(size, 0, 0 if self.rank else size, size)

    def heads(self, model: ModelConfig) -> tuple[Shard, Shard]:
        """Of the query heads, and of the KV heads. Ranks that outnumber the latter hold copies of one."""
        heads, kv_heads = model.num_heads, model.num_kv_heads
        if self.size not in (sizes := valid_tp_sizes(model)):
            raise ValueError(
                f"tensor_parallel_size is {self.size}, but this model's {heads} attention heads and {kv_heads} KV "
                f"heads can be split only over {listed(sizes, 'or')} ranks"
            )
        if self.size <= kv_heads:
            return self.share(heads), self.share(kv_heads)
        copies, group = self.size // kv_heads, heads // kv_heads
        head, copy = divmod(self.rank, copies)
        own = TPInfo(copy, copies).share(group)
        queries = replace(
            own, size=heads, start=head * group + own.start, stop=head * group + own.stop
        )
        return queries, Shard(kv_heads, head, head + 1, 1)


def valid_tp_sizes(model: ModelConfig) -> list[int]:
    """Each rank needs a query head, and as many KV heads as the others."""
    counts = range(1, model.num_heads + 1)
    return [
        count
        for count in counts
        if not model.num_kv_heads % count or not count % model.num_kv_heads
    ]


def pieces(shares: list[Shard]) -> list[tuple[tuple[slice, ...], tuple[slice, ...]]]:
    """What to copy of a tensor with these dimensions, and where to."""
    corners = itertools.product(*(share.runs for share in shares))
    return [
        (tuple(there for there, _ in runs), tuple(here for _, here in runs)) for runs in corners
    ]
