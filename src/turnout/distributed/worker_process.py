"""Starts and supervises the worker processes, which run the ranks other than 0.

Each is always a child process, even under torchrun, so that a parent can end it if it hangs.
"""

import contextlib
import functools
import logging
import signal
from typing import NamedTuple

from turnout.config.engine import EngineConfig
from turnout.distributed.rank_info import STARTUP_TIMEOUT, RankInfo, RankProcess, find_rank_info
from turnout.process.channel import ChannelClosed
from turnout.process.child import ChildProcess

# Extra seconds, so that the ranks' own watchdog fires first: it tells every rank the reason.
_GRACE_PERIOD = 2.0
logger = logging.getLogger(__name__)


class WorkerArgs(NamedTuple):
    """The one message from a parent to its worker."""

    config: EngineConfig
    rank_info: RankInfo
    log_level: int
    # PyTorch's threads for all of the machine's ranks together. None if torchrun sets them.
    num_threads: int | None


class WorkerHeartbeat(NamedTuple):
    """A worker's sign of life to its parent. It sends these only under torchrun."""

    timeout: float  # seconds for which it may be silent from now on


class WorkerExit(NamedTuple):
    """A worker's last message to its parent."""

    reason: str  # empty after a clean shutdown


class WorkerProcess(ChildProcess):
    """The child process that runs `engine.worker_main` for one rank."""

    def __init__(
        self, config: EngineConfig, rank_info: RankInfo, num_threads: int | None = None
    ) -> None:
        super().__init__("turnout.engine.worker_main")
        self._name = RankProcess.here(rank_info.rank, self.pid)
        self.channel.send(WorkerArgs(config, rank_info, logger.getEffectiveLevel(), num_threads))

    @functools.cached_property
    def exit_reason(self) -> str:
        """Why a worker that has exited did so: in its own words, or else by its exit status."""
        with contextlib.suppress(ChannelClosed):
            while self.channel.poll():
                message = self.channel.receive()
                if isinstance(message, WorkerExit):
                    return message.reason
        return f"{self._name} died ({self.exit_status()})"

    def supervise(self) -> str:
        """Waits until the worker exits or its heartbeats stop. Returns the exit reason."""
        timeout = STARTUP_TIMEOUT
        while True:
            try:
                message: WorkerHeartbeat | WorkerExit = self.channel.receive(
                    timeout + _GRACE_PERIOD
                )
            except ChannelClosed:
                return self.exit_reason
            except TimeoutError:
                return f"{self._name} hangs: it has not answered for {timeout:g} s"
            if isinstance(message, WorkerExit):
                return message.reason
            timeout = message.timeout


def run_worker_unless_driver(config: EngineConfig) -> None:
    """Turns a process that torchrun started as a rank other than 0 into a worker's supervisor.

    There it never returns: it raises SystemExit once the driver is done, or RuntimeError if the
    group fails. In any other process it returns at once.
    """
    rank_info = find_rank_info(config.tensor_parallel_size)
    if rank_info.is_driver:
        return
    with contextlib.closing(WorkerProcess(config, rank_info)) as worker:
        for number in (signal.SIGINT, signal.SIGTERM):
            with contextlib.suppress(ValueError):  # only the main thread may set handlers
                signal.signal(number, lambda *_: worker.send_signal(signal.SIGTERM))
        reason = worker.supervise()
    if reason:
        raise RuntimeError(reason)
    raise SystemExit(0)
