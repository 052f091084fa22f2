"""What every request passes: checks of its origin and key, limits on its body, and a watch for a disconnect."""

import asyncio
import hashlib
import hmac
import time
from contextlib import suppress
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from turnout.server.browsers import BrowserCheck
from turnout.server.capacity import Capacity, Quota
from turnout.server.errors import ApiError
from turnout.server.settings import ServerConfig

_SLOWEST = 4096  # bytes a second; a body that comes more slowly counts as stalled


@dataclass
class RequestContext:
    """What a route finds in `request.state.visit`."""

    body: bytearray
    share: Quota
    arrived: float
    tenant: bytes  # a digest of the API key, or empty where the server has none. Tenants share no cache.


class Guard:
    """Plain ASGI, because Starlette's middleware class hides a disconnect from the route."""

    def __init__(self, app: ASGIApp, config: ServerConfig, capacity: Capacity) -> None:
        self._app, self._config, self._capacity = app, config, capacity
        self._keys = [
            hashlib.sha256(key.strip().encode(errors="surrogateescape")).digest()
            for key in config.api_key
        ]
        self._browsers = BrowserCheck(config)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def watched_send(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        try:
            await self._serve(scope, receive, watched_send)
        except Exception as cause:
            error = ApiError.of(cause)
            cause.__traceback__ = (
                None  # a cycle, which would hold decoded media until the next full collection
            )
            if not started:
                await JSONResponse(error.as_json(), error.status, error.headers)(
                    scope, receive, send
                )

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == "/health" and scope["method"] in ("GET", "HEAD"):
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        self._browsers.check(headers)
        tenant = self._authenticate(headers)
        if scope["method"] == "POST":
            await self._post(scope, receive, send, tenant)
        else:
            await self._app(scope, receive, send)

    def _authenticate(self, headers: Headers) -> bytes:
        """Returns the digest of the request's API key, or raises a 401."""
        if not self._keys:
            return b""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = hashlib.sha256(token.strip().encode("latin-1")).digest()
        if scheme.lower() == "bearer" and any(
            hmac.compare_digest(given, key) for key in self._keys
        ):
            return given
        message = (
            "the API key is missing or wrong; send it in the header 'Authorization: Bearer KEY'"
        )
        raise ApiError(401, message, code="invalid_api_key", headers={"www-authenticate": "Bearer"})

    async def _post(self, scope: Scope, receive: Receive, send: Send, tenant: bytes) -> None:
        arrived = time.monotonic()
        with self._capacity.share() as share:
            share.take(completions=1)
            if (body := await self._read_body(Headers(scope=scope), receive, share)) is None:
                return
            scope.setdefault("state", {})["visit"] = RequestContext(body, share, arrived, tenant)
            # With the body read, the next message comes when the client leaves, or when the response is complete.
            work, leaving = (
                asyncio.ensure_future(self._app(scope, receive, send)),
                asyncio.ensure_future(receive()),
            )
            try:
                await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
            finally:
                leaving.cancel()
                work.cancel()
                with suppress(asyncio.CancelledError):
                    await work

    async def _read_body(
        self, headers: Headers, receive: Receive, share: Quota
    ) -> bytearray | None:
        """None if the client leaves."""
        most, patience = self._config.max_body_bytes, self._config.client_timeout
        if headers.get("content-encoding", "identity") != "identity":
            raise ApiError(415, "a compressed body is not supported")
        body, declared = bytearray(), int(headers.get("content-length", 0))
        start = time.monotonic()
        while max(len(body), declared) <= most:
            earned = start + len(body) / _SLOWEST - time.monotonic()
            try:
                async with asyncio.timeout(patience + min(earned, 0)):
                    message = await receive()
            except TimeoutError:
                reason = f"the body stalled for {patience:g} s (--client-timeout)"
                raise ApiError(408, reason, headers={"connection": "close"}) from None
            if message["type"] == "http.disconnect":
                return None
            body += message["body"]
            share.take(size=len(message["body"]))
            if not message.get("more_body") and len(body) <= most:
                return body
        raise ApiError(413, f"the body is larger than {most:,} bytes (--max-body-bytes)")
