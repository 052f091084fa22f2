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
from turnout.distributed.cpu_group import CPUGroup
from turnout.distributed.group import GraphHolder, Group
from turnout.distributed.rank_info import RankInfo, RankProcess
from turnout.distributed.rendezvous import dist
from turnout.distributed.watchdog import RankWatchdog
from turnout.distributed.worker_process import WorkerProcess
from turnout.platforms.device import Device
from turnout.platforms.threads import usable_threads

# Bytes. Gloo's ring takes several rounds, on a thread of its own. On a 16-core host, a sum of 2 KiB took it 370 µs for
# two ranks and 860 for four, and sending the parts directly 60 and 180.
_SMALL_SUM = 256 << 10
_ABORTING = 3.0  # seconds
_VERDICT = 5.0  # seconds for the watch to say whose fault a broken collective is
logger = logging.getLogger(__name__)


class TPGroup(Group):
    """The ranks that this one has started end with it."""

    def __init__(
        self, config: EngineConfig, place: RankInfo, on_unheard: Callable[[str], None]
    ) -> None:
        if not dist.is_available():
            raise ValueError(
                "tensor_parallel_size needs torch.distributed, which this build of PyTorch lacks"
            )
        store, self.rank_info = rendezvous.open_store(place)
        followers: dict[int, WorkerProcess] = {}
        try:
            for rank in range(1, place.world_size) if place.starts_others else ():
                theirs = replace(self.rank_info, rank=rank, local_rank=rank)
                followers[rank] = WorkerProcess(config, theirs, usable_threads())
            self._store, self._members = rendezvous.roll_call(store, place, followers)
            pulses, gloo = (
                rendezvous.connect(self._store, name, self._members, place)
                for name in ("pulses", "host")
            )
        except BaseException:
            try:
                rendezvous.check_alive(followers)  # which is the better explanation
            finally:
                _end_all(followers)
            raise
        self._device: Any = (
            None  # the devices' own backend; without one, tensors go by way of the host
        )
        self._graph_holders: weakref.WeakSet[GraphHolder] = weakref.WeakSet()
        self._timeout, self._own = config.distributed_timeout_seconds, self._members[place.rank]
        self.watchdog = RankWatchdog(pulses, place, self._members, followers, on_unheard)
        self.watchdog.releases += [partial(_end_all, followers), partial(rendezvous.sever, gloo)]
        self.cpu_group = CPUGroup(gloo, self.watchdog)
        self._close = weakref.finalize(self, _close, self.watchdog, self._own)

    def connect(self, device: Device) -> int:
        identities = self.all_gather_object(device.identity)
        if len(set(identities)) == len(identities):
            store = dist.PrefixStore("device", self._store)
            self._device = device.collectives(
                store, self.rank_info.rank, self.rank_info.world_size, rendezvous.FOREVER
            )
        self.capturable = self._device is not None
        if self._device:
            self.watchdog.releases.append(partial(_abort, self._device, self._graph_holders))
            # Each kind of collective connects on first use, and takes its memory then.
            self.gather(self.broadcast(self.all_reduce(torch.zeros(1, device=device.torch))))
            with self.waiting():
                device.synchronize()
        elif device.torch.type != "cpu":
            why = (
                "share a device"
                if len(set(identities)) < len(identities)
                else "have no backend of their own"
            )
            logger.warning(
                "the ranks %s, so they talk over Gloo and capture no graphs, which is slow", why
            )
        return identities.count(device.identity)

    def all_gather_object(self, value: Any) -> list[Any]:
        return self.cpu_group.all_gather_object(value)

    def all_reduce(self, part: torch.Tensor) -> torch.Tensor:
        near = self._near(part)
        if not self._device and near.nbytes <= _SMALL_SUM:
            return part.copy_(torch.stack(self.cpu_group.swap(near)).sum(0))
        self._collective("allreduce", dist.AllreduceOptions(), [near])
        return part if near is part else part.copy_(near)

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """The first rank's values, in place."""
        near = self._near(tensor)
        self._collective("broadcast", dist.BroadcastOptions(), [near])
        return tensor if near is tensor else tensor.copy_(near)

    def gather(self, part: torch.Tensor) -> list[torch.Tensor]:
        near = self._near(part)
        parts = [] if self.rank_info.rank else [torch.empty_like(near) for _ in self._members]
        self._collective("gather", dist.GatherOptions(), [parts] if parts else [], [near])
        return [each.to(part.device) for each in parts]

    @contextmanager
    def working(self) -> Iterator[None]:
        if os.getpid() != self._own.pid:
            raise RuntimeError(
                "a split model cannot be used in a fork of the process that started it"
            )
        self.watchdog.check()
        try:
            with self.watchdog.doing("busy"):
                yield
        except BaseException as error:
            if isinstance(error, RuntimeError):  # which is how another rank's end shows here
                self.watchdog.check(_VERDICT if isinstance(error, dist.DistError) else 0)
            self.watchdog.close(f"{self._own} failed: {str(error) or type(error).__name__}")
            raise

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """For a device that may be waiting for the others. If the group has ended, what it made is worthless."""
        with self.watchdog.doing("waiting"):
            yield
        self.watchdog.check()

    @contextmanager
    def one_rank_at_a_time(self) -> Iterator[None]:
        hosts = [each.host for each in self._members]
        turn, turns = (
            hosts[: self.rank_info.rank].count(self._own.host),
            max(map(hosts.count, hosts)),
        )
        with self.watchdog.doing("idle"):
            for _ in range(turn):
                self.all_gather_object(None)
            yield
            for _ in range(turn, turns):
                self.all_gather_object(None)

    def report_progress(self) -> None:
        self.watchdog.advance()
        self.watchdog.check()

    def register_graphs(self, holder: GraphHolder) -> None:
        self._graph_holders.add(holder)

    def ready(self) -> None:
        self.watchdog.patience, self.watchdog.ready = self._timeout, True

    def on_sigterm(self, action: Callable[[RankProcess], None]) -> None:
        self.watchdog.on_sigterm = action

    def close(self) -> None:
        self._close()

    def _near(self, tensor: torch.Tensor) -> torch.Tensor:
        """Where the backend can reach it. The copy is made here, so that a device which hangs is this rank's fault."""
        return tensor if self._device else tensor.cpu()

    def _collective(self, name: str, options: Any, *tensors: list[Any]) -> None:
        if not self._device:
            self.cpu_group.run(name, options, *tensors)
            return
        options.asyncOp = False  # on the current stream, which the host does not wait for
        with self.watchdog.doing("waiting"):
            if work := getattr(self._device, name)(*tensors, options):
                work.wait()


def _end_all(followers: dict[int, WorkerProcess]) -> None:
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


def _close(watch: RankWatchdog, own: RankProcess) -> None:
    if os.getpid() == own.pid:  # and not a fork of it
        watch.close("" if watch.ready else f"{own} ended before the model had started")
