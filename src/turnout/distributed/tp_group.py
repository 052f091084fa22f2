"""A tensor-parallel group of several ranks, on torch.distributed.

Tensors go through the devices' own backend (NCCL on CUDA) where there is one, and otherwise through
Gloo on the hosts. Control messages and heartbeats always use Gloo, on separate connections.
"""

import logging
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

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
from turnout.process.child import close_all

# Up to this size, an all-reduce on the hosts sends each tensor directly to every rank. Gloo's ring
# takes several rounds, on a thread of its own. For 2 KiB on a 16-core host, the ring took 370 µs
# with two ranks and 860 µs with four, and direct sends took 60 and 180 µs.
_MAX_DIRECT_ALL_REDUCE_BYTES = 256 << 10
_ABORT_TIMEOUT = 3.0  # seconds
_DIAGNOSIS_TIMEOUT = 5.0  # seconds for the watchdog to say whose fault a broken collective is
logger = logging.getLogger(__name__)


class TPGroup(Group):
    """One rank's membership of a group of several. `Group` documents the methods.

    Without torchrun the driver starts the workers itself, and they end with its group.
    `on_failure` gets the reason if the group ends while no call is running that could raise it.
    """

    def __init__(
        self, config: EngineConfig, rank_info: RankInfo, on_failure: Callable[[str], None]
    ) -> None:
        if not dist.is_available():
            raise ValueError(
                "tensor_parallel_size needs torch.distributed, which this build of PyTorch lacks"
            )
        store, self.rank_info = rendezvous.open_store(rank_info)
        with _start_workers(config, self.rank_info) as workers:
            self._store, self._processes = rendezvous.join_group(store, rank_info, workers.values())
            heartbeat_gloo = rendezvous.connect_gloo(self._store, "heartbeats", rank_info)
            host_gloo = rendezvous.connect_gloo(self._store, "host", rank_info)

        self._this_process = self._processes[rank_info.rank]
        self._timeout = config.distributed_timeout_seconds
        self._device_backend: Any = None  # without one, tensors go by way of the host
        self._graph_holders: weakref.WeakSet[GraphHolder] = weakref.WeakSet()
        self._is_ready = threading.Event()

        self.watchdog = RankWatchdog(
            heartbeat_gloo, rank_info, self._processes, workers, on_failure
        )
        self.watchdog.add_cleanup(partial(close_all, workers.values()))
        self.watchdog.add_cleanup(partial(rendezvous.abort_gloo, host_gloo))
        self.cpu_group = CPUGroup(host_gloo, self.watchdog)
        # Nothing that the watchdog or this finalizer holds may refer back to the group.
        self._finalizer = weakref.finalize(
            self, _close_group, self.watchdog, self._this_process, self._is_ready
        )

    def connect(self, device: Device) -> int:
        identities = self.all_gather_object(device.identity)
        ranks_share_a_device = len(set(identities)) < len(identities)
        if not ranks_share_a_device:
            self._device_backend = device.collectives(
                dist.PrefixStore("device", self._store),
                self.rank_info.rank,
                self.rank_info.world_size,
                rendezvous.NO_TIMEOUT,
            )
        self.capturable = self._device_backend is not None
        if self._device_backend:
            abort = partial(_abort_device_backend, self._device_backend, self._graph_holders)
            self.watchdog.add_cleanup(abort)
            self._warm_up(device)
        elif device.torch.type != "cpu":
            cause = "share a device" if ranks_share_a_device else "have no backend of their own"
            logger.warning(
                "the ranks %s, so they talk over Gloo and capture no graphs, which is slow", cause
            )
        return identities.count(device.identity)

    def all_gather_object(self, value: Any) -> list[Any]:
        return self.cpu_group.all_gather_object(value)

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        staged = self._stage(tensor)
        if not self._device_backend and staged.nbytes <= _MAX_DIRECT_ALL_REDUCE_BYTES:
            addends = self.cpu_group.all_gather_direct(staged)
            return tensor.copy_(torch.stack(addends).sum(0))
        self._run_collective("allreduce", dist.AllreduceOptions(), [staged])
        return tensor if staged is tensor else tensor.copy_(staged)

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Overwrites a tensor with the driver's values, and returns it."""
        staged = self._stage(tensor)
        self._run_collective("broadcast", dist.BroadcastOptions(), [staged])
        return tensor if staged is tensor else tensor.copy_(staged)

    def gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        staged = self._stage(tensor)
        if not self.rank_info.is_driver:
            self._run_collective("gather", dist.GatherOptions(), [], [staged])
            return []
        outputs = [torch.empty_like(staged) for _ in self._processes]
        self._run_collective("gather", dist.GatherOptions(), [outputs], [staged])
        return [output.to(tensor.device) for output in outputs]

    def barrier(self) -> None:
        """Waits until every rank's host has come here."""
        self.all_gather_object(None)

    @contextmanager
    def working(self) -> Iterator[None]:
        if os.getpid() != self._this_process.pid:
            raise RuntimeError(
                "a split model cannot be used in a fork of the process that started it"
            )
        self.watchdog.raise_if_ended()
        try:
            with self.watchdog.state("busy"):
                yield
        except BaseException as error:
            # Another rank's end shows here as a RuntimeError. The watchdog has the real reason.
            if isinstance(error, dist.DistError):
                self.watchdog.raise_if_ended(_DIAGNOSIS_TIMEOUT)
            elif isinstance(error, RuntimeError):
                self.watchdog.raise_if_ended()
            message = str(error) or type(error).__name__
            self.watchdog.close(f"{self._this_process} failed: {message}")
            raise

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks a wait for the device, which may in turn be waiting for other ranks.

        It raises an error afterwards if the group has ended, as the device's results are then junk.
        """
        with self.watchdog.state("waiting"):
            yield
        self.watchdog.raise_if_ended()

    @contextmanager
    def one_rank_at_a_time(self) -> Iterator[None]:
        hosts = [process.host for process in self._processes]
        own_turn = hosts[: self.rank_info.rank].count(self._this_process.host)
        num_turns = max(Counter(hosts).values())
        # A barrier ends each turn, and every rank takes part in all of them.
        with self.watchdog.state("idle"):
            for _ in range(own_turn):
                self.barrier()
            yield
            for _ in range(own_turn, num_turns):
                self.barrier()

    def report_progress(self) -> None:
        self.watchdog.record_progress()
        self.watchdog.raise_if_ended()

    def register_graphs(self, holder: GraphHolder) -> None:
        self._graph_holders.add(holder)

    def ready(self) -> None:
        self.watchdog.timeout = self._timeout
        self._is_ready.set()

    def on_sigterm(self, handler: Callable[[RankProcess], None]) -> None:
        self.watchdog.on_sigterm = handler

    def close(self) -> None:
        self._finalizer()

    def _warm_up(self, device: Device) -> None:
        """Runs each kind of collective once, as it connects and takes its memory on first use."""
        tensor = torch.zeros(1, device=device.torch)
        self.all_reduce(tensor)
        self.broadcast(tensor)
        self.gather(tensor)
        with self.waiting():
            device.synchronize()

    def _stage(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the tensor where the backend can reach it, which for Gloo is on the host.

        It is copied before the rank starts to wait, so a device that hangs is blamed on this rank.
        """
        return tensor if self._device_backend else tensor.cpu()

    def _run_collective(self, name: str, options: Any, *tensors: list[Any]) -> None:
        """Calls the method `name` of the devices' backend, or else of Gloo."""
        if not self._device_backend:
            self.cpu_group.run_collective(name, options, *tensors)
            return
        options.asyncOp = False  # it runs on the current stream, which the host does not wait for
        with self.watchdog.state("waiting"):
            work = getattr(self._device_backend, name)(*tensors, options)
            if work:
                work.wait()


@contextmanager
def _start_workers(config: EngineConfig, rank_info: RankInfo) -> Iterator[dict[int, WorkerProcess]]:
    """Starts the workers if that is this rank's job, and ends them again if the block fails."""
    workers: dict[int, WorkerProcess] = {}
    try:
        if rank_info.starts_workers:
            for rank in range(1, rank_info.world_size):
                worker_rank_info = replace(rank_info, rank=rank, local_rank=rank)
                workers[rank] = WorkerProcess(config, worker_rank_info, usable_threads())
        yield workers
    except BaseException:
        try:
            rendezvous.raise_if_any_exited(workers.values())  # that is the better explanation
        finally:
            close_all(workers.values())
        raise


def _abort_device_backend(backend: Any, graph_holders: Iterable[GraphHolder]) -> None:
    """Aborts the devices' collectives, and drops the graphs that hold any.

    NCCL's abort frees a waiting device at once, but does not return while such a graph exists.
    """
    abort_thread = threading.Thread(target=backend.abort, name="turnout-abort", daemon=True)
    abort_thread.start()
    for holder in list(graph_holders):
        holder.graphs = []
    abort_thread.join(_ABORT_TIMEOUT)


def _close_group(watchdog: RankWatchdog, owner: RankProcess, is_ready: threading.Event) -> None:
    """Ends a group that is closed or collected, unless that happens in a fork of its process."""
    if os.getpid() == owner.pid:
        watchdog.close("" if is_ready.is_set() else f"{owner} ended before the model had started")
