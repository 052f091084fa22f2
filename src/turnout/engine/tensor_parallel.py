"""The first rank schedules and samples. It relays each step to the others, which run their share of the model."""

import enum
import signal
import threading
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from turnout.distributed.tp_group import TPGroup
from turnout.engine.inputs import Pages, Step
from turnout.engine.model_runner import ModelRunner
from turnout.engine.sampling_metadata import SamplingStep
from turnout.multimodal.items import MediaItem, Placeholder, Tower
from turnout.platforms.device import Arrays

_PLAIN, _PAGED = ("token_ids", "positions", "slot_mapping", "outputs"), ("decode", "prefill")


class Order(enum.IntEnum):
    FORWARD = enum.auto()
    HEAD = enum.auto()
    RESET = enum.auto()


class DriverRunner:
    """Stands in for the first rank's runner."""

    def __init__(self, runner: ModelRunner, group: TPGroup) -> None:
        self.runner, self.group, self.device = runner, group, runner.device

    def forward(self, step: Step) -> torch.Tensor:
        with self._ordering(Order.FORWARD, pack(step, self.runner.media or ())):
            return _forward(self.runner, self.group, step)

    def sample(
        self, hidden: torch.Tensor, step: SamplingStep, masks: Mapping[int, NDArray[np.bool_]]
    ) -> Callable[[], Arrays]:
        passes = self.runner.sampler.head_passes(step)
        with self._ordering(Order.HEAD, {str(number): rows for number, rows in enumerate(passes)}):
            wait = self.runner.sample(hidden, step, masks)

        def results() -> Arrays:
            with _uninterrupted(), self.group.working(), self.group.waiting():
                return wait()

        return results

    def reset(self) -> None:
        if self.group.watchdog.reason is None:
            with self._ordering(Order.RESET, {}):
                self.runner.reset()

    @contextmanager
    def _ordering(self, order: Order, arrays: Arrays) -> Iterator[None]:
        with _uninterrupted(), self.group.working():
            self.group.cpu_group.send(order, arrays)
            yield


def worker_loop(runner: ModelRunner, group: TPGroup) -> NoReturn:
    """Do as the first rank orders, until the group ends."""
    device, hidden = runner.device, torch.empty(0)
    with group.working(), device.current(), torch.inference_mode():
        while True:
            order, arrays = group.cpu_group.receive(
                device.synchronize
            )  # which brings a fault of the last step to light
            if order == Order.FORWARD:
                hidden = _forward(runner, group, unpack(arrays))
            elif order == Order.RESET:
                runner.reset()
            elif arrays:
                passes = device.upload(arrays)
                for number in range(len(passes)):
                    runner.sampler.head(hidden.index_select(0, passes[str(number)]))


def pack(step: Step, kept: Container[MediaItem]) -> Arrays:
    """Every rank has `kept` the features of the same pieces, so those go without their data."""
    arrays: dict[str, NDArray[Any]] = {name: getattr(step, name) for name in _PLAIN}
    for name in (name for name in _PAGED if getattr(step, name)):
        arrays |= {
            f"{name}.{field}": array for field, array in getattr(step, name)._asdict().items()
        }
    if step.spans:
        pieces = [span.item for span in step.spans]
        rows = [
            (get_args(Tower).index(piece.tower), piece.tokens, *place)
            for piece, *place in step.spans
        ]
        arrays["spans"] = np.array(rows, np.int64)
        arrays["digests"] = np.stack([np.frombuffer(piece.digest, np.uint8) for piece in pieces])
        arrays |= {piece.digest.hex(): piece.data for piece in pieces if piece not in kept}
    return arrays


def unpack(arrays: Arrays) -> Step:
    def pages(name: str) -> Pages | None:
        return (
            Pages(*(arrays[f"{name}.{field}"] for field in Pages._fields))
            if f"{name}.seq_lens" in arrays
            else None
        )

    spans = []
    if "spans" in arrays:
        for (tower, tokens, *place), digest in zip(
            arrays["spans"].tolist(), map(bytes, arrays["digests"]), strict=True
        ):
            data = arrays.get(digest.hex(), np.empty(0))
            spans.append(
                Placeholder(MediaItem(get_args(Tower)[tower], data, tokens, digest), *place)
            )
    return Step(
        **{name: arrays[name] for name in _PLAIN},
        decode=pages("decode"),
        prefill=pages("prefill"),
        spans=spans,
    )


def _forward(runner: ModelRunner, group: TPGroup, step: Step) -> torch.Tensor:
    if step.token_ids.min() < 0:  # those are still on the first rank's device
        group.broadcast(runner.last_tokens)
    return runner.forward(step)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C waits until the ranks are in step again. A second one does not, and ends the group."""
    usual, pending = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield
        return

    def defer(*arguments: Any) -> None:
        pending.append(arguments)
        signal.signal(signal.SIGINT, usual)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
    for arguments in pending:
        usual(*arguments)
