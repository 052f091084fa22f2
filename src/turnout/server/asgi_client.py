"""Sends requests to the server's app from within its own process, with no socket."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import NamedTuple

from starlette.types import ASGIApp, Message

from turnout.server import request_log


class AppResponse(NamedTuple):
    """A response whose status is known, and whose body may still be coming."""

    status: int
    blocks: AsyncIterator[bytes]  # it ends once the app has released all that the request held

    async def read(self) -> bytes:
        """Returns the whole body."""
        return b"".join([block async for block in self.blocks])


@contextmanager
def quiet_request_log() -> Iterator[None]:
    """Leaves it to the caller to report failed requests, as it can say more than their ids."""
    earlier_level = request_log.logger.level
    request_log.logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        request_log.logger.setLevel(earlier_level)


@asynccontextmanager
async def post(
    app: ASGIApp, path: str, body: bytes, request_id: str | None = None
) -> AsyncIterator[AppResponse]:
    """Yields the app's response to a POST. Leaving the block early cancels the request."""
    headers = [(b"content-type", b"application/json")]
    if request_id:
        headers.append((b"x-request-id", request_id.encode()))
    scope = dict(type="http", method="POST", path=path, headers=headers, query_string=b"")
    to_app: asyncio.Queue[Message] = asyncio.Queue()
    to_app.put_nowait(dict(type="http.request", body=body))
    from_app: asyncio.Queue[Message | None] = asyncio.Queue()  # None follows the last message
    handler = asyncio.ensure_future(app(scope, to_app.get, from_app.put))
    handler.add_done_callback(lambda _: from_app.put_nowait(None))

    async def blocks() -> AsyncIterator[bytes]:
        while message := await from_app.get():
            yield message.get("body", b"")

    try:
        start = await from_app.get()
        if start is None:
            raise RuntimeError(f"{path} gave no response") from handler.exception()
        yield AppResponse(start["status"], blocks())
    finally:
        handler.cancel()
        await asyncio.wait([handler])
