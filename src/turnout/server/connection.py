"""An HTTP connection that is dropped when its client stalls. uvicorn alone would wait for ever."""

import asyncio
import socket
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

_MAX_UNSENT_BYTES = 1 << 14


class TimeoutH11Protocol(H11Protocol):
    """Aborts the connection if the client sends no request, or reads nothing, within the timeout.

    It builds on h11 because httptools has no limit on headers, and drops the body of a request that
    offers HTTP/2.
    """

    def __init__(self, *args: Any, client_timeout: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._client_timeout = client_timeout
        self._request_timer: asyncio.TimerHandle | None = None
        self._read_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # The kernel would otherwise buffer megabytes, and so hide for many thousands of tokens that
        # nobody reads them.
        with suppress(AttributeError, OSError):
            tcp_socket = transport.get_extra_info("socket")
            tcp_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MAX_UNSENT_BYTES)
        transport.set_write_buffer_limits(_MAX_UNSENT_BYTES)
        self._update_request_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._cancel_request_timer()
        self._cancel_read_timer()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._update_request_timer()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_client_reads(unsent_before=None)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._cancel_read_timer()

    def _unsupported_upgrade_warning(self) -> None:
        """Logs nothing: Java's client offers HTTP/2 with every request, and works without it."""

    def _update_request_timer(self) -> None:
        """Keeps the timer running while no request is being served.

        What arrives then is the head of the next request, or the rest of a body that was refused.
        """
        if self.cycle and not self.cycle.response_complete:
            self._cancel_request_timer()
        elif self._request_timer is None:
            self._request_timer = self.loop.call_later(self._client_timeout, self.transport.abort)

    def _check_client_reads(self, unsent_before: int | None) -> None:
        """Aborts if the client has read nothing since the last check, or else sets the next."""
        unsent = self.transport.get_write_buffer_size()
        if unsent == unsent_before:
            self.transport.abort()
            return
        self._read_timer = self.loop.call_later(
            self._client_timeout, self._check_client_reads, unsent
        )

    def _cancel_request_timer(self) -> None:
        if self._request_timer:
            self._request_timer.cancel()
            self._request_timer = None

    def _cancel_read_timer(self) -> None:
        if self._read_timer:
            self._read_timer.cancel()
            self._read_timer = None
