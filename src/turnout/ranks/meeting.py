"""How the ranks find one another, and their connections over Gloo.

No default process group is made, so a program can have its own, or two engines.
"""

import contextlib
import json
import logging
import socket
import time
from collections.abc import Mapping
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from turnout.ranks.followers import Follower
from turnout.ranks.place import START_PATIENCE, Member, Place

dist: Any = torch.distributed  # whose stubs leave out much of it
FOREVER = timedelta(days=3650)  # the watch keeps the time, since it can tell who is late
_LOOPBACK = "127.0.0.1"
_CONNECTING = timedelta(seconds=60)  # once all are there
_QUIET = 15.0  # seconds before the user is told who is missing
_UNUSED_TAG = 1
logger = logging.getLogger(__name__)


def open_store(place: Place) -> tuple[Any, Place]:
    """With the place, which now has its port if it had none. One machine's ranks listen on loopback alone."""
    patience = timedelta(seconds=START_PATIENCE)
    if place.launched:
        store, _, _ = next(dist.rendezvous("env://", place.rank, place.count, timeout=patience))
        return store, place
    if place.rank:
        return dist.TCPStore(_LOOPBACK, place.port, timeout=patience), place
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    options = dict(is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    return dist.TCPStore(_LOOPBACK, port, timeout=patience, **options), replace(place, port=port)


def roll_call(store: Any, place: Place, followers: Mapping[int, Follower]) -> tuple[Any, list[Member]]:
    """Wait for every rank. Returns them, and a part of the store that no earlier group has used."""
    own = Member.here(place.rank)
    if store.add(f"turnout/{own}", 1) > 1:
        raise ValueError("under torchrun, a program can start only one split model: the other processes serve that")
    store = dist.PrefixStore(f"turnout/{store.add(f'turnout/starts/{place.rank}', 1)}", store)  # torchrun can restart
    store.set(str(place.rank), json.dumps(own))
    start, quiet = time.monotonic(), place.launched
    while missing := [str(rank) for rank in range(place.count) if not store.check([str(rank)])]:
        for follower in (each for each in followers.values() if each.process.poll() is not None):
            raise RuntimeError(follower.obituary())
        if (waited := time.monotonic() - start) > START_PATIENCE:
            raise RuntimeError(f"rank {', '.join(missing)} did not join within {START_PATIENCE:g} s")
        if quiet and waited > _QUIET:
            quiet = False
            logger.warning("waiting for rank %s, for up to %g s", ", ".join(missing), START_PATIENCE)
        time.sleep(0.05)
    return store, [Member(*json.loads(store.get(str(rank)))) for rank in range(place.count)]


def connect(store: Any, name: str, members: list[Member], place: Place) -> Any:
    """A Gloo backend. Several machines use the address of their host name, unless GLOO_SOCKET_IFNAME is set."""
    gloo = dist.ProcessGroupGloo
    arguments = dist.PrefixStore(name, store), place.rank, place.count
    if place.launched:
        try:
            return gloo(*arguments, _CONNECTING)
        except RuntimeError as error:
            cure = "set GLOO_SOCKET_IFNAME to the network interface that joins the machines"
            raise RuntimeError(f"{members[place.rank]} cannot reach the other ranks; {cure}: {error}") from error
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=_LOOPBACK)], _CONNECTING
    return gloo(*arguments, options)


def sever(backend: Any) -> None:
    """Fail all that waits on a Gloo backend. It has no abort, but a receive that times out closes its connections."""
    for peer in set(range(backend.size())) - {backend.rank()}:
        with contextlib.suppress(RuntimeError):
            backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
