"""Ends the group when a rank fails, dies or hangs, and gives every rank the same reason.

The driver exchanges heartbeats with each worker, on threads and Gloo connections that carry nothing
else. So heartbeats go on while a rank's work is stuck, and a connection that breaks names the rank
that has died.
"""

import json
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch

from turnout.distributed.rank_info import STARTUP_TIMEOUT, RankInfo, RankProcess
from turnout.distributed.rendezvous import NO_TIMEOUT, abort_gloo
from turnout.distributed.worker_process import WorkerProcess
from turnout.process.timers import LoopClock, SilenceTimer

# A rank is "waiting" while it waits for other ranks. It is also "idle" during work that may take
# any time, such as a download or the kernel trial.
RankState = Literal["idle", "busy", "waiting"]

_HEARTBEAT_INTERVAL = 0.25  # seconds
_HEARTBEAT_BYTES = 8192
_MAX_REASON_CHARACTERS = 1000  # of up to six bytes each in JSON
# Seconds for the other ranks to learn of the end, and then for this rank's own work to notice it.
_GRACE_PERIOD = 2.0
_CLEANUP_TIMEOUT = 30.0  # seconds
# Multiples of the timeout, for a group in which no rank is busy, and for one in which no rank waits
# for the busy ones. One layer of a tower can take minutes on a CPU.
_ALL_WAITING_FACTOR = 2
_ALL_BUSY_FACTOR = 10


class RankHeartbeat(NamedTuple):
    """What a rank reports about itself, several times a second."""

    state: RankState = "idle"
    seconds: float = 0.0  # spent in that state without progress
    timeout: float = 0.0  # the workers adopt the driver's
    got_sigterm: bool = False  # the rank works on, so that a server can drain
    exit_reason: str | None = None  # set once the group ends; empty after a clean shutdown


def find_hang(
    heartbeats: Mapping[int, RankHeartbeat], processes: Sequence[RankProcess], timeout: float
) -> str | None:
    """Returns an error message if the ranks' latest heartbeats show a hang, and otherwise None."""
    busy = {rank: beat.seconds for rank, beat in heartbeats.items() if beat.state == "busy"}
    waiting = {rank: beat.seconds for rank, beat in heartbeats.items() if beat.state == "waiting"}
    longest_wait = max(waiting.values(), default=0.0)

    if not busy:
        limit = _ALL_WAITING_FACTOR * timeout
        if longest_wait <= limit:
            return None
        names = ", ".join(str(processes[rank]) for rank in sorted(waiting))
        return f"a device or a link between ranks hangs: {names} waited for {limit:g} s"

    slowest = max(busy, key=lambda rank: busy[rank])
    if busy[slowest] > timeout and longest_wait > timeout:
        return f"{processes[slowest]} hangs: another rank has waited for it for {timeout:g} s"
    limit = _ALL_BUSY_FACTOR * timeout
    if busy[slowest] > limit:
        return f"{processes[slowest]} hangs: it has made no progress for {limit:g} s"
    return None


class _Peer:
    """What this rank knows of a rank with which it exchanges heartbeats."""

    def __init__(self, process: RankProcess) -> None:
        self.process = process
        self.heartbeat = RankHeartbeat()
        self.silence = SilenceTimer(STARTUP_TIMEOUT)


class RankWatchdog:
    """One rank's watchdog. It runs a heartbeat thread for each peer, and one monitor thread.

    When the group ends, the rank's work learns of it from `raise_if_ended`. If the work is idle or
    stuck and does not make that call soon, `on_failure` gets the reason instead.
    """

    def __init__(
        self,
        gloo: Any,
        rank_info: RankInfo,
        processes: list[RankProcess],
        workers: Mapping[int, WorkerProcess],
        on_failure: Callable[[str], None],
    ) -> None:
        """Starts the threads. `workers` are the child processes of this rank, if it has any."""
        self.timeout = STARTUP_TIMEOUT
        # Why the group has ended: None until it has, and empty after a clean shutdown.
        self.reason: str | None = None
        # Called when another rank gets SIGTERM. Without a handler, that ends the group.
        self.on_sigterm: Callable[[RankProcess], None] | None = None

        self._gloo = gloo
        self._rank_info = rank_info
        self._processes = processes
        self._workers = workers
        self._on_failure = on_failure
        self._cleanups: list[Callable[[], None]] = []

        self._state: RankState = "idle"
        self._seconds_in_state = 0.0
        self._got_sigterm = False
        self._clock = LoopClock(_HEARTBEAT_INTERVAL)
        self._seconds_since_resume = math.inf  # from the last suspension of this process

        self._reason_lock = threading.Lock()
        self._ended = threading.Event()
        self._acknowledged = threading.Event()  # this rank's work knows of the end
        self._cleaned_up = threading.Event()

        peer_ranks = range(1, rank_info.world_size) if rank_info.is_driver else [0]
        self._peers = {rank: _Peer(processes[rank]) for rank in peer_ranks}
        self._heartbeat_threads = [
            threading.Thread(target=self._heartbeat_loop, args=[peer], daemon=True)
            for peer in self._peers.values()
        ]
        monitor_thread = threading.Thread(target=self._monitor_loop, daemon=True)
        self._threads = [*self._heartbeat_threads, monitor_thread]
        for thread in self._threads:
            thread.start()

    # Calls from the rank's own work.

    @contextmanager
    def state(self, state: RankState) -> Iterator[None]:
        """Puts this rank in a state for the block. An idle rank that waits stays idle."""
        previous = self._state
        self._state = "idle" if previous == "idle" and state == "waiting" else state
        self._seconds_in_state = 0.0
        try:
            yield
        finally:
            self._state = previous
            self._seconds_in_state = 0.0

    def record_progress(self) -> None:
        """Records that long work in one state has advanced."""
        self._seconds_in_state = 0.0

    def record_sigterm(self) -> None:
        """Records that this rank got SIGTERM, which the next heartbeat passes on."""
        self._got_sigterm = True

    def add_cleanup(self, cleanup: Callable[[], None]) -> None:
        """Has `cleanup` called when the group ends, to release what waits for another rank."""
        self._cleanups.append(cleanup)

    def raise_if_ended(self, timeout: float = 0) -> None:
        """Raises the reason if the group has ended, or ends within `timeout` seconds."""
        if self._ended.is_set() or (timeout and self._ended.wait(timeout)):
            self.close("")
            raise RuntimeError(self.reason or "the ranks have ended") from None

    def close(self, reason: str) -> None:
        """Ends the group, and waits until the others know and this rank's children are gone."""
        self._acknowledged.set()
        self._end(reason)
        # The garbage collector may call this on one of the watchdog's own threads.
        if threading.current_thread() not in self._threads:
            self._cleaned_up.wait(_CLEANUP_TIMEOUT)

    def _end(self, reason: str) -> None:
        """Marks the group as ended. The first reason holds."""
        with self._reason_lock:
            if self.reason is None:
                self.reason = reason
        self._ended.set()

    # The heartbeat threads.

    def _heartbeat_loop(self, peer: _Peer) -> None:
        """Exchanges heartbeats with a peer until both have said that the group ends.

        Neither may stop earlier, because closing the connection can drop a message on its way.
        """
        while True:
            sent = self._own_heartbeat()
            try:
                received = self._exchange(peer.process.rank, sent)
            except RuntimeError:
                if not self._ended.is_set():
                    self._end(self._explain_disconnect(peer.process))
                return
            self._handle_heartbeat(peer, received)
            if sent.exit_reason is not None and received.exit_reason is not None:
                return
            self._ended.wait(_HEARTBEAT_INTERVAL)

    def _own_heartbeat(self) -> RankHeartbeat:
        reason = self.reason
        if reason:  # it must fit the buffer, and be valid UTF-8
            reason = reason[:_MAX_REASON_CHARACTERS].encode(errors="replace").decode()
        return RankHeartbeat(
            state=self._state,
            seconds=self._seconds_in_state,
            timeout=self.timeout,
            got_sigterm=self._got_sigterm,
            exit_reason=reason,
        )

    def _exchange(self, rank: int, heartbeat: RankHeartbeat) -> RankHeartbeat:
        """Sends a heartbeat to a rank, and returns that rank's own."""
        text = json.dumps(heartbeat, ensure_ascii=False)
        outgoing = bytearray(text.encode().ljust(_HEARTBEAT_BYTES))
        incoming = bytearray(_HEARTBEAT_BYTES)
        receiving = self._gloo.recv([torch.frombuffer(incoming, dtype=torch.uint8)], rank, 0)
        sending = self._gloo.send([torch.frombuffer(outgoing, dtype=torch.uint8)], rank, 0)
        receiving.wait(NO_TIMEOUT)
        sending.wait(NO_TIMEOUT)
        return RankHeartbeat(*json.loads(incoming))

    def _handle_heartbeat(self, peer: _Peer, heartbeat: RankHeartbeat) -> None:
        if heartbeat.exit_reason is not None:
            self._end(heartbeat.exit_reason)
        elif heartbeat.got_sigterm and not peer.heartbeat.got_sigterm:
            if self.on_sigterm:
                self.on_sigterm(peer.process)
            else:
                self._end(f"{peer.process} got SIGTERM")
        peer.heartbeat = heartbeat
        peer.silence.reset()
        if not self._rank_info.is_driver:
            self.timeout = heartbeat.timeout

    def _explain_disconnect(self, peer: RankProcess) -> str:
        """Returns the reason for the group's end after the connection to a peer has broken."""
        if peer.rank in self._workers:
            return self._workers[peer.rank].exit_reason
        # If this process was suspended for too long, it is the others that have given up on it.
        has_just_resumed = (
            self._seconds_since_resume < _GRACE_PERIOD
            or self._clock.seconds_since_tick > self.timeout
        )
        if has_just_resumed:
            this_process = self._processes[self._rank_info.rank]
            return f"{this_process} stood still for more than {self.timeout:g} s"
        return f"{peer} died, or was cut off"

    # The monitor thread.

    def _monitor_loop(self) -> None:
        """Looks for hangs until the group ends, and then cleans up."""
        while not self._ended.wait(_HEARTBEAT_INTERVAL):
            self._advance_timers()
            hang = self._detect_hang()
            if hang:
                self._end(hang)
        self._clean_up()
        if not self._acknowledged.wait(_GRACE_PERIOD):
            self._on_failure(self.reason or "")

    def _advance_timers(self) -> None:
        if self._clock.seconds_since_tick > self.timeout:
            self._seconds_since_resume = 0.0
        seconds = self._clock.tick()
        self._seconds_since_resume += seconds
        self._seconds_in_state += seconds
        for peer in self._peers.values():
            peer.silence.timeout = self.timeout
            peer.silence.tick(seconds)

    def _detect_hang(self) -> str | None:
        """Returns an error message if a peer is silent or, on the driver, if any rank hangs."""
        is_driver = self._rank_info.is_driver
        if not is_driver and not self._rank_info.under_torchrun:
            return None  # the driver is this rank's parent, and may be under Ctrl-Z or a debugger
        for peer in self._peers.values():
            if peer.silence.expired:
                symptom = f"it has not answered for {self.timeout:g} s"
                return f"{peer.process} hangs, or was cut off: {symptom}"
        if not is_driver:
            return None
        heartbeats = {0: self._own_heartbeat()}
        for rank, peer in self._peers.items():
            # What the workers waited while the driver was suspended does not count.
            seconds = min(peer.heartbeat.seconds, self._seconds_since_resume)
            heartbeats[rank] = peer.heartbeat._replace(seconds=seconds)
        return find_hang(heartbeats, self._processes, self.timeout)

    def _clean_up(self) -> None:
        """Gives the peers a moment to learn of the end, then releases what waits for them."""
        deadline = time.monotonic() + _GRACE_PERIOD
        for thread in self._heartbeat_threads:
            thread.join(max(deadline - time.monotonic(), 0))
        try:
            for cleanup in self._cleanups:
                cleanup()
            abort_gloo(self._gloo)
            # A thread that returned from PyTorch while Python exits would abort the process.
            for thread in self._heartbeat_threads:
                thread.join(_GRACE_PERIOD)
        finally:
            self._cleaned_up.set()
