"""Lets a thread that decodes media find out that nobody waits for them any more."""

import threading
from contextvars import ContextVar

from turnout.errors import InputError

abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


def stop_if_abandoned() -> None:
    if (event := abandoned.get()) and event.is_set():
        raise InputError("its request has ended")
