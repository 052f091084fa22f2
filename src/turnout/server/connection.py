"""A connection that is dropped when its client stalls. uvicorn alone would wait for ever."""

import asyncio
import socket
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

_UNSENT_BYTES = 1 << 14


class Connection(H11Protocol):
    """Not on httptools, which has no limit on headers, and drops the body of a request that offers HTTP/2."""

    def __init__(self, *arguments: Any, patience: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._patience = patience
        self._timers: dict[
            str, asyncio.TimerHandle
        ] = {}  # for the client to make a request, and to read

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # The kernel would otherwise buffer megabytes, and so hide for many thousands of tokens that nobody reads them.
        with suppress(AttributeError, OSError):
            transport.get_extra_info("socket").setsockopt(
                socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES
            )
        transport.set_write_buffer_limits(_UNSENT_BYTES)
        self._expect_request()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for name in list(self._timers):
            self._cancel(name)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._expect_request()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect_reading(None)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._cancel("read")

    def _unsupported_upgrade_warning(self) -> None:
        """Java's client offers HTTP/2 with every request, and is content without."""

    def _expect_request(self) -> None:
        """What comes between requests is the head of the next, or the rest of a body that was refused."""
        if self.cycle and not self.cycle.response_complete:
            self._cancel("request")
        elif "request" not in self._timers:
            self._timers["request"] = self.loop.call_later(self._patience, self.transport.abort)

    def _expect_reading(self, before: int | None) -> None:
        if (unsent := self.transport.get_write_buffer_size()) == before:
            self.transport.abort()
        else:
            self._timers["read"] = self.loop.call_later(
                self._patience, self._expect_reading, unsent
            )

    def _cancel(self, name: str) -> None:
        if timer := self._timers.pop(name, None):
            timer.cancel()
