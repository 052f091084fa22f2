"""Decides from the heartbeats of the engine's process whether the engine hangs."""

import asyncio

from turnout.process.parent import HEARTBEAT_INTERVAL
from turnout.process.timers import SilenceTimer
from turnout.server.ipc import Heartbeat

# CPU seconds between two heartbeats that show a process to be computing. Waiting takes far less.
_MIN_COMPUTING_SECONDS = 0.01
# Extra seconds, so that the ranks' own watchdog fires first: it can tell which rank hangs.
GRACE_PERIOD = 2.0


class EngineWatchdog:
    """Detects an engine that is silent for `timeout` seconds, or stalled for as long.

    It is stalled if it has work, but finishes neither a step nor a kernel. Time is counted in calls
    of `tick` and not by a clock, so a server that was suspended as a whole blames no one.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.num_advances = 0  # heartbeats that have shown the engine's work to go on
        self._since_message = SilenceTimer(timeout + GRACE_PERIOD)
        self._since_progress = SilenceTimer(timeout + GRACE_PERIOD)
        self._last_heartbeat: Heartbeat | None = None
        self._is_computing = False
        self._cpu_seconds_at_progress = 0.0

    async def wait_for_hang(self) -> str:
        """Returns once the engine hangs, with the symptom."""
        while not (self.silent or self.stalled):
            await asyncio.sleep(HEARTBEAT_INTERVAL)
            self.tick(HEARTBEAT_INTERVAL)
        if self.silent:
            return f"it has not answered for {self.timeout:g} s"
        return f"a step has made no progress for {self.timeout:g} s"

    def record(self, message: object) -> None:
        """Records a message from the engine's process. Any message is a sign of life."""
        self._since_message.reset()
        if not isinstance(message, Heartbeat):
            return
        previous = self._last_heartbeat or message
        self._last_heartbeat = message
        self._is_computing = message.cpu_seconds - previous.cpu_seconds > _MIN_COMPUTING_SECONDS
        if previous.busy and message.busy and message.progress != previous.progress:
            self.num_advances += 1
        if not message.busy or message.progress != previous.progress:
            self._since_progress.reset()
            self._cpu_seconds_at_progress = message.cpu_seconds

    def tick(self, seconds: float) -> None:
        """Counts the seconds that have passed since the last call."""
        self._since_message.tick(seconds)
        self._since_progress.tick(seconds)

    @property
    def silent(self) -> bool:
        """Whether the engine's process has sent nothing for too long."""
        return self._since_message.expired

    @property
    def stalled(self) -> bool:
        """Whether the engine's work has stood still for too long.

        On a CPU one large kernel may outlast the timeout, so it may use up its allowance first.
        """
        heartbeat = self._last_heartbeat
        if heartbeat is None or not heartbeat.busy:
            return False
        cpu_seconds_used = heartbeat.cpu_seconds - self._cpu_seconds_at_progress
        if self._is_computing and cpu_seconds_used < heartbeat.allowed_cpu_seconds:
            return False
        return self._since_progress.expired
