"""Ends the group when a rank fails, dies or hangs, and gives every rank the same reason.

The first rank swaps pulses with each of the others, on threads and connections that carry nothing else. So they go on
while a rank's work is stuck, and the connection that breaks names the rank that has died.
"""

import json
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from turnout.distributed.heartbeats import Heartbeat, State, find_hang
from turnout.distributed.rank_info import STARTUP_TIMEOUT, RankInfo, RankProcess
from turnout.distributed.rendezvous import FOREVER, sever
from turnout.distributed.worker_process import WorkerProcess

_TICK = 0.25  # seconds between pulses
_FAREWELL = 2.0  # seconds for the others to hear of the end, and then for this rank's own work to
_LONGEST_REASON = 1000  # characters, of up to six bytes each in JSON
_PULSE_BYTES = 8192


class RankWatchdog:
    """`on_unheard` gets the reason for the end if this rank's work has not come to `check`: it is idle, or stuck."""

    def __init__(
        self,
        link: Any,
        place: RankInfo,
        members: list[RankProcess],
        followers: Mapping[int, WorkerProcess],
        on_unheard: Callable[[str], None],
    ) -> None:
        self.patience, self.terminated, self.ready = STARTUP_TIMEOUT, False, False
        self.releases: list[
            Callable[[], None]
        ] = []  # called at the end, to free whatever waits for another rank
        self.on_sigterm: Callable[[RankProcess], None] | None = (
            None  # of another rank; with None, that ends the group
        )
        self.reason: str | None = None
        self._link, self._place, self._members, self._followers = link, place, members, followers
        self._on_unheard, self._ending = on_unheard, threading.Lock()
        self._over, self._released, self._heard = (
            threading.Event(),
            threading.Event(),
            threading.Event(),
        )
        self._state: State = "idle"
        self._seconds = 0.0
        self._ticked, self._awake = (
            time.monotonic(),
            math.inf,
        )  # the seconds since this process last stood still
        peers = [0] if place.rank else range(1, place.world_size)
        self._pulses, self._silence = dict.fromkeys(peers, Heartbeat()), dict.fromkeys(peers, 0.0)
        self._talkers = [
            threading.Thread(target=self._talk, args=[peer], daemon=True) for peer in peers
        ]
        self._threads = [*self._talkers, threading.Thread(target=self._run, daemon=True)]
        for thread in self._threads:
            thread.start()

    @contextmanager
    def doing(self, state: State) -> Iterator[None]:
        before = self._state
        self._state, self._seconds = (
            before if (before, state) == ("idle", "waiting") else state,
            0.0,
        )
        try:
            yield
        finally:
            self._state, self._seconds = before, 0.0

    def advance(self) -> None:
        self._seconds = 0.0

    def end(self, reason: str) -> None:
        """The first reason holds. An empty one says that all went well."""
        with self._ending:
            self.reason = reason if self.reason is None else self.reason
        self._over.set()

    def close(self, reason: str) -> None:
        """End the group, and wait until the others know and those that this rank started are gone."""
        self._heard.set()
        self.end(reason)
        if (
            threading.current_thread() not in self._threads
        ):  # where the garbage collector may call it
            self._released.wait(30)

    def check(self, within: float = 0) -> None:
        """Raise the reason, if the group has ended or does so `within` some seconds."""
        if self._over.is_set() or (within and self._over.wait(within)):
            self.close("")
            raise RuntimeError(self.reason or "the ranks have ended") from None

    def _pulse(self) -> Heartbeat:
        end = self.reason and self.reason[:_LONGEST_REASON].encode(errors="replace").decode()
        return Heartbeat(self._state, self._seconds, self.patience, self.terminated, end)

    def _talk(self, peer: int) -> None:
        """Until each has said that it ends, since closing the connection may drop what is on its way."""
        while True:
            told = self._pulse()
            try:
                heard = self._swap(peer, told)
            except RuntimeError:
                if not self._over.is_set():
                    self.end(self._loss(peer))
                return
            self._take(peer, heard)
            if told.end is not None and heard.end is not None:
                return
            self._over.wait(_TICK)

    def _loss(self, peer: int) -> str:
        if peer in self._followers:
            return self._followers[peer].exit_reason
        if (
            self._awake < _FAREWELL or time.monotonic() - self._ticked > self.patience
        ):  # so the others have left
            return (
                f"{self._members[self._place.rank]} stood still for more than {self.patience:g} s"
            )
        return f"{self._members[peer]} died, or was cut off"

    def _swap(self, peer: int, pulse: Heartbeat) -> Heartbeat:
        sent = bytearray(json.dumps(pulse, ensure_ascii=False).encode().ljust(_PULSE_BYTES))
        received = bytearray(_PULSE_BYTES)
        theirs, ours = (torch.frombuffer(each, dtype=torch.uint8) for each in (received, sent))
        for work in (self._link.recv([theirs], peer, 0), self._link.send([ours], peer, 0)):
            work.wait(FOREVER)
        return Heartbeat(*json.loads(received))

    def _take(self, peer: int, pulse: Heartbeat) -> None:
        if pulse.end is not None:
            self.end(pulse.end)
        elif pulse.terminated and not self._pulses[peer].terminated:
            if self.on_sigterm:
                self.on_sigterm(self._members[peer])
            else:
                self.end(f"{self._members[peer]} got SIGTERM")
        self._pulses[peer], self._silence[peer] = pulse, 0.0
        if peer == 0:
            self.patience = pulse.patience

    def _run(self) -> None:
        while not self._over.wait(_TICK):
            gap = time.monotonic() - self._ticked
            seconds = min(gap, 2 * _TICK)  # a process that was suspended blames no one
            self._awake = 0.0 if gap > self.patience else self._awake + seconds
            self._ticked += gap
            self._seconds += seconds
            for peer in self._silence:
                self._silence[peer] += seconds
            if fault := self._fault():
                self.end(fault)
        deadline = time.monotonic() + _FAREWELL
        for talker in self._talkers:
            talker.join(max(deadline - time.monotonic(), 0))
        try:
            for release in self.releases:
                release()
            sever(self._link)
            for talker in (
                self._talkers
            ):  # one that returned from PyTorch as Python exits would abort the process
                talker.join(_FAREWELL)
        finally:
            self._released.set()
        if not self._heard.wait(_FAREWELL):
            self._on_unheard(self.reason or "")

    def _fault(self) -> str | None:
        if (
            self._place.rank and not self._place.launched
        ):  # its parent may rest under Ctrl-Z or a debugger
            return None
        for peer in (peer for peer, seconds in self._silence.items() if seconds > self.patience):
            return f"{self._members[peer]} hangs, or was cut off: it has not answered for {self.patience:g} s"
        pulses = {
            rank: each._replace(seconds=min(each.seconds, self._awake))
            for rank, each in self._pulses.items()
        }
        return (
            None
            if self._place.rank
            else find_hang({0: self._pulse(), **pulses}, self._members, self.patience)
        )
