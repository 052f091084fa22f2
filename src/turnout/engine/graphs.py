"""Decode steps as captured graphs, one for each of a few batch sizes."""

import bisect
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from turnout.dispatch.device import Device, Graph
from turnout.engine.step import Step
from turnout.models.batch import Batch, GroupBatch
from turnout.ops.attention.op import PagedSequences

LARGEST = 512  # beyond this a step takes long enough to hide its launches


def graph_sizes(max_seqs: int) -> list[int]:
    largest = min(max_seqs, LARGEST)
    return [*(size for size in (1, 2, 4, *range(8, 128, 8), *range(128, LARGEST, 16)) if size < largest), largest]


class DecodeGraphs:
    """A graph reads its inputs from fixed buffers. Padding rows have no keys and write none."""

    def __init__(
        self,
        forward: Callable[[Batch], torch.Tensor],
        device: Device,
        sizes: list[int],
        axes: int,
        groups: int,
        table_width: int,
        progress: Callable[[float], None],
    ) -> None:
        self.device, self.sizes, self._axes = device, sizes, axes
        # One row each for token ids and lengths, then positions and slots, so that one copy brings them all.
        self._padding = np.array([0] * (2 + axes) + [-1] * groups, np.int32)[:, None]
        aligned = -(-sizes[-1] // 4) * 4  # rows start at multiples of 16 bytes
        self._inputs = torch.tensor(self._padding, device=device.torch).repeat(1, aligned)
        self._tables = self._inputs.new_zeros(groups, sizes[-1], table_width)
        self._cu_seqlens = torch.arange(sizes[-1] + 1, dtype=torch.int32, device=device.torch)
        self._graphs: dict[int, Graph] = {}
        self._hidden: dict[int, torch.Tensor] = {}
        for size in reversed(sizes):  # the smaller ones fit in the memory that the largest took
            self._graphs[size] = device.capture(partial(self._run, forward, size), share=self._graphs.get(sizes[-1]))
            progress(len(self._graphs) / len(sizes))

    def takes(self, step: Step) -> bool:
        return not step.prefill and not step.spans and len(step.token_ids) <= self.sizes[-1]

    def __call__(self, step: Step) -> torch.Tensor:
        assert step.decode
        count, tables = len(step.token_ids), step.decode.block_tables
        size = self.sizes[bisect.bisect_left(self.sizes, count)]
        inputs = self._padding.repeat(self._inputs.shape[1], axis=1)
        inputs[:, :count] = np.vstack([step.token_ids, step.decode.seq_lens, step.positions, step.slot_mapping])
        given = self.device.upload(dict(inputs=inputs, tables=tables))
        self._inputs.copy_(given["inputs"])
        self._tables[:, :count, : tables.shape[2]] = given["tables"]
        self._graphs[size].replay()
        return self._hidden[size][:count]

    def _run(self, forward: Callable[[Batch], torch.Tensor], size: int) -> None:
        token_ids, seq_lens, *slots = (row for row in self._inputs[:, :size])
        groups = [
            GroupBatch(slot_mapping, PagedSequences(table[:size], seq_lens, self._cu_seqlens[: size + 1]), None)
            for slot_mapping, table in zip(slots[self._axes :], self._tables, strict=True)
        ]
        self._hidden[size] = forward(Batch(token_ids, self._inputs[2 : 2 + self._axes, :size].squeeze(0), groups))
