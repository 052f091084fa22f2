"""Runs steps on all tensor-parallel ranks.

Rank 0, the driver, schedules and samples. It broadcasts each step's inputs to the other ranks,
whose `worker_loop` runs their shards of the model.
"""

import enum
import signal
import threading
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from turnout.distributed.tp_group import TPGroup
from turnout.engine.inputs import (
    PENDING_TOKEN,
    InputBuffers,
    RecurrentUpdates,
    StateUpdates,
    StepInputs,
)
from turnout.engine.model_runner import ModelRunner, PendingOutput
from turnout.engine.sampler import SamplerOutput
from turnout.engine.sampling_metadata import SamplingMetadata
from turnout.multimodal.items import MediaItem, Placeholder, Tower
from turnout.platforms.device import Arrays

_TOWERS = get_args(Tower)


class Command(enum.IntEnum):
    """What the driver tells the other ranks to do."""

    EXECUTE_MODEL = enum.auto()
    COMPUTE_LOGITS = enum.auto()
    RESET = enum.auto()


class DriverRunner:
    """Wraps rank 0's ModelRunner, and has the other ranks make each call too."""

    def __init__(self, runner: ModelRunner, group: TPGroup) -> None:
        self.runner = runner
        self.group = group
        self.num_mrope_axes = runner.num_mrope_axes

    def execute_model(self, inputs: StepInputs) -> None:
        arrays = serialize_inputs(inputs, cached_items=self.runner.media_encoder or ())
        with self._on_all_ranks(Command.EXECUTE_MODEL, arrays):
            _execute_model(self.runner, self.group, inputs)

    def sample_tokens(self, metadata: SamplingMetadata) -> PendingOutput:
        calls = self.runner.sampler.lm_head_calls(metadata)
        arrays = {str(number): indices for number, indices in enumerate(calls)}
        with self._on_all_ranks(Command.COMPUTE_LOGITS, arrays):
            wait = self.runner.sample_tokens(metadata)

        def wait_for_all_ranks() -> SamplerOutput:
            with _defer_interrupt(), self.group.working(), self.group.waiting():
                return wait()

        return wait_for_all_ranks

    def compute_logits(self, indices: NDArray[np.int64]) -> torch.Tensor:
        with self._on_all_ranks(Command.COMPUTE_LOGITS, {"0": indices}):
            logits = self.runner.compute_logits(indices)
            with self.group.waiting():
                self.runner.device.synchronize()
        return logits

    def reset(self) -> None:
        if self.group.watchdog.reason is None:  # the group has not ended
            with self._on_all_ranks(Command.RESET, {}):
                self.runner.reset()

    @contextmanager
    def _on_all_ranks(self, command: Command, arrays: Arrays) -> Iterator[None]:
        """Sends a command to the other ranks. The block is rank 0's part in it."""
        with _defer_interrupt(), self.group.working():
            self.group.cpu_group.send(command, arrays)
            yield


def worker_loop(runner: ModelRunner, group: TPGroup) -> NoReturn:
    """Runs the driver's commands until the group ends."""
    device = runner.device
    with group.working(), device.current(), torch.inference_mode():
        while True:
            # Synchronizing while idle brings a device fault of the last step to light.
            command, arrays = group.cpu_group.receive(device.synchronize)
            if command == Command.EXECUTE_MODEL:
                _execute_model(runner, group, deserialize_inputs(arrays))
            elif command == Command.COMPUTE_LOGITS:
                _compute_logits(runner, arrays)
            else:
                runner.reset()


@torch.inference_mode()
def _execute_model(runner: ModelRunner, group: TPGroup, inputs: StepInputs) -> None:
    if PENDING_TOKEN in inputs.buffers.token_ids:  # only rank 0 samples, so only it has those
        with runner.device.current():
            group.broadcast(runner.states.last_token_ids)
    runner.execute_model(inputs)


def _compute_logits(runner: ModelRunner, calls: Arrays) -> None:
    """Runs this rank's shard of the LM head, which sends its logits to rank 0."""
    if not calls:
        return
    indices = runner.device.upload(calls)
    for number in range(len(calls)):
        runner.sampler.lm_head(runner.hidden_states.index_select(0, indices[str(number)]))


def serialize_inputs(inputs: StepInputs, cached_items: Container[MediaItem]) -> Arrays:
    """Returns a step's inputs as named arrays.

    Every rank has cached the features of the same media items, so those go without their data.
    """
    arrays: dict[str, NDArray[Any]] = {
        **inputs.buffers._asdict(),
        **inputs.updates._asdict(),
        "logits_indices": inputs.logits_indices,
        "decode_seq_lens": inputs.decode_seq_lens,
        "prefill_seq_lens": inputs.prefill_seq_lens,
    }
    if inputs.recurrent is not None:
        arrays |= inputs.recurrent._asdict()
    if not inputs.placeholders:
        return arrays

    rows = []
    digests = []
    for item, *offsets in inputs.placeholders:
        rows.append((_TOWERS.index(item.tower), item.tokens, *offsets))
        digests.append(np.frombuffer(item.digest, np.uint8))
        if item not in cached_items:
            arrays[item.digest.hex()] = item.data
    arrays["placeholders"] = np.array(rows, np.int64)
    arrays["digests"] = np.stack(digests)
    return arrays


def deserialize_inputs(arrays: Arrays) -> StepInputs:
    """Reverses `serialize_inputs`."""
    placeholders = []
    if "placeholders" in arrays:
        for row, digest_array in zip(arrays["placeholders"], arrays["digests"], strict=True):
            tower, num_tokens, *offsets = row.tolist()
            digest = digest_array.tobytes()
            data = arrays.get(digest.hex(), np.empty(0))
            item = MediaItem(_TOWERS[tower], data, num_tokens, digest)
            placeholders.append(Placeholder(item, *offsets))
    recurrent = None
    if "slot_copies" in arrays:
        recurrent = RecurrentUpdates(*(arrays[name] for name in RecurrentUpdates._fields))
    return StepInputs(
        buffers=InputBuffers(*(arrays[name] for name in InputBuffers._fields)),
        updates=StateUpdates(*(arrays[name] for name in StateUpdates._fields)),
        logits_indices=arrays["logits_indices"],
        placeholders=placeholders,
        decode_seq_lens=arrays["decode_seq_lens"],
        prefill_seq_lens=arrays["prefill_seq_lens"],
        recurrent=recurrent,
    )


@contextmanager
def _defer_interrupt() -> Iterator[None]:
    """Holds back Ctrl-C until the ranks are in step again. A second one ends the group at once."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return

    deferred = []

    def defer(*arguments: Any) -> None:
        deferred.append(arguments)
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    for arguments in deferred:
        handler(*arguments)
