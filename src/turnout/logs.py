"""Writes log records to standard error, with the time and their request's id."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime

from turnout.validation import escape_controls

# The id of the HTTP request that the running code works for, or "".
current_request_id: ContextVar[str] = ContextVar("current_request_id", default="")


@contextmanager
def logging_for_request(request_id: str) -> Iterator[None]:
    """Puts a request's id in the lines that this block logs, and the tasks that it starts."""
    reset_token = current_request_id.set(request_id)
    try:
        yield
    finally:
        current_request_id.reset(reset_token)


class StderrHandler(logging.Handler):
    """Prints log records to whatever `sys.stderr` is at the time, since a progress bar swaps it."""

    def emit(self, record: logging.LogRecord) -> None:
        self.write(record.levelname.lower(), self.format(record))

    def write(self, level: str, message: str) -> None:
        """Prints a message, whatever the log's level."""
        print(f"turnout: {level}: {message}", file=sys.stderr)


class TimestampHandler(StderrHandler):
    """Starts each line with the time, the level and any request's id.

    Every line of a message gets them, so a traceback can be found by its request's id, and text
    with a line break cannot pass for another record.
    """

    def __init__(self, source: str = "turnout") -> None:
        super().__init__()
        self._source = source

    def write(self, level: str, message: str) -> None:
        timestamp = datetime.now().astimezone().isoformat(timespec="milliseconds")
        prefix = f"{timestamp} {self._source}: {level}: "
        request_id = current_request_id.get()
        if request_id:
            prefix += f"[{request_id}] "
        lines = map(escape_controls, message.splitlines())
        text = "".join(f"{prefix}{line}\n" for line in lines)
        print(text, end="", file=sys.stderr, flush=True)
