"""Bounds what a flood of requests can write to the server's log."""

import logging
import time
from dataclasses import dataclass

from turnout.logs import current_request_id

MAX_RECORDS = 20  # of one kind, in one window
WINDOW_SECONDS = 10.0
# The first is meant to be whole, and the second has a bound of its own.
_UNLIMITED_LOGGERS = ("turnout.access", "turnout.server.unknown_fields")


@dataclass
class _Window:
    start_time: float
    num_records: int = 0


class LogRateLimit(logging.Filter):
    """Drops the records that clients cause, past `MAX_RECORDS` of a kind in a window.

    A kind is one logging call in the source, together with the `status` in the record's `extra`, if
    it has one. So a flood of 401s hides no 429. The last record that passes says that more may be
    dropped, and the next one says how many were.
    """

    def __init__(self) -> None:
        super().__init__()
        self._windows: dict[tuple[object, ...], _Window] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if not _is_limited(record):
            return True
        kind = (record.pathname, record.lineno, record.levelno, getattr(record, "status", None))
        now = time.monotonic()
        window = self._windows.setdefault(kind, _Window(now))
        if now - window.start_time >= WINDOW_SECONDS:
            num_dropped = window.num_records - MAX_RECORDS
            if num_dropped > 0:
                _add_note(record, f"{num_dropped:,} earlier lines like this were dropped")
            window = self._windows[kind] = _Window(now)

        window.num_records += 1
        if window.num_records == MAX_RECORDS:
            _add_note(record, f"more lines like this are dropped for up to {WINDOW_SECONDS:g} s")
        return window.num_records <= MAX_RECORDS


def _is_limited(record: logging.LogRecord) -> bool:
    """Returns whether a client can have caused the record."""
    if record.name in _UNLIMITED_LOGGERS:
        return False
    is_from_library = not record.name.startswith("turnout")  # such as uvicorn, of invalid HTTP
    return is_from_library or bool(current_request_id.get())


def _add_note(record: logging.LogRecord, note: str) -> None:
    record.msg = f"{record.getMessage().rstrip()} ({note})"
    record.args = None
