"""How tensor parallelism splits a model's dimensions over the ranks.

Where a dimension does not divide evenly, zeros pad the smaller shards. Every rank then has the same
shapes, so one plan serves them all.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from turnout.config.model import ModelConfig
from turnout.validation import listed

# In elements. Fast matrix products need rows that start at multiples of 16 bytes.
_ROW_ALIGNMENT = 8
# Quantized kernels are fastest on multiples of the first, and fast on multiples of the second.
_FASTEST_GROUP_SIZE = 128
_MIN_GROUP_SIZE = 32
_MAX_GROWTH = 1.125  # that padding to whole groups may cause


@dataclass(frozen=True)
class Shard:
    """The part [start, stop) that one rank holds of a dimension of `full_size`."""

    full_size: int
    start: int
    stop: int
    padded_size: int  # what the rank allocates, which is the same on every rank
    # The checkpoint's dimension is a run of `width * full_size` elements for each of these widths,
    # and each run is sharded by itself. There are three where one stored tensor holds q, k and v.
    run_widths: tuple[int, ...] = (1,)
    # Every rank's `start` is a multiple of this. It is 0 if they are all 0.
    unit: int = 0

    @classmethod
    def of(cls, dimension: "int | Shard") -> "Shard":
        """Returns a dimension as a shard. Every rank holds the whole of a plain size."""
        if isinstance(dimension, Shard):
            return dimension
        return cls(full_size=dimension, start=0, stop=dimension, padded_size=dimension)

    @property
    def length(self) -> int:
        """The size without the padding."""
        return self.stop - self.start

    @property
    def stored_size(self) -> int:
        """The size of the checkpoint's dimension."""
        return sum(self.run_widths) * self.full_size

    @property
    def local_size(self) -> int:
        """The size of the rank's dimension, with the padding."""
        return sum(self.run_widths) * self.padded_size

    def times(self, unit: int) -> "Shard":
        """Converts a shard of heads or blocks, each of `unit` elements, to a shard of elements."""
        return Shard(
            full_size=self.full_size * unit,
            start=self.start * unit,
            stop=self.stop * unit,
            padded_size=self.padded_size * unit,
            unit=self.unit * unit,
        )

    def aligned(self) -> "Shard":
        """Returns the shard with the padding that fast matrix products need."""
        padded_size = math.ceil(self.padded_size / _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        return replace(self, padded_size=padded_size)

    def in_runs(self, *widths: int) -> "Shard":
        """Converts a shard of heads to one of several runs, in which a head has these widths."""
        return replace(self, run_widths=widths)

    @property
    def runs(self) -> list["Shard"]:
        """This rank's shard of each run, in elements."""
        return [self.times(width) for width in self.run_widths]


# One dimension of a weight: a plain size is replicated on every rank, and a Shard is split.
Dimension = int | Shard


class HeadShards(NamedTuple):
    """One rank's attention heads."""

    query: Shard
    kv: Shard


@dataclass(frozen=True)
class TPInfo:
    """This process's rank in the tensor-parallel group, and the collectives that layers call."""

    rank: int = 0
    size: int = 1
    # Returns the sum over all ranks.
    all_reduce: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor
    # Returns every rank's tensor on rank 0, and an empty list on the others.
    gather: Callable[[torch.Tensor], list[torch.Tensor]] = lambda tensor: [tensor]

    def shard(self, size: int, align: int = 1) -> Shard:
        """Returns this rank's shard of a dimension, padded to a multiple of `align`."""
        return Shard(
            full_size=size,
            start=size * self.rank // self.size,
            stop=size * (self.rank + 1) // self.size,
            padded_size=math.ceil(size / (self.size * align)) * align,
            unit=math.gcd(*(size * rank // self.size for rank in range(self.size))),
        )

    def shard_in_groups(self, size: int, group_size: int) -> Shard:
        """Returns this rank's shard of a dimension whose quantization groups should stay whole.

        Groups are halved if there are so few that the ranks' shards would be mostly uneven.
        """
        unit = math.lcm(group_size, _FASTEST_GROUP_SIZE)
        while unit > _MIN_GROUP_SIZE and unit % 4 == 0:
            if math.ceil(size / (unit * self.size)) * unit * self.size <= size * _MAX_GROWTH:
                break
            unit //= 2
        shard = self.shard(math.ceil(size / unit)).times(unit)
        return replace(shard, full_size=size, stop=min(shard.stop, size))

    def aligned_shard(self, size: int) -> Shard:
        """Returns this rank's shard of an MLP or a vocabulary, padded for fast matrix products."""
        return self.shard(size, align=_ROW_ALIGNMENT if self.size > 1 else 1)

    def on_first_rank(self, size: int) -> Shard:
        """Returns the whole dimension on rank 0, and only padding on the others.

        A bias that is sharded like this counts once in an all-reduce of partial sums.
        """
        return Shard(full_size=size, start=0, stop=size if self.rank == 0 else 0, padded_size=size)

    def heads(self, config: ModelConfig) -> HeadShards:
        """Returns this rank's query and KV heads. Raises ValueError if they cannot be split."""
        num_heads = config.num_heads
        num_kv_heads = config.num_kv_heads
        valid_sizes = valid_tp_sizes(config)
        if self.size not in valid_sizes:
            raise ValueError(
                f"tensor_parallel_size is {self.size}, but this model's {num_heads} attention "
                f"heads and {num_kv_heads} KV heads can be split only over "
                f"{listed(valid_sizes, 'or')} ranks"
            )
        if self.size <= num_kv_heads:
            return HeadShards(query=self.shard(num_heads), kv=self.shard(num_kv_heads))

        # There are more ranks than KV heads. Each KV head is replicated on several ranks, and
        # those ranks split the query heads that attend to it.
        num_replicas = self.size // num_kv_heads
        kv_head, replica = divmod(self.rank, num_replicas)
        queries_per_kv_head = num_heads // num_kv_heads
        first_query_head = kv_head * queries_per_kv_head
        within_group = TPInfo(rank=replica, size=num_replicas).shard(queries_per_kv_head)
        query = Shard(
            full_size=num_heads,
            start=first_query_head + within_group.start,
            stop=first_query_head + within_group.stop,
            padded_size=within_group.padded_size,
            unit=math.gcd(queries_per_kv_head, within_group.unit),
        )
        kv = Shard(full_size=num_kv_heads, start=kv_head, stop=kv_head + 1, padded_size=1, unit=1)
        return HeadShards(query, kv)


def valid_tp_sizes(config: ModelConfig) -> list[int]:
    """Returns the tensor-parallel sizes that a model can run at.

    Each rank needs a query head, and as many KV heads as every other rank.
    """
    return [
        tp_size
        for tp_size in range(1, config.num_heads + 1)
        if config.num_kv_heads % tp_size == 0 or tp_size % config.num_kv_heads == 0
    ]


class SliceCopy(NamedTuple):
    """One copy that loads a shard: `rank_tensor[destination] = checkpoint_tensor[source]`."""

    source: tuple[slice, ...]
    destination: tuple[slice, ...]


def slice_copies(shards: Sequence[Shard]) -> list[SliceCopy]:
    """Returns the copies that load a tensor whose dimensions are sharded like this."""
    if any(shard.length == 0 for shard in shards):
        return []
    copies = []
    for runs in itertools.product(*map(_run_slices, shards)):
        source = tuple(source for source, _ in runs)
        destination = tuple(destination for _, destination in runs)
        copies.append(SliceCopy(source, destination))
    return copies


def _run_slices(shard: Shard) -> Iterator[tuple[slice, slice]]:
    """Yields where this rank's part of each run lies in the checkpoint, and on the rank."""
    stored_start = 0
    local_start = 0
    for run in shard.runs:
        source = slice(stored_start + run.start, stored_start + run.stop)
        yield source, slice(local_start, local_start + run.length)
        stored_start += run.full_size
        local_start += run.padded_size
