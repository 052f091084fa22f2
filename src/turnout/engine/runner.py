"""Runs steps on the device. It sees arrays, never sequences, and never waits."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from turnout.dispatch.device import Arrays, Device
from turnout.engine.graphs import DecodeGraphs, graph_sizes
from turnout.engine.media_encoder import MediaEncoder
from turnout.engine.sampler import Sampler
from turnout.engine.sampling_step import SamplingStep
from turnout.engine.step import Pages, Step
from turnout.models.batch import Batch, GroupBatch, LayerCache
from turnout.models.decoder import Decoder
from turnout.ops.attention.op import PagedSequences


class Runner:
    def __init__(
        self,
        device: Device,
        decoder: Decoder,
        caches: list[LayerCache],
        media: MediaEncoder | None,
        sampler: Sampler,
        max_seqs: int,
    ) -> None:
        self.device, self.media, self.sampler = device, media, sampler
        self.graphs: DecodeGraphs | None = None
        self.last_tokens = torch.zeros(max_seqs, dtype=torch.int32, device=device.torch)
        self._decode = partial(_decode, decoder, caches, self.last_tokens)

    def capture(self, axes: int, groups: int, table_width: int, progress: Callable[[float], None]) -> None:
        sizes = graph_sizes(len(self.last_tokens))
        self.graphs = DecodeGraphs(self._decode, self.device, sizes, axes, groups, table_width, progress)

    def forward(self, step: Step) -> torch.Tensor:
        """The hidden states of the step's tokens, valid until the next call."""
        if self.graphs and self.graphs.takes(step):
            return self.graphs(step)
        media = self.media(step.spans) if self.media and step.spans else None
        given = self.device.upload(dict(ids=step.token_ids, positions=step.positions, slots=step.slot_mapping))
        decode, prefill = (self._paged(pages, len(step.slot_mapping)) for pages in (step.decode, step.prefill))
        groups = list(map(GroupBatch, given["slots"], decode, prefill))
        return self._decode(Batch(given["ids"], given["positions"].squeeze(0), groups, media))

    def sample(
        self, hidden: torch.Tensor, step: SamplingStep, masks: Mapping[int, NDArray[np.bool_]]
    ) -> Callable[[], Arrays]:
        """The function returned waits for the results."""
        results = self.sampler(hidden, step, masks)
        if "tokens" in results:  # a sequence that got no token runs one more step before the host knows
            torch.clamp(results["tokens"], min=0, out=self.last_tokens[: len(results["tokens"])])
        return self.device.download(results)

    def reset(self) -> None:
        if self.media:
            self.media.clear()

    def _paged(self, pages: Pages | None, groups: int) -> list[PagedSequences | None]:
        if pages is None:
            return [None] * groups
        tables, seq_lens, cu_seqlens = self.device.upload(pages._asdict()).values()
        on_host = pages.seq_lens.tolist(), np.diff(pages.cu_seqlens).tolist()
        return [PagedSequences(table, seq_lens, cu_seqlens, *on_host) for table in tables]


def _decode(decoder: Decoder, caches: list[LayerCache], last_tokens: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Run the decoder, with the tokens that the host has not seen yet filled in."""
    ids = batch.token_ids
    ids = torch.where(ids < 0, last_tokens.index_select(0, (~ids).clamp_(min=0)), ids)
    return decoder(batch._replace(token_ids=ids), caches)
