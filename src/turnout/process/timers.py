"""Timers for hang detection, which do not count the time for which this process was suspended.

After Ctrl-Z or a laptop's sleep the clock has jumped, although nobody has hung. So a supervisor
waits in short intervals and adds those up.
"""

import time


class SilenceTimer:
    """Adds up the waits since the last sign of life, and expires when they reach a timeout."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.elapsed = 0.0

    @property
    def expired(self) -> bool:
        return self.elapsed >= self.timeout

    def tick(self, seconds: float) -> None:
        """Counts one wait."""
        self.elapsed += seconds

    def reset(self) -> None:
        """Records a sign of life."""
        self.elapsed = 0.0


class LoopClock:
    """Measures the iterations of a polling loop that waits for up to `interval` seconds in each."""

    def __init__(self, interval: float) -> None:
        self._max_seconds = 2 * interval
        self._last_tick = time.monotonic()

    @property
    def seconds_since_tick(self) -> float:
        """The real time since the last tick, including any suspension."""
        return time.monotonic() - self._last_tick

    def tick(self) -> float:
        """Returns the seconds since the last tick. A suspension counts as two intervals."""
        seconds = self.seconds_since_tick
        self._last_tick += seconds
        return min(seconds, self._max_seconds)
