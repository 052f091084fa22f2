"""CUDA graphs for small steps, or the CPU's equivalent. A step is padded to the next graph's size.

Decode graphs take steps of decodes alone. Mixed graphs also take a few short prefills, and media.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from turnout.dispatch.candidates import MAX_GRAPH_TOKENS
from turnout.engine.inputs import InputBuffers, Int32s, StepInputs, padding_buffers
from turnout.layers.batch import MediaFeatures
from turnout.ops.launch import ceil_div
from turnout.platforms.device import Device, Graph
from turnout.platforms.platform import Platform

Forward = Callable[[InputBuffers[torch.Tensor], MediaFeatures | None], torch.Tensor]

_MAX_DECODE_GRAPH_TOKENS = 512  # beyond this, a step takes long enough to hide its launches
_MIXED_GRAPH_PREFILLS = 16  # two are padding, for the tokens before and after the real prefills
_ALIGNMENT = 4  # int32 values: Triton compiles again for a pointer that is not 16-byte aligned


class GraphShape(NamedTuple):
    """The lengths of one graph's input buffers."""

    num_tokens: int
    num_decodes: int
    num_prefills: int

    def fits(self, inputs: StepInputs) -> bool:
        """Returns whether a step can be padded to this shape."""
        if inputs.num_tokens > self.num_tokens:
            return False
        if self.num_prefills == 0:
            return len(inputs.prefill_seq_lens) == 0 and not inputs.placeholders
        # One prefill must stay free, to span the padding tokens at the end.
        return len(inputs.prefill_seq_lens) < self.num_prefills


def decode_graph_shapes(max_num_seqs: int, platform: Platform) -> list[GraphShape]:
    """Returns the shapes of the decode graphs, the smallest first."""
    if platform.asynchronous:
        sizes = [1, 2, 4, *range(8, 128, 8)]
    else:  # on a CPU, padding costs as much as real tokens do
        sizes = [*range(1, 16), *range(16, 128, 4)]
    sizes += range(128, _MAX_DECODE_GRAPH_TOKENS, 16)
    largest = min(max_num_seqs, _MAX_DECODE_GRAPH_TOKENS)
    return [GraphShape(size, size, 0) for size in _sizes_up_to(largest, sizes)]


def mixed_graph_shapes(
    max_num_batched_tokens: int, max_num_seqs: int, platform: Platform
) -> list[GraphShape]:
    """Returns the shapes of the mixed graphs, the smallest first. A CPU has none."""
    if not platform.asynchronous:
        return []
    sizes = [16, *range(32, 128, 32), *range(128, MAX_GRAPH_TOKENS, 64)]
    # Eager steps cannot reuse the graphs' memory, so graphs stop at an eighth of the token budget.
    largest = min(max(max_num_batched_tokens // 8, 16), max_num_batched_tokens, MAX_GRAPH_TOKENS)
    return [
        GraphShape(size, min(size, max_num_seqs), _MIXED_GRAPH_PREFILLS)
        for size in _sizes_up_to(largest, sizes)
    ]


def _sizes_up_to(largest: int, sizes: list[int]) -> list[int]:
    return [size for size in sizes if size < largest] + [largest]


class GraphRunner:
    """One captured forward pass, and the fixed buffers that it reads.

    The buffers are views of one tensor, so that one copy fills them all.
    """

    def __init__(
        self, shape: GraphShape, num_mrope_axes: int, media: MediaFeatures | None, device: Device
    ) -> None:
        """Allocates the buffers. All mixed graphs share the buffers for `media`."""
        self.shape = shape
        self._media = media
        self._device = device
        self._outputs: dict[str, torch.Tensor] = {}

        padding = padding_buffers(*shape, num_mrope_axes)
        self._regions: list[tuple[slice, tuple[int, ...]]] = []
        end = 0
        for array in padding:
            self._regions.append((slice(end, end + array.size), array.shape))
            end += ceil_div(array.size, _ALIGNMENT) * _ALIGNMENT
        self._padding = self._overlay(np.zeros(end, np.int32), padding)
        self._storage = torch.tensor(self._padding, device=device.torch)

    def capture(self, forward: Forward, memory_of: Graph | None) -> Graph:
        """Captures `forward` on a step of padding, in the memory pool of another graph if given."""
        views = [self._storage[region].view(shape) for region, shape in self._regions]
        buffers = InputBuffers(*views)
        media = self._media.rows(slice(self.shape.num_tokens)) if self._media else None

        # A CPU's graph keeps `run`. If that referred to `self`, the cycle would keep the model's
        # memory after the engine is dropped.
        outputs = self._outputs

        def run() -> None:
            outputs["hidden_states"] = forward(buffers, media)

        self._graph = self._device.capture(run, memory_of)
        return self._graph

    def pad(self, buffers: InputBuffers[Int32s]) -> Int32s:
        """Returns a step's buffers laid over the padding, as one array."""
        return self._overlay(self._padding.copy(), buffers)

    def replay(self, padded: torch.Tensor, media: MediaFeatures | None) -> torch.Tensor:
        """Runs a step that `pad` has laid out. Returns every token's hidden state, padding too."""
        self._storage.copy_(padded)
        if self._media:
            self._media.copy_from(media)
        self._graph.replay()
        return self._outputs["hidden_states"]

    def _overlay(self, flat: Int32s, buffers: InputBuffers[Int32s]) -> Int32s:
        """Writes each buffer at the start of its region of `flat`, and returns `flat`."""
        for array, (region, shape) in zip(buffers, self._regions, strict=True):
            if array.size:
                flat[region].reshape(shape)[..., : array.shape[-1]] = array
        return flat
