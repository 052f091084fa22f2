"""Several ranks, joined by torch.distributed."""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from turnout import process
from turnout.config.engine import EngineConfig
from turnout.distributed import rendezvous
from turnout.distributed.cpu_group import HostLink
from turnout.distributed.group import GraphHolder, Group
from turnout.distributed.rank_info import Member, Place
from turnout.distributed.rendezvous import dist
from turnout.distributed.watchdog import Watch
from turnout.distributed.worker_process import Follower
from turnout.platforms.device import Device
from turnout.platforms.threads import usable_threads

# Bytes. Gloo's ring takes several rounds, on a thread of its own. On a 16-core host, a sum of 2 KiB took it 370 µs for
# two ranks and 860 for four, and sending the parts directly 60 and 180.
_SMALL_SUM = 256 << 10
_ABORTING = 3.0  # seconds
_VERDICT = 5.0  # seconds for the watch to say whose fault a broken collective is
logger = logging.getLogger(__name__)


class Connected(Group):
    """The ranks that this one has started end with it."""

    def __init__(self, config: EngineConfig, place: Place, on_unheard: Callable[[str], None]) -> None:
        if not dist.is_available():
            raise ValueError("tensor_parallel_size needs torch.distributed, which this build of PyTorch lacks")
        store, self.place = rendezvous.open_store(place)
        followers: dict[int, Follower] = {}
        try:
            for rank in range(1, place.count) if place.starts_others else ():
                theirs = replace(self.place, rank=rank, local_rank=rank)
                followers[rank] = Follower(config, theirs, usable_threads())
            self._store, self._members = rendezvous.roll_call(store, place, followers)
            pulses, gloo = (rendezvous.connect(self._store, name, self._members, place) for name in ("pulses", "host"))
        except BaseException:
            try:
                rendezvous.check_alive(followers)  # which is the better explanation
            finally:
                _end_all(followers)
            raise
        self._device: Any = None  # the devices' own backend; without one, tensors go by way of the host
        self._graph_holders: weakref.WeakSet[GraphHolder] = weakref.WeakSet()
        self._timeout, self._own = config.distributed_timeout_seconds, self._members[place.rank]
        self.watch = Watch(pulses, place, self._members, followers, on_unheard)
        self.watch.releases += [partial(_end_all, followers), partial(rendezvous.sever, gloo)]
        self.host = HostLink(gloo, self.watch)
        self._close = weakref.finalize(self, _close, self.watch, self._own)

    def connect(self, device: Device) -> int:
        identities = self.exchange(device.identity)
        if len(set(identities)) == len(identities):
            store = dist.PrefixStore("device", self._store)
            self._device = device.collectives(store, self.place.rank, self.place.count, rendezvous.FOREVER)
        self.capturable = self._device is not None
        if self._device:
            self.watch.releases.append(partial(_abort, self._device, self._graph_holders))
            # Each kind of collective connects on first use, and takes its memory then.
            self.gather(self.spread(self.sum(torch.zeros(1, device=device.torch))))
            with self.waiting():
                device.synchronize()
        elif device.torch.type != "cpu":
            why = "share a device" if len(set(identities)) < len(identities) else "have no backend of their own"
            logger.warning("the ranks %s, so they talk over Gloo and capture no graphs, which is slow", why)
        return identities.count(device.identity)

    def exchange(self, value: Any) -> list[Any]:
        return self.host.exchange(value)

    def sum(self, part: torch.Tensor) -> torch.Tensor:
        near = self._near(part)
        if not self._device and near.nbytes <= _SMALL_SUM:
            return part.copy_(torch.stack(self.host.swap(near)).sum(0))
        self._collective("allreduce", dist.AllreduceOptions(), [near])
        return part if near is part else part.copy_(near)

    def spread(self, tensor: torch.Tensor) -> torch.Tensor:
        """The first rank's values, in place."""
        near = self._near(tensor)
        self._collective("broadcast", dist.BroadcastOptions(), [near])
        return tensor if near is tensor else tensor.copy_(near)

    def gather(self, part: torch.Tensor) -> list[torch.Tensor]:
        near = self._near(part)
        parts = [] if self.place.rank else [torch.empty_like(near) for _ in self._members]
        self._collective("gather", dist.GatherOptions(), [parts] if parts else [], [near])
        return [each.to(part.device) for each in parts]

    @contextmanager
    def working(self) -> Iterator[None]:
        if os.getpid() != self._own.pid:
            raise RuntimeError("a split model cannot be used in a fork of the process that started it")
        self.watch.check()
        try:
            with self.watch.doing("busy"):
                yield
        except BaseException as error:
            if isinstance(error, RuntimeError):  # which is how another rank's end shows here
                self.watch.check(_VERDICT if isinstance(error, dist.DistError) else 0)
            self.watch.close(f"{self._own} failed: {str(error) or type(error).__name__}")
            raise

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """For a device that may be waiting for the others. If the group has ended, what it made is worthless."""
        with self.watch.doing("waiting"):
            yield
        self.watch.check()

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        hosts = [each.host for each in self._members]
        turn, turns = hosts[: self.place.rank].count(self._own.host), max(map(hosts.count, hosts))
        with self.watch.doing("idle"):
            for _ in range(turn):
                self.exchange(None)
            yield
            for _ in range(turn, turns):
                self.exchange(None)

    def advance(self) -> None:
        self.watch.advance()
        self.watch.check()

    def has_graphs_in(self, holder: GraphHolder) -> None:
        self._graph_holders.add(holder)

    def ready(self) -> None:
        self.watch.patience, self.watch.ready = self._timeout, True

    def on_sigterm(self, action: Callable[[Member], None]) -> None:
        self.watch.on_sigterm = action

    def close(self) -> None:
        self._close()

    def _near(self, tensor: torch.Tensor) -> torch.Tensor:
        """Where the backend can reach it. The copy is made here, so that a device which hangs is this rank's fault."""
        return tensor if self._device else tensor.cpu()

    def _collective(self, name: str, options: Any, *tensors: list[Any]) -> None:
        if not self._device:
            self.host.run(name, options, *tensors)
            return
        options.asyncOp = False  # on the current stream, which the host does not wait for
        with self.watch.doing("waiting"):
            if work := getattr(self._device, name)(*tensors, options):
                work.wait()


def _end_all(followers: dict[int, Follower]) -> None:
    for follower in followers.values():  # first all, since a GPU takes its time to let each go
        process.kill(follower.process)
    for follower in followers.values():
        follower.close()


def _abort(backend: Any, holders: Iterable[GraphHolder]) -> None:
    """NCCL frees a device that waits at once, but does not return while a graph holds one of its collectives."""
    aborting = threading.Thread(target=backend.abort, name="turnout-abort", daemon=True)
    aborting.start()
    for holder in list(holders):
        holder.graphs = []
    aborting.join(_ABORTING)


def _close(watch: Watch, own: Member) -> None:
    if os.getpid() == own.pid:  # and not a fork of it
        watch.close("" if watch.ready else f"{own} ended before the model had started")
