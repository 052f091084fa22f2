"""Starts the engine's process, and waits for its model."""

import logging
import multiprocessing.connection
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress

from turnout.config import processes
from turnout.config.engine import EngineConfig
from turnout.ranks.place import START_PATIENCE, Member
from turnout.server import wire

_QUITTING = 5.0  # seconds for it to end its other ranks
logger = logging.getLogger(__name__)


class EngineProcess:
    def __init__(self, config: EngineConfig) -> None:
        self.has_ranks = config.tensor_parallel_size > 1
        self.quitting = False
        self.channel, theirs = socket.socketpair()
        with theirs:
            self._process = processes.start_module("turnout.server.worker", theirs.fileno())
        self.channel.sendall(wire.encode(wire.Start(config, logger.getEffectiveLevel())))

    @property
    def name(self) -> str:
        """What an error message calls the process."""
        return str(Member.here(0, self._process.pid)) if self.has_ranks else "the engine's process"

    def wait_until_ready(self, progress: Callable[[str, float], None]) -> wire.Ready:
        while True:
            if self.has_ranks and not multiprocessing.connection.wait([self.channel], START_PATIENCE):
                raise RuntimeError(self.silence(START_PATIENCE))
            try:
                message = wire.receive(self.channel)
            except (EOFError, OSError):
                raise RuntimeError(self.obituary()) from None
            match message:
                case wire.Ready():
                    return message
                case wire.Progress():
                    progress(*message)
                case wire.Log():
                    logger.log(message.level, "%s", message.message)
                case wire.Failed():
                    raise RuntimeError(message.reason)

    def obituary(self) -> str:
        return f"{self.name} died ({processes.cause_of_death(self._process)})"

    def silence(self, seconds: float) -> str:
        return f"{self.name} hangs: it has not answered for {seconds:g} s"

    def close(self) -> None:
        if self.quitting:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_QUITTING)
        processes.end(self._process)
