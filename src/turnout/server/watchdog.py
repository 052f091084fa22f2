"""Decides from the heartbeats of the engine's process whether the engine hangs."""

from turnout.server.ipc import Heartbeat

_COMPUTING = (
    0.01  # seconds of CPU time between two heartbeats; a process that only waits uses far less
)
_SLACK = (
    2.0  # seconds, so that the ranks' own watchdog speaks first: it can tell which of them hangs
)


class Watchdog:
    """The engine hangs if its process is silent for `timeout` seconds, or if it has work and for as long finishes
    neither a step nor a kernel.

    Time is counted in calls of `tick` and not by a clock, so a server that was suspended as a whole blames no one.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._latest: Heartbeat | None = None
        self._silent_seconds = 0.0
        self._stalled_seconds = 0.0
        self._computing = False
        self._cpu_seconds_at_progress = 0.0

    def heard(self, message: object) -> None:
        """Takes any message of the engine's process as a sign of life."""
        self._silent_seconds = 0.0
        if not isinstance(message, Heartbeat):
            return
        previous = self._latest or message
        self._latest = message
        self._computing = message.cpu_seconds - previous.cpu_seconds > _COMPUTING
        if not message.busy or message.progress != previous.progress:
            self._stalled_seconds = 0.0
            self._cpu_seconds_at_progress = message.cpu_seconds

    def tick(self, seconds: float) -> None:
        self._silent_seconds += seconds
        self._stalled_seconds += seconds

    @property
    def silent(self) -> bool:
        return self._silent_seconds > self.timeout + _SLACK

    @property
    def stalled(self) -> bool:
        """Whether the engine's work has stood still. On a CPU, one large kernel may compute for longer."""
        if self._latest is None or not self._latest.busy:
            return False
        used = self._latest.cpu_seconds - self._cpu_seconds_at_progress
        if self._computing and used < self._latest.allowed_cpu_seconds:
            return False
        return self._stalled_seconds > self.timeout + _SLACK
