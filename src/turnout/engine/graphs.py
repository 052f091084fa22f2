"""Small steps as captured graphs, one for each of a few sizes. A step is padded to the next size up."""

import bisect
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from turnout.dispatch.candidates import MAX_GRAPH_TOKENS
from turnout.engine.inputs import Step
from turnout.layers.batch import AttentionMetadata, Batch, MediaFeatures
from turnout.ops.attention.op import PagedSequences
from turnout.platforms.device import Device, Graph
from turnout.platforms.platform import Platform

_MAX_DECODES = 512  # beyond this a step takes long enough to hide its launches
_PROMPTS = 14  # in a mixed step. Attention takes the rows before and after them as two more sequences, of padding.


class Dimensions(NamedTuple):
    axes: int
    groups: int
    table_width: int
    max_seqs: int

    def block_tables(self, device: Device) -> torch.Tensor:
        """For all the graphs: the decodes', and then the prompts'."""
        rows = min(self.max_seqs, MAX_GRAPH_TOKENS) + _PROMPTS + 2
        return torch.zeros(
            self.groups, rows, self.table_width, dtype=torch.int32, device=device.torch
        )


def decode_sizes(max_seqs: int, platform: Platform) -> list[int]:
    """On a CPU, padding costs as much as real rows do."""
    small = (
        (1, 2, 4, *range(8, 128, 8))
        if platform.asynchronous
        else (*range(1, 16), *range(16, 128, 4))
    )
    return _up_to(min(max_seqs, _MAX_DECODES), *small, *range(128, _MAX_DECODES, 16))


def mixed_sizes(step_tokens: int, platform: Platform) -> list[int]:
    """The graphs' memory lies idle during a large step, so they take an eighth of its tokens at most."""
    largest = min(max(step_tokens // 8, 16), step_tokens, MAX_GRAPH_TOKENS)
    return (
        _up_to(largest, 16, *range(32, 128, 32), *range(128, MAX_GRAPH_TOKENS, 64))
        if platform.asynchronous
        else []
    )


def _up_to(largest: int, *sizes: int) -> list[int]:
    return [*(size for size in sizes if size < largest), largest]


class Graphs:
    """For steps of decodes alone, or for `mixed` ones, with prompts. They read their inputs from fixed buffers.

    Padding rows have no keys and write none.
    """

    def __init__(
        self,
        device: Device,
        sizes: list[int],
        axes: int,
        tables: torch.Tensor,
        mixed: bool,
        media: MediaFeatures | None = None,
    ) -> None:
        self.device, self.sizes, self.mixed, self._media = device, sizes, mixed, media
        self._axes, self._tables, self._seats = axes, tables, tables.shape[1] - _PROMPTS - 2
        # Token ids, positions, slots, the decodes' lengths, and the prompts' lengths and starts: one copy brings all.
        self._padding = np.array([0] * (1 + self._axes) + [-1] * len(tables) + [0] * 3, np.int32)[
            :, None
        ]
        aligned = -(-max(sizes[-1], _PROMPTS + 3) // 4) * 4  # rows start at multiples of 16 bytes
        self._inputs = torch.tensor(self._padding, device=device.torch).repeat(1, aligned)
        self._cu_seqlens = torch.arange(self._seats + 1, dtype=torch.int32, device=device.torch)
        self._graphs: dict[int, Graph] = {}
        self._hidden: dict[int, torch.Tensor] = {}

    def capture(
        self, size: int, forward: Callable[[Batch], torch.Tensor], share: Graph | None
    ) -> Graph:
        self._graphs[size] = self.device.capture(partial(self._run, forward, size), share)
        return self._graphs[size]

    def takes(self, step: Step) -> bool:
        prompts = len(step.prefill.seq_lens) if step.prefill else 0
        fits = prompts <= _PROMPTS if self.mixed else not (prompts or step.spans)
        return fits and len(step.token_ids) <= self.sizes[-1]

    def __call__(self, step: Step, media: MediaFeatures | None) -> torch.Tensor:
        count, decodes = len(step.token_ids), len(step.decode.seq_lens) if step.decode else 0
        size = self.sizes[bisect.bisect_left(self.sizes, count)]
        inputs, arrays = self._padding.repeat(self._inputs.shape[1], axis=1), {}
        inputs[:-3, :count] = np.vstack([step.token_ids, step.positions, step.slot_mapping])
        if step.decode:
            inputs[-3, :decodes], arrays["decode"] = step.decode.seq_lens, step.decode.block_tables
        if step.prefill:
            arrays["prefill"], lengths, starts = step.prefill
            inputs[-2, 1 : len(starts)] = lengths
            inputs[-1, 1:] = size
            inputs[-1, 1 : len(starts) + 1] = decodes + starts
        if len(step.outputs) < count:
            arrays["outputs"] = step.outputs
        given = self.device.upload(arrays | {"inputs": inputs})
        self._inputs.copy_(given["inputs"])
        for name, first in (("decode", 0), ("prefill", self._seats + 1)):
            if (tables := given.get(name)) is not None:
                self._tables[:, first : first + tables.shape[1], : tables.shape[2]] = tables
        if self._media:
            self._media.become(media)
        self._graphs[size].replay()
        hidden = self._hidden[size]
        return hidden.index_select(0, given["outputs"]) if "outputs" in given else hidden[:count]

    def _run(self, forward: Callable[[Batch], torch.Tensor], size: int) -> None:
        seats, (*_, seq_lens, prompt_lens, starts) = min(size, self._seats), self._inputs
        groups = []
        for group, table in enumerate(self._tables):
            decode = PagedSequences(table[:seats], seq_lens[:seats], self._cu_seqlens[: seats + 1])
            prefill = PagedSequences(
                table[self._seats :], prompt_lens[: _PROMPTS + 2], starts[: _PROMPTS + 3]
            )
            slots = self._inputs[1 + self._axes + group, :size]
            groups.append(AttentionMetadata(slots, decode, prefill if self.mixed else None))
        positions, media = self._inputs[1 : 1 + self._axes, :size].squeeze(0), self._media
        media = media and media.rows(slice(size))
        self._hidden[size] = forward(Batch(self._inputs[0, :size], positions, groups, media))
