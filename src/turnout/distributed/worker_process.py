"""Starts the ranks after the first. Each is a child process, so that someone is there to end it if it hangs."""

import contextlib
import functools
import logging
import multiprocessing
import signal
from typing import NamedTuple

from turnout import process
from turnout.config.engine import EngineConfig
from turnout.distributed.rank_info import STARTUP_TIMEOUT, RankInfo, RankProcess, find_rank_info

logger = logging.getLogger(__name__)


class WorkerArgs(NamedTuple):
    """Pickled, over a private pair of sockets.

    The child's last word is why it ends, which is empty if all went well. Under torchrun it also answers each second,
    with the seconds for which it may be silent.
    """

    config: EngineConfig
    place: RankInfo
    log_level: int
    threads: int | None  # of PyTorch, for all of the machine's ranks; None where torchrun sets them


class WorkerProcess:
    def __init__(self, config: EngineConfig, place: RankInfo, threads: int | None = None) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = process.start_module("turnout.engine.worker_main", theirs.fileno())
        self.member = RankProcess.here(place.rank, self.process.pid)
        with contextlib.suppress(OSError):  # whoever waits for it finds that it has died
            self.connection.send(WorkerArgs(config, place, logger.getEffectiveLevel(), threads))

    @functools.cached_property
    def exit_reason(self) -> str:
        with contextlib.suppress(EOFError, OSError):
            if self.connection.poll() and isinstance(reason := self.connection.recv(), str):
                return reason
        return f"{self.member} died ({process.cause_of_death(self.process)})"

    def close(self) -> None:
        process.end(self.process)
        self.connection.close()

    def wait(self) -> str:
        """Why it has ended. Silence is counted in waits, so that a machine which slept has not hung."""
        patience, silence = STARTUP_TIMEOUT, 0
        while silence <= patience + 1:
            try:
                message = self.connection.recv() if self.connection.poll(1) else None
            except (EOFError, OSError):
                return self.exit_reason
            if isinstance(message, str):
                return message
            patience, silence = (message, 0) if message else (patience, silence + 1)
        return f"{self.member} hangs: it has not answered for {patience:g} s"


def run_worker_unless_driver(config: EngineConfig) -> None:
    """In torchrun's other processes this never returns: it raises SystemExit once the first rank is done."""
    if not (place := find_rank_info(config.tensor_parallel_size)).rank:
        return
    with contextlib.closing(WorkerProcess(config, place)) as follower:
        for number in (signal.SIGINT, signal.SIGTERM):
            with contextlib.suppress(ValueError):  # on another thread
                signal.signal(number, lambda *_: follower.process.terminate())
        reason = follower.wait()
    raise RuntimeError(reason) if reason else SystemExit(0)
