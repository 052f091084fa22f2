"""Runs steps on the device. It sees arrays, never sequences, and never waits."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from turnout.engine.graphs import Dimensions, Graphs
from turnout.engine.inputs import Pages, Step
from turnout.engine.media_encoder import MediaEncoder
from turnout.engine.sampler import Sampler
from turnout.engine.sampling_metadata import SamplingStep
from turnout.layers.batch import AttentionMetadata, Batch, KVCache
from turnout.models.decoder import Decoder
from turnout.ops.attention.op import PagedSequences
from turnout.platforms.device import Arrays, Device


class ModelRunner:
    def __init__(
        self,
        device: Device,
        decoder: Decoder,
        caches: list[KVCache],
        media: MediaEncoder | None,
        sampler: Sampler,
    ) -> None:
        self.device, self.media, self.sampler = device, media, sampler
        self.graphs: list[Graphs] = []
        # Every token, and then those that the last step sampled: one lookup fills in what the host has not seen yet.
        seats, self._vocab_size = sampler.counts.shape
        tokens = torch.arange(self._vocab_size + seats, dtype=torch.int32, device=device.torch)
        self.last_tokens = tokens[self._vocab_size :].zero_()
        self._decode = partial(_decode, decoder, caches, tokens)

    def capture(
        self,
        decodes: list[int],
        mixed: list[int],
        dimensions: Dimensions,
        progress: Callable[[float], None],
    ) -> None:
        """A graph for each of those numbers of tokens."""
        inputs = dimensions.axes, dimensions.block_tables(self.device)
        graphs, share = [Graphs(self.device, decodes, *inputs, mixed=False)], None
        if mixed:
            media = self.media.blank(mixed[-1]) if self.media else None
            graphs.append(Graphs(self.device, mixed, *inputs, mixed=True, media=media))
        # The smaller ones fit in the memory that the largest took.
        wanted = sorted(
            ((size, each) for each in graphs for size in each.sizes), key=lambda pair: -pair[0]
        )
        for done, (size, each) in enumerate(wanted, 1):
            graph = each.capture(size, self._decode, share)
            share = share or graph
            progress(done / len(wanted))
        self.graphs = graphs

    def forward(self, step: Step) -> torch.Tensor:
        """The hidden states of the step's `outputs`, valid until the next call."""
        ids = step.token_ids
        step = step._replace(token_ids=np.where(ids < 0, self._vocab_size + ~ids, ids))
        media = self.media(step.spans, len(ids)) if self.media and step.spans else None
        for graphs in self.graphs:
            if graphs.takes(step):
                return graphs(step, media)
        arrays = dict(
            ids=step.token_ids,
            positions=step.positions,
            slots=step.slot_mapping,
            outputs=step.outputs,
        )
        given, decodes = self.device.upload(arrays), len(step.decode.seq_lens) if step.decode else 0
        decode, prefill = (
            self._paged(pages, len(step.slot_mapping)) for pages in (step.decode, step.prefill)
        )
        groups = [
            AttentionMetadata(*each, decodes)
            for each in zip(given["slots"], decode, prefill, strict=True)
        ]
        outputs = given["outputs"] if len(step.outputs) < len(ids) else None
        return self._decode(
            Batch(given["ids"], given["positions"].squeeze(0), groups, media, outputs)
        )

    def sample(
        self, hidden: torch.Tensor, step: SamplingStep, masks: Mapping[int, NDArray[np.bool_]]
    ) -> Callable[[], Arrays]:
        """The function returned waits for the results."""
        results = self.sampler(hidden, step, masks)
        if (
            "tokens" in results
        ):  # a sequence that got no token runs one more step before the host knows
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


def _decode(
    decoder: Decoder, caches: list[KVCache], tokens: torch.Tensor, batch: Batch
) -> torch.Tensor:
    return decoder(batch._replace(token_ids=tokens.index_select(0, batch.token_ids)), caches)
