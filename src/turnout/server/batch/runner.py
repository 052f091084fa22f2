"""Sends a batch's rows to the app, as many at a time as keep the engine full."""

import asyncio
import json
import secrets
from collections import deque
from collections.abc import Callable, Iterator
from http import HTTPStatus

from starlette.types import ASGIApp

from turnout.server import asgi_client
from turnout.server.batch.input_file import PendingRow
from turnout.server.batch.results import Result

_MAX_INFLIGHT_BYTES = 1 << 28  # of the rows' bodies
# After a full queue has lowered the limit, each result raises it by so much. A row that is turned
# away may have decoded its media or begun its reply, so the limit must not be probed often.
_LIMIT_GROWTH = 1 / 16


class BatchRunner:
    """Runs rows through the server's own routes, and reports each result as it comes.

    A row that meets a full queue is sent again, and fewer rows run at once from then on.
    """

    def __init__(
        self,
        app: ASGIApp,
        rows: Iterator[PendingRow],
        on_result: Callable[[Result], None],
        max_inflight: int,
    ) -> None:
        self._app = app
        self._rows = rows
        self._on_result = on_result
        self._max_inflight = max_inflight
        self._limit = float(max_inflight)
        self._turned_away: deque[PendingRow] = deque()
        self._inflight: dict[asyncio.Task[Result], PendingRow] = {}
        self._inflight_bytes = 0
        self._lone_task: asyncio.Task[Result] | None = None  # which no other has run beside
        self._finished: asyncio.Queue[asyncio.Task[Result]] = asyncio.Queue()

    async def run(self) -> None:
        """Returns once every row has a result. Raises RuntimeError if the engine ends first."""
        try:
            self._start_rows()
            while self._inflight:
                self._finish_row(await self._finished.get())
                self._start_rows()
        finally:
            for task in self._inflight:
                task.cancel()
            await asyncio.gather(*self._inflight, return_exceptions=True)

    def _start_rows(self) -> None:
        while len(self._inflight) < int(self._limit) and self._inflight_bytes < _MAX_INFLIGHT_BYTES:
            pending = self._turned_away.popleft() if self._turned_away else next(self._rows, None)
            if pending is None:
                return
            task = asyncio.create_task(self._send(pending))
            task.add_done_callback(self._finished.put_nowait)
            self._lone_task = None if self._inflight else task
            self._inflight[task] = pending
            self._inflight_bytes += len(pending.row.body)

    def _finish_row(self, task: asyncio.Task[Result]) -> None:
        pending = self._inflight.pop(task)
        self._inflight_bytes -= len(pending.row.body)
        result = task.result()
        assert result.response
        status = result.response["status_code"]
        if status == HTTPStatus.SERVICE_UNAVAILABLE:  # which is no fault of the row's
            raise RuntimeError(result.response["body"]["error"]["message"])
        # A row that fills the server's memory all by itself would never get further.
        if status == HTTPStatus.TOO_MANY_REQUESTS and task is not self._lone_task:
            self._turned_away.append(pending)
            self._limit = max(min(self._limit, len(self._inflight)), 1)
        else:
            self._limit = min(self._limit + _LIMIT_GROWTH, self._max_inflight)
            self._on_result(result)

    async def _send(self, pending: PendingRow) -> Result:
        row = pending.row
        request_id = secrets.token_hex(16)
        async with asgi_client.post(self._app, row.url, row.body, request_id) as response:
            body = json.loads(await response.read())
        return Result.of_response(pending.line, row, request_id, response.status, body)
