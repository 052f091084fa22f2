"""The rendezvous at which the ranks find one another, and their connections over Gloo.

No default process group is made, so a program can have one of its own, or two engines.
"""

import contextlib
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from turnout.distributed.rank_info import STARTUP_TIMEOUT, RankInfo, RankProcess
from turnout.distributed.worker_process import WorkerProcess
from turnout.process.timers import SilenceTimer
from turnout.validation import listed

dist: Any = torch.distributed  # its type stubs leave out much of it
# For collectives. The watchdog keeps the time instead, since it can tell which rank is late.
NO_TIMEOUT = timedelta(days=3650)

_LOOPBACK = "127.0.0.1"
_CONNECT_TIMEOUT = timedelta(seconds=60)  # once every rank has joined
_WARNING_DELAY = 30.0  # seconds before the user is told which ranks are missing
_POLL_INTERVAL = 0.02  # seconds
_UNUSED_TAG = 1
logger = logging.getLogger(__name__)


def open_store(rank_info: RankInfo) -> tuple[Any, RankInfo]:
    """Opens the key-value store that all ranks share. Returns it, and `rank_info` with its port.

    Without torchrun the driver hosts the store, and listens on loopback only.
    """
    timeout = timedelta(seconds=STARTUP_TIMEOUT)
    if rank_info.under_torchrun:
        driver = f"rank 0, at {os.environ['MASTER_ADDR']} port {os.environ['MASTER_PORT']}"
        with _waiting_for(lambda: driver):
            stores = dist.rendezvous(
                "env://", rank_info.rank, rank_info.world_size, timeout=timeout
            )
            store, _, _ = next(stores)
        return store, rank_info
    if not rank_info.is_driver:
        return dist.TCPStore(_LOOPBACK, rank_info.port, timeout=timeout), rank_info

    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        _LOOPBACK,
        port,
        timeout=timeout,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return store, replace(rank_info, port=port)


def join_group(
    store: Any,
    rank_info: RankInfo,
    workers: Iterable[WorkerProcess] = (),
    timeout: float = STARTUP_TIMEOUT,
) -> tuple[Any, list[RankProcess]]:
    """Waits until every rank has joined. Raises RuntimeError if one of `workers` exits first.

    Returns a store that no earlier group has used, and the process of each rank.
    """
    rendezvous = _Rendezvous(store, rank_info)
    timer = SilenceTimer(timeout)
    with _waiting_for(lambda: f"rank {listed(rendezvous.missing_ranks or [0])}"):
        while not timer.expired:
            rendezvous.poll()
            if not rendezvous.missing_ranks:
                return rendezvous.group_store, rendezvous.processes()
            raise_if_any_exited(workers)
            time.sleep(_POLL_INTERVAL)
            timer.tick(_POLL_INTERVAL)
    raise RuntimeError(f"rank {listed(rendezvous.missing_ranks)} did not join within {timeout:g} s")


class _Rendezvous:
    """One rank's side of the rendezvous.

    torchrun keeps its store when it restarts the ranks, so the store may hold the keys of dead
    ranks. Each group therefore uses a fresh prefix. A rank asks for that with a random nonce, and
    the driver answers under that nonce, so that no rank can take an old answer for its own.
    """

    def __init__(self, store: Any, rank_info: RankInfo) -> None:
        self.group_store: Any = None  # under the group's prefix, once the driver has answered
        self.missing_ranks = [0]
        self._store = dist.PrefixStore("turnout", store)
        self._rank_info = rank_info
        self._process = RankProcess.here(rank_info.rank)
        self._nonce = uuid.uuid4().hex  # the driver's is also the group's prefix

        num_joins = self._store.add(str(self._process), 1)
        if num_joins > 1:
            raise ValueError(
                "under torchrun, a program can start only one split model: "
                "the other processes serve that"
            )
        self._store.set(f"asks/{rank_info.rank}", self._nonce)

    def poll(self) -> None:
        """Takes the steps that are possible now, and updates `missing_ranks`."""
        if self._rank_info.is_driver:
            self._answer_requests()
        if self.group_store is None:
            self._register_if_answered()
        if self.group_store is not None:
            ranks = range(self._rank_info.world_size)
            self.missing_ranks = [rank for rank in ranks if not self.group_store.check([str(rank)])]

    def processes(self) -> list[RankProcess]:
        """Returns the process of each rank, once all have joined."""
        entries = [self.group_store.get(str(rank)) for rank in range(self._rank_info.world_size)]
        return [RankProcess(*json.loads(entry)) for entry in entries]

    def _answer_requests(self) -> None:
        for rank in self.missing_ranks:
            if self._store.check([f"asks/{rank}"]):
                nonce = self._store.get(f"asks/{rank}").decode()
                self._store.set(f"answers/{nonce}", self._nonce)

    def _register_if_answered(self) -> None:
        key = f"answers/{self._nonce}"
        if self._store.check([key]):
            prefix = self._store.get(key).decode()
            self.group_store = dist.PrefixStore(prefix, self._store)
            self.group_store.set(str(self._rank_info.rank), json.dumps(self._process))


def raise_if_any_exited(workers: Iterable[WorkerProcess]) -> None:
    """Raises RuntimeError with the exit reason of the first worker that has exited, if any has."""
    for worker in workers:
        if not worker.is_alive():
            raise RuntimeError(worker.exit_reason)


def connect_gloo(store: Any, name: str, rank_info: RankInfo) -> Any:
    """Returns a new Gloo backend that joins all ranks. Each backend needs a `name` of its own.

    Under torchrun a rank uses the address of its host name, unless GLOO_SOCKET_IFNAME is set.
    Otherwise it keeps to loopback.
    """
    gloo = dist.ProcessGroupGloo
    store = dist.PrefixStore(name, store)
    if not rank_info.under_torchrun:
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=_LOOPBACK)]
        options._timeout = _CONNECT_TIMEOUT
        return gloo(store, rank_info.rank, rank_info.world_size, options)
    try:
        return gloo(store, rank_info.rank, rank_info.world_size, _CONNECT_TIMEOUT)
    except RuntimeError as error:
        raise RuntimeError(
            f"{RankProcess.here(rank_info.rank)} cannot reach the other ranks; "
            f"set GLOO_SOCKET_IFNAME to the network interface that joins the machines: {error}"
        ) from error


def abort_gloo(gloo: Any) -> None:
    """Makes every call that waits on a Gloo backend fail.

    Gloo has no abort of its own, but a receive that times out closes its connections.
    """
    for peer in range(gloo.size()):
        if peer == gloo.rank():
            continue
        with contextlib.suppress(RuntimeError):
            work = gloo.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
            work.wait(timedelta(milliseconds=1))


@contextlib.contextmanager
def _waiting_for(describe_ranks: Callable[[], str]) -> Iterator[None]:
    """Warns if the block takes long, and says in a network error which ranks it waited for."""

    def warn() -> None:
        logger.warning("waiting for %s, for up to %g s", describe_ranks(), STARTUP_TIMEOUT)

    warning_timer = threading.Timer(_WARNING_DELAY, warn)
    warning_timer.start()
    try:
        yield
    except dist.DistError as error:
        raise RuntimeError(
            f"cannot reach rank 0's machine, while waiting for {describe_ranks()}: {error}"
        ) from error
    finally:
        warning_timer.cancel()
