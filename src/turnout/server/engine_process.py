"""Starts the engine's process, and waits for its model."""

import logging
import multiprocessing.connection
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress

from turnout import process
from turnout.config.engine import EngineConfig
from turnout.distributed.rank_info import STARTUP_TIMEOUT, RankProcess
from turnout.server import ipc

_QUITTING = 5.0  # seconds for it to end its other ranks
logger = logging.getLogger(__name__)


class EngineProcess:
    def __init__(self, config: EngineConfig) -> None:
        self.has_ranks = config.tensor_parallel_size > 1
        self.quitting = False
        self.channel, theirs = socket.socketpair()
        with theirs:
            self._process = process.start_module("turnout.server.engine_main", theirs.fileno())
        self.channel.sendall(ipc.encode(ipc.Start(config, logger.getEffectiveLevel())))

    @property
    def name(self) -> str:
        """What an error message calls the process."""
        return (
            str(RankProcess.here(0, self._process.pid))
            if self.has_ranks
            else "the engine's process"
        )

    def wait_until_ready(self, progress: Callable[[str, float], None]) -> ipc.Ready:
        while True:
            if self.has_ranks and not multiprocessing.connection.wait(
                [self.channel], STARTUP_TIMEOUT
            ):
                raise RuntimeError(self.silence(STARTUP_TIMEOUT))
            try:
                message = ipc.receive(self.channel)
            except (EOFError, OSError):
                raise RuntimeError(self.exit_reason()) from None
            match message:
                case ipc.Ready():
                    return message
                case ipc.Progress():
                    progress(*message)
                case ipc.Log():
                    logger.log(message.level, "%s", message.message)
                case ipc.Failed():
                    raise RuntimeError(message.reason)

    def exit_reason(self) -> str:
        return f"{self.name} died ({process.cause_of_death(self._process)})"

    def silence(self, seconds: float) -> str:
        return f"{self.name} hangs: it has not answered for {seconds:g} s"

    def close(self) -> None:
        if self.quitting:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_QUITTING)
        process.end(self._process)
