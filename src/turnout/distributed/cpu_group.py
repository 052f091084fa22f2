"""Communication between the ranks' hosts, over Gloo.

It carries tensors, safetensors and JSON. It never carries a pickle, which could run code.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import numpy as np
import safetensors.numpy
import torch

from turnout.distributed.rendezvous import NO_TIMEOUT, dist
from turnout.distributed.watchdog import RankWatchdog
from turnout.platforms.device import Arrays

_POLL_INTERVAL = timedelta(seconds=0.25)  # Python handles signals only between waits


class CPUGroup:
    """Collectives on host memory. The end of the group interrupts any of them."""

    def __init__(self, gloo: Any, watchdog: RankWatchdog) -> None:
        self._gloo = gloo
        self._watchdog = watchdog

    def send(self, kind: int, arrays: Arrays) -> None:
        """Broadcasts a message from the driver to the workers, which call `receive`."""
        contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        payload = safetensors.numpy.save(contiguous)
        self._broadcast(torch.tensor([kind, len(payload)], device="cpu"))
        self._broadcast(_bytes_to_tensor(payload))

    def receive(self, on_poll: Callable[[], None]) -> tuple[int, Arrays]:
        """Returns the kind and the arrays of the driver's next message.

        The rank counts as idle until one comes, and calls `on_poll` a few times a second.
        """
        header = torch.empty(2, dtype=torch.int64)
        with self._watchdog.state("idle"):
            self._broadcast(header, on_poll)
        kind, num_bytes = header.tolist()
        payload = torch.empty(num_bytes, dtype=torch.uint8)
        self._broadcast(payload)
        return kind, safetensors.numpy.load(payload.numpy().tobytes())

    def all_gather_object(self, value: Any) -> list[Any]:
        """Returns every rank's value, in the order of the ranks. The values travel as JSON."""
        text = json.dumps(value).encode()
        lengths = self._all_gather(torch.tensor([len(text)], device="cpu"))
        max_length = max(int(length) for length in lengths)
        texts = self._all_gather(_bytes_to_tensor(text.ljust(max_length)))
        return [json.loads(padded.numpy().tobytes()) for padded in texts]

    def all_gather_direct(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Returns every rank's tensor, after one round in which each sends it to all the others.

        Unlike the other calls it does not poll, so only the group's end can cut its wait short.
        """
        own_rank = self._gloo.rank()
        ranks = range(self._gloo.size())
        peers = [rank for rank in ranks if rank != own_rank]
        tensors = [tensor if rank == own_rank else torch.empty_like(tensor) for rank in ranks]
        with self._watchdog.state("waiting"), _as_network_error():
            receives = [self._gloo.recv([tensors[peer]], peer, 0) for peer in peers]
            sends = [self._gloo.send([tensor], peer, 0) for peer in peers]
            for work in receives + sends:
                work.wait(NO_TIMEOUT)
        return tensors

    def run_collective(
        self,
        name: str,
        options: Any,
        *tensors: list[Any],
        on_poll: Callable[[], None] | None = None,
    ) -> None:
        """Calls the Gloo backend's method `name`, and waits until that collective has finished."""
        options.timeout = NO_TIMEOUT
        work = getattr(self._gloo, name)(*tensors, options)
        with self._watchdog.state("waiting"):
            while not _wait_briefly(work):
                self._watchdog.raise_if_ended()
                if on_poll:
                    on_poll()
        with _as_network_error():
            work.wait()  # raises the collective's error, if it failed

    def _broadcast(self, tensor: torch.Tensor, on_poll: Callable[[], None] | None = None) -> None:
        self.run_collective("broadcast", dist.BroadcastOptions(), [tensor], on_poll=on_poll)

    def _all_gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        tensors = [torch.empty_like(tensor) for _ in range(self._gloo.size())]
        options = dist.distributed_c10d.AllgatherOptions()
        self.run_collective("allgather", options, [tensors], [tensor])
        return tensors


@contextmanager
def _as_network_error() -> Iterator[None]:
    """Turns Gloo's plain RuntimeErrors, which would pass for this rank's own, into DistErrors."""
    try:
        yield
    except RuntimeError as error:
        raise dist.DistNetworkError(str(error)) from error


def _wait_briefly(work: Any) -> bool:
    """Waits for a collective for one poll interval. Returns whether it has finished or failed."""
    with suppress(RuntimeError):  # raised both when it has failed and when this wait times out
        work.wait(_POLL_INTERVAL)
    return bool(work.is_completed())


def _bytes_to_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
