"""Fills a rank's shard of one projection of all experts, a run of experts at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from turnout.layers.moe.stored import StoredProjection
from turnout.layers.quantization.dummy import WEIGHT_DEVIATION
from turnout.layers.quantization.param import QuantizedParam
from turnout.layers.quantization.scheme import Scheme
from turnout.layers.sharding import Shard, slice_copies
from turnout.layers.stored import Expected, StoredModule, expect_floats
from turnout.ops.moe.format import ExpertWeights

# The weights that are converted at one time. A conversion is a few dozen PyTorch calls, which for
# one small expert would take longer than copying it.
_RUN_VALUES = 1 << 25


@dataclass(frozen=True, kw_only=True)
class ExpertsParam:
    """Tells the loader which tensors one projection of a layer's experts has, and converts them."""

    projection: StoredProjection
    scheme: Scheme | None  # None for weights that stay in 16 or 32 bits
    output_shard: Shard
    input_shard: Shard
    destination: ExpertWeights
    rows: slice  # of the destination, which may merge the gate and up projections
    group_size: int | None  # the destination's

    @property
    def module(self) -> str:
        return self.projection.module

    @property  # not cached, as there may be thousands
    def tensors(self) -> Mapping[str, Expected]:
        return self.projection.tensors(self._one_expert)

    @property
    def nbytes(self) -> int:
        if self.scheme is None:
            return self.destination.weight[:, self.rows].nbytes
        return self._quantized(self.scheme, range(self.projection.num_experts)).nbytes

    @property
    def device(self) -> torch.device:
        return self.destination.weight.device

    def load(self, stored: StoredModule) -> None:
        for experts in self._runs():
            try:
                self._load(stored, experts)
            except ValueError:
                # The error names the run's first expert. Read alone, the damaged one names itself.
                for expert in experts:
                    self._load(stored, range(expert, expert + 1))
                raise

    def fill_randomly(self, generator_for: Callable[[slice], torch.Generator]) -> None:
        # One of the two shards starts at 0 on every rank, and the other tells the ranks apart.
        first = self.output_shard.start + self.input_shard.start
        generator = generator_for(slice(first, None))
        for experts in self._runs():
            if self.scheme:
                self._quantized(self.scheme, experts).fill_randomly(lambda rows: generator)
                continue
            for _, destination in self._dense_copies(experts):
                destination.normal_(std=WEIGHT_DEVIATION, generator=generator)

    @cached_property
    def _one_expert(self) -> dict[str, Expected]:
        """The tensors of one expert's projection, as if it were a linear layer."""
        shape = (self.output_shard.stored_size, self.input_shard.stored_size)
        return self.scheme.tensors(*shape) if self.scheme else {"weight": expect_floats(shape)}

    def _runs(self) -> Iterator[range]:
        """Yields the runs of experts that are converted together."""
        experts = range(self.projection.num_experts)
        values_per_expert = self.output_shard.stored_size * self.input_shard.stored_size
        step = max(_RUN_VALUES // values_per_expert, 1)
        for start in experts[::step]:
            yield experts[start : start + step]

    def _load(self, stored: StoredModule, experts: range) -> None:
        stack = self.projection.select(stored, self._one_expert, experts)
        if self.scheme:
            self._quantized(self.scheme, experts).load(stack)
            return
        for source, destination in self._dense_copies(experts):
            destination.copy_(stack.read("weight", source))

    def _quantized(self, scheme: Scheme, experts: range) -> QuantizedParam:
        """Returns the param that fills a run of experts as if they were one linear layer."""
        run = self.destination.quantized(slice(experts.start, experts.stop))
        return QuantizedParam(
            self.module,
            scheme,
            self.output_shard,
            self.input_shard,
            run.rows(self.rows),
            self.group_size,
        )

    def _dense_copies(self, experts: range) -> Iterator[tuple[tuple[slice, ...], torch.Tensor]]:
        """Zeroes any padding of a run of experts, and yields each stored part with its place."""
        shards = (self.output_shard, self.input_shard)
        weight = self.destination.weight[experts.start : experts.stop, self.rows]
        if any(shard.length < shard.padded_size for shard in shards):
            weight.zero_()
        for source, (rows, columns) in slice_copies(shards):
            yield source, weight[:, rows, columns]
