"""The HTTP process's handle on the engine's process: starts it, waits for its model, ends it."""

import logging
from collections.abc import Callable

from turnout.config.engine import EngineConfig
from turnout.distributed.rank_info import STARTUP_TIMEOUT, RankProcess
from turnout.errors import InputErrors
from turnout.logs import logging_for_request
from turnout.process.channel import AsyncChannel, ChannelClosed
from turnout.process.child import ChildProcess
from turnout.server import ipc

_QUIT_TIMEOUT = 5.0  # seconds for the engine to end its tensor-parallel workers
logger = logging.getLogger(__name__)


def relay_log(record: ipc.Log) -> None:
    """Writes a record from the engine's process to this process's log."""
    with logging_for_request(record.http_request_id):
        logger.log(record.level, "%s", record.message)


class EngineProcess:
    """The child process that runs `engine_main`. Under tensor parallelism it is rank 0."""

    _channel: AsyncChannel  # set by `connect`

    def __init__(self, config: EngineConfig) -> None:
        self._has_workers = config.tensor_parallel_size > 1
        self._quit_requested = False
        self._child = ChildProcess("turnout.server.engine_main")
        log_level = logging.getLogger("turnout").getEffectiveLevel()
        self._child.channel.send(ipc.Start(config, log_level))

    @property
    def name(self) -> str:
        """What an error message calls the process."""
        if self._has_workers:
            return str(RankProcess.here(0, self._child.pid))
        return "the engine's process"

    def wait_until_ready(self, progress: Callable[[str, float], None]) -> ipc.Ready:
        """Relays the engine's progress and logs until it is ready, or raises why it failed."""
        # Other ranks would wait for ever for an engine that has frozen.
        timeout = STARTUP_TIMEOUT if self._has_workers else None
        while True:
            try:
                message = self._child.channel.receive(timeout)
            except ChannelClosed:
                raise RuntimeError(self.exit_reason()) from None
            except TimeoutError:
                symptom = f"it has not answered for {STARTUP_TIMEOUT:g} s"
                raise RuntimeError(f"{self.name} hangs: {symptom}") from None
            match message:
                case ipc.Ready():
                    return message
                case ipc.StartupProgress():
                    progress(*message)
                case ipc.Log():
                    relay_log(message)
                case ipc.EngineFailed():
                    raise RuntimeError(message.reason)
                case ipc.SettingsRefused():
                    raise InputErrors(message.reasons)

    async def connect(self) -> AsyncChannel:
        """Returns the channel to the engine, for the running event loop."""
        self._channel = await self._child.channel.to_async()
        return self._channel

    def request_quit(self) -> None:
        """Asks the engine to end its workers, which must not take its exit for a death."""
        if self._has_workers:
            self._channel.send(ipc.Quit())
            self._quit_requested = True

    def exit_reason(self) -> str:
        """Returns the error message for an engine that has closed its channel."""
        return f"{self.name} died ({self._child.exit_status()})"

    def close(self) -> None:
        """Kills the process, after a short wait if it has been asked to quit."""
        if self._quit_requested:
            self._child.join(_QUIT_TIMEOUT)
        self._child.close()
