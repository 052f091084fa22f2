"""What passes between the ranks' hosts, over Gloo: tensors, safetensors and JSON, and never a pickle."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import numpy as np
import safetensors.numpy
import torch

from turnout.distributed.rendezvous import FOREVER, dist
from turnout.distributed.watchdog import RankWatchdog
from turnout.platforms.device import Arrays

_POLL = timedelta(seconds=0.25)  # signals are handled between waits


class CPUGroup:
    def __init__(self, gloo: Any, watch: RankWatchdog) -> None:
        self._gloo, self._watch = gloo, watch

    def all_gather_object(self, value: Any) -> list[Any]:
        """Each rank's JSON value."""
        text = json.dumps(value).encode()
        longest = max(map(int, self._from_all(torch.tensor([len(text)], device="cpu"))))
        return [
            json.loads(each.numpy().tobytes())
            for each in self._from_all(_tensor(text.ljust(longest)))
        ]

    def send(self, kind: int, arrays: Arrays) -> None:
        """From the first rank to the others, which `receive` it."""
        content = safetensors.numpy.save(
            {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        )
        for tensor in (torch.tensor([kind, len(content)], device="cpu"), _tensor(content)):
            self.run("broadcast", dist.BroadcastOptions(), [tensor])

    def receive(self, meanwhile: Callable[[], None]) -> tuple[int, Arrays]:
        """`meanwhile` is called now and then while nothing comes."""
        header = torch.empty(2, dtype=torch.int64)
        with self._watch.doing("idle"):
            self.run("broadcast", dist.BroadcastOptions(), [header], meanwhile=meanwhile)
        kind, size = header.tolist()
        self.run(
            "broadcast", dist.BroadcastOptions(), [content := torch.empty(size, dtype=torch.uint8)]
        )
        return kind, safetensors.numpy.load(content.numpy().tobytes())

    def swap(self, own: torch.Tensor) -> list[torch.Tensor]:
        """Every rank's tensor, in one round. Only the group's end can cut the wait short."""
        peers = [rank for rank in range(self._gloo.size()) if rank != self._gloo.rank()]
        parts = [
            torch.empty_like(own) if rank in peers else own for rank in range(self._gloo.size())
        ]
        with self._watch.doing("waiting"), _as_network_error():
            works = [self._gloo.recv([parts[peer]], peer, 0) for peer in peers]
            for work in works + [self._gloo.send([own], peer, 0) for peer in peers]:
                work.wait(FOREVER)
        return parts

    def run(
        self,
        name: str,
        options: Any,
        *tensors: list[Any],
        meanwhile: Callable[[], None] = lambda: None,
    ) -> None:
        """One of the backend's collectives."""
        options.timeout = FOREVER
        work = getattr(self._gloo, name)(*tensors, options)
        with self._watch.doing("waiting"):
            while not _finished(work):
                self._watch.check()
                meanwhile()
        with _as_network_error():
            work.wait()

    def _from_all(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self._gloo.size())]
        self.run("allgather", dist.distributed_c10d.AllgatherOptions(), [parts], [tensor])
        return parts


@contextmanager
def _as_network_error() -> Iterator[None]:
    """Gloo raises plain RuntimeErrors, which would pass for this rank's own."""
    try:
        yield
    except RuntimeError as error:
        raise dist.DistNetworkError(str(error)) from error


def _finished(work: Any) -> bool:
    with suppress(RuntimeError):  # it has failed, or only this wait is over
        work.wait(_POLL)
    return bool(work.is_completed())


def _tensor(content: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
