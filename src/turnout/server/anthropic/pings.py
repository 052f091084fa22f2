"""Keeps a stream alive with `ping` events, so that clients and proxies outwait a long prefill."""

import asyncio

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from turnout.server.encoding import named_sse_event

PING_SECONDS = 15
_PING = named_sse_event({"type": "ping"})


class PingingResponse(Response):
    """Sends a streamed response, with a ping between its events at a fixed interval."""

    def __init__(self, stream: Response) -> None:
        super().__init__()
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = False  # the headers have been sent, and the end of the body has not

        async def tracked_send(message: Message) -> None:
            nonlocal is_open
            is_open = message["type"] == "http.response.start" or message.get("more_body", False)
            await send(message)

        async def send_pings() -> None:
            while True:
                await asyncio.sleep(PING_SECONDS)
                if is_open:
                    await send({"type": "http.response.body", "body": _PING, "more_body": True})

        pings = asyncio.create_task(send_pings())
        try:
            await self._stream(scope, receive, tracked_send)
        finally:
            pings.cancel()
