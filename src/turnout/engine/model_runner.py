"""Runs steps on the device. The runner sees arrays, never sequences, and never waits."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from turnout.engine.graphs import GraphRunner, GraphShape
from turnout.engine.inputs import InputBuffers, Int32s, RecurrentUpdates, StateUpdates, StepInputs
from turnout.engine.kv_cache.recurrent_states import RecurrentStates
from turnout.engine.media_encoder import MediaEncoder
from turnout.engine.sampler import Sampler, SamplerOutput
from turnout.engine.sampling_metadata import SamplingMetadata
from turnout.engine.sequence_states import SequenceStates
from turnout.engine.transfer import upload_together
from turnout.layers.batch import Batch, LayerCache, MediaFeatures, StateMetadata
from turnout.models.decoder import Decoder
from turnout.ops.attention.op import PagedSequences
from turnout.ops.gated_delta.op import StateSequences
from turnout.platforms.device import Device

PendingOutput = Callable[[], SamplerOutput]  # waits for a step's results
_Sequences = TypeVar("_Sequences", PagedSequences, StateSequences)


class Runner(Protocol):
    """The engine core's interface to a ModelRunner, or with tensor parallelism a DriverRunner."""

    @property
    def num_mrope_axes(self) -> int: ...

    def execute_model(self, inputs: StepInputs) -> None: ...

    def sample_tokens(self, metadata: SamplingMetadata) -> PendingOutput: ...

    def compute_logits(self, indices: NDArray[np.int64]) -> torch.Tensor: ...

    def reset(self) -> None: ...


class ModelRunner:
    """Holds one rank's model, KV cache and per-sequence state."""

    hidden_states: torch.Tensor  # of the last step's `logits_indices`

    def __init__(
        self,
        device: Device,
        model: Decoder,
        kv_caches: list[LayerCache],
        recurrent_states: RecurrentStates | None,
        states: SequenceStates,
        sampler: Sampler,
        media_encoder: MediaEncoder | None,
        num_mrope_axes: int,
    ) -> None:
        self.device = device
        self.model = model
        self.kv_caches = kv_caches
        self.recurrent_states = recurrent_states
        self.states = states
        self.sampler = sampler
        self.media_encoder = media_encoder
        self.num_mrope_axes = num_mrope_axes
        self.graphs: list[GraphRunner] = []  # a step takes the first that it fits

    def capture_graphs(self, shapes: list[GraphShape], progress: Callable[[float], None]) -> None:
        """Captures a graph of each shape."""
        mixed_sizes = [shape.num_tokens for shape in shapes if shape.num_prefills]
        media = None
        if self.media_encoder and mixed_sizes:
            media = self.media_encoder.zeros(max(mixed_sizes))
        graphs = [
            GraphRunner(
                shape, self.num_mrope_axes, media if shape.num_prefills else None, self.device
            )
            for shape in shapes
        ]

        # The graphs must not refer to `self`, or a cycle would keep a dropped engine's memory.
        model = self.model
        kv_caches = self.kv_caches
        states = self.states

        def forward(
            inputs: InputBuffers[torch.Tensor], media: MediaFeatures | None
        ) -> torch.Tensor:
            batch = states.advance_and_make_batch(inputs, max_seq_len=None)
            return model(batch._replace(media=media), kv_caches)

        # The largest goes first, and the others fit in the memory that it took.
        largest_first = sorted(graphs, key=lambda graph: graph.shape.num_tokens, reverse=True)
        memory_of = None
        for num_done, graph in enumerate(largest_first, start=1):
            captured = graph.capture(forward, memory_of)
            memory_of = memory_of or captured
            progress(num_done / len(graphs))
        self.graphs = graphs

    @torch.inference_mode()
    def execute_model(self, inputs: StepInputs) -> None:
        """Launches a step's forward pass, through a graph if one fits."""
        with self.device.current():
            media = None
            if self.media_encoder and inputs.placeholders:
                media = self.media_encoder(inputs.placeholders, inputs.num_tokens)
            recurrent = None
            if inputs.recurrent is not None:
                recurrent = self._prepare_recurrent_states(inputs.recurrent)

            graph = next((graph for graph in self.graphs if graph.shape.fits(inputs)), None)
            if graph:
                self.hidden_states = self._run_graph(graph, inputs, media)
            else:
                self.hidden_states = self._run_eager(inputs, media)
            if self.recurrent_states and recurrent is not None:
                self.recurrent_states.exchange_hidden_states(self.hidden_states, recurrent)

    @torch.inference_mode()
    def sample_tokens(self, metadata: SamplingMetadata) -> PendingOutput:
        """Launches the sampling for the last forward pass."""
        with self.device.current():
            results = self.sampler(self.hidden_states, metadata, self.states)
            del self.hidden_states
            wait = self.device.download(results)
        return lambda: SamplerOutput.from_arrays(wait())

    @torch.inference_mode()
    def compute_logits(self, indices: NDArray[np.int64]) -> torch.Tensor:
        """Returns the logits of some of the last forward pass's hidden states."""
        with self.device.current():
            rows = self.device.upload({"indices": indices})["indices"]
            return self.sampler.lm_head(self.hidden_states.index_select(0, rows))

    def reset(self) -> None:
        """Forgets the media features that are cached."""
        if self.media_encoder:
            self.media_encoder.clear()

    def _prepare_recurrent_states(
        self, updates: RecurrentUpdates[NDArray[Any]]
    ) -> RecurrentUpdates[torch.Tensor]:
        """Assigns the slots, and saves and restores the snapshots. Returns the uploaded updates."""
        assert self.recurrent_states
        uploaded: RecurrentUpdates[torch.Tensor] = upload_together(self.device, updates)[0]
        self.states.update_state_slots(uploaded)
        for source, destination in updates.slot_copies.tolist():
            self.recurrent_states.copy_slot(source, destination)
        return uploaded

    def _run_graph(
        self, graph: GraphRunner, inputs: StepInputs, media: MediaFeatures | None
    ) -> torch.Tensor:
        padded, updates, logits_indices = upload_together(
            self.device, graph.pad(inputs.buffers), *_optional_inputs(inputs)
        )
        if updates is not None:
            self.states.update(updates)
        hidden_states = graph.replay(padded, media)
        if logits_indices is None:
            return hidden_states[: inputs.num_tokens]
        return hidden_states.index_select(0, logits_indices)

    def _run_eager(self, inputs: StepInputs, media: MediaFeatures | None) -> torch.Tensor:
        buffers, updates, logits_indices = upload_together(
            self.device, inputs.buffers, *_optional_inputs(inputs)
        )
        if updates is not None:
            self.states.update(updates)
        max_seq_len = max([1, *inputs.decode_seq_lens.tolist(), *inputs.prefill_seq_lens.tolist()])
        batch = _with_host_lengths(self.states.advance_and_make_batch(buffers, max_seq_len), inputs)
        batch = batch._replace(media=media, logits_indices=logits_indices)
        return self.model(batch, self.kv_caches)


def _optional_inputs(inputs: StepInputs) -> tuple[StateUpdates[Any] | None, Int32s | None]:
    """Returns a step's state updates and logits indices, with None for either that is not needed.

    Most decode steps need neither.
    """
    updates = inputs.updates
    has_updates = len(updates.length_req_indices) or len(updates.block_req_indices)
    drops_tokens = len(inputs.logits_indices) < inputs.num_tokens
    return updates if has_updates else None, inputs.logits_indices if drops_tokens else None


def _with_host_lengths(batch: Batch, inputs: StepInputs) -> Batch:
    """Adds the lengths as lists, for kernels that cannot read them on the device."""

    def add(seqs: _Sequences | None, seq_lens: Int32s, query_lens: Int32s) -> _Sequences | None:
        if seqs is None:
            return None
        return seqs._replace(host_seq_lens=seq_lens.tolist(), host_query_lens=query_lens.tolist())

    # These count the rows of padding, which the buffers' query lengths do not.
    decode_query_lens = np.ones_like(inputs.decode_seq_lens)
    prefill_query_lens = np.diff(inputs.buffers.prefill_cu_seqlens)
    groups = [
        group._replace(
            decode=add(group.decode, inputs.decode_seq_lens, decode_query_lens),
            prefill=add(group.prefill, inputs.prefill_seq_lens, prefill_query_lens),
        )
        for group in batch.attn_metadata
    ]
    state = batch.state_metadata
    if state is not None:
        state = StateMetadata(
            decode=add(state.decode, inputs.decode_seq_lens, decode_query_lens),
            prefill=add(state.prefill, inputs.prefill_seq_lens, prefill_query_lens),
        )
    return batch._replace(attn_metadata=groups, state_metadata=state)
