"""How the ranks find one another, and their connections over Gloo.

No default process group is made, so a program can have its own, or two engines.
"""

import contextlib
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from turnout.distributed.rank_info import STARTUP_TIMEOUT, RankInfo, RankProcess
from turnout.distributed.worker_process import WorkerProcess
from turnout.validation import listed

dist: Any = torch.distributed  # whose stubs leave out much of it
FOREVER = timedelta(days=3650)  # the watch keeps the time, since it can tell who is late
_LOOPBACK = "127.0.0.1"
_CONNECTING = timedelta(seconds=60)  # once all are there
_QUIET = 30.0  # seconds before the user is told who is missing
_POLL = 0.02  # seconds
_UNUSED_TAG = 1
logger = logging.getLogger(__name__)


def open_store(place: RankInfo) -> tuple[Any, RankInfo]:
    """With the place, which now has its port if it had none. One machine's ranks listen on loopback alone."""
    patience = timedelta(seconds=STARTUP_TIMEOUT)
    if place.launched:
        with _waiting_for(
            lambda: "rank 0, at {MASTER_ADDR} port {MASTER_PORT}".format_map(os.environ)
        ):
            return next(dist.rendezvous("env://", place.rank, place.world_size, timeout=patience))[
                0
            ], place
    if place.rank:
        return dist.TCPStore(_LOOPBACK, place.port, timeout=patience), place
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    options = dict(is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    return dist.TCPStore(_LOOPBACK, port, timeout=patience, **options), replace(place, port=port)


def roll_call(
    store: Any, place: RankInfo, followers: Mapping[int, WorkerProcess]
) -> tuple[Any, list[RankProcess]]:
    """Wait for every rank. Returns them, and a part of the store that no earlier group has used.

    torchrun keeps its store when it restarts the ranks, so each asks the first for that part, with a word of its own.
    """
    own, word, store = (
        RankProcess.here(place.rank),
        uuid.uuid4().hex,
        dist.PrefixStore("turnout", store),
    )
    if store.add(str(own), 1) > 1:
        raise ValueError(
            "under torchrun, a program can start only one split model: the other processes serve that"
        )
    store.set(f"asks/{place.rank}", word)
    missing, part = [0], None
    with _waiting_for(lambda: f"rank {listed(missing or [0])}"):
        for _ in range(
            round(STARTUP_TIMEOUT / _POLL)
        ):  # so that time spent suspended does not count
            for rank in (
                rank for rank in missing if not place.rank and store.check([f"asks/{rank}"])
            ):
                store.set(f"answers/{store.get(f'asks/{rank}').decode()}", word)
            if part is None and store.check([f"answers/{word}"]):
                part = dist.PrefixStore(store.get(f"answers/{word}").decode(), store)
                part.set(str(place.rank), json.dumps(own))
            if part and not (
                missing := [rank for rank in range(place.world_size) if not part.check([str(rank)])]
            ):
                return part, [
                    RankProcess(*json.loads(part.get(str(rank))))
                    for rank in range(place.world_size)
                ]
            check_alive(followers)
            time.sleep(_POLL)
    raise RuntimeError(f"rank {listed(missing)} did not join within {STARTUP_TIMEOUT:g} s")


def check_alive(followers: Mapping[int, WorkerProcess]) -> None:
    for follower in (each for each in followers.values() if each.process.poll() is not None):
        raise RuntimeError(follower.exit_reason)


def connect(store: Any, name: str, members: list[RankProcess], place: RankInfo) -> Any:
    """A Gloo backend. Several machines use the address of their host name, unless GLOO_SOCKET_IFNAME is set."""
    gloo = dist.ProcessGroupGloo
    arguments = dist.PrefixStore(name, store), place.rank, place.world_size
    if place.launched:
        try:
            return gloo(*arguments, _CONNECTING)
        except RuntimeError as error:
            cure = "set GLOO_SOCKET_IFNAME to the network interface that joins the machines"
            raise RuntimeError(
                f"{members[place.rank]} cannot reach the other ranks; {cure}: {error}"
            ) from error
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=_LOOPBACK)], _CONNECTING
    return gloo(*arguments, options)


def sever(backend: Any) -> None:
    """Fail all that waits on a Gloo backend. It has no abort, but a receive that times out closes its connections."""
    for peer in set(range(backend.size())) - {backend.rank()}:
        with contextlib.suppress(RuntimeError):
            backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(
                timedelta(milliseconds=1)
            )


@contextlib.contextmanager
def _waiting_for(whom: Callable[[], str]) -> Iterator[None]:
    notice = threading.Timer(
        _QUIET, lambda: logger.warning("waiting for %s, for up to %g s", whom(), STARTUP_TIMEOUT)
    )
    notice.start()
    try:
        yield
    except dist.DistError as error:
        raise RuntimeError(
            f"cannot reach rank 0's machine, while waiting for {whom()}: {error}"
        ) from error
    finally:
        notice.cancel()
