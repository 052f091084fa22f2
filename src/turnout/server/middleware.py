"""The middleware that every request passes: access checks, body limits and disconnect handling."""

import asyncio
import hashlib
import hmac
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from turnout.server.browsers import BrowserCheck
from turnout.server.capacity import Capacity, Quota
from turnout.server.errors import ApiError
from turnout.server.request_log import RequestRecord
from turnout.server.settings import ServerConfig

_MIN_UPLOAD_RATE = 4096  # bytes a second; a body that comes more slowly counts as stalled


@dataclass
class RequestContext:
    """What the middleware passes to a POST route, in `request.state.context`."""

    body: bytearray
    quota: Quota
    arrival_time: float  # by time.monotonic
    tenant: bytes  # the digest of the API key, or empty if the server has no keys
    record: RequestRecord

    @property
    def request_id(self) -> str:
        """The id in the response's X-Request-Id header and in the log."""
        return self.record.request_id

    def response_id(self, id_in_body: str | None) -> str:
        """Returns the id for the response's body. As in vLLM, the client's header comes first."""
        if id_in_body and not self.record.id_is_from_client:
            return id_in_body
        return self.request_id

    def cache_salt(self, requested_salt: str | None) -> bytes:
        """Returns the salt that keeps this request's cached prefixes from other tenants and salts.

        A cache hit shows in `cached_tokens` and in the time taken, so it would confirm a guess at
        another client's prompt. All tenants have one length, so the two parts cannot be confused.
        """
        return self.tenant + (requested_salt or "").encode()


class RequestMiddleware:
    """Checks access, reads the body, cancels the route if the client leaves, and sends errors.

    It is plain ASGI, because Starlette's middleware class hides a disconnect from the route.
    """

    def __init__(
        self,
        app: ASGIApp,
        config: ServerConfig,
        capacity: Capacity,
        public_routes: Collection[tuple[str, str]],
    ) -> None:
        self._app = app
        self._config = config
        self._capacity = capacity
        self._public_routes = public_routes
        self._browser_check = BrowserCheck(config)
        self._key_digests = [
            hashlib.sha256(key.strip().encode(errors="surrogateescape")).digest()
            for key in config.api_key
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = RequestRecord.of(scope)
        try:
            await self._dispatch(scope, receive, send)
        except Exception as cause:
            error = ApiError.from_exception(cause)
            # The traceback is a cycle, which would hold decoded media until a full collection.
            cause.__traceback__ = None
            response_started = record.status is not None
            record.set_error(error)
            if not response_started:
                body = error.as_json_for(scope["path"])
                response = JSONResponse(body, error.status, error.headers)
                await response(scope, receive, send)

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (scope["method"], scope["path"]) in self._public_routes:
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        self._browser_check.check(headers)
        tenant = self._authenticate(headers)
        if scope["method"] != "POST":
            await self._app(scope, receive, send)
            return

        arrival_time = time.monotonic()
        with self._capacity.open_quota() as quota:
            quota.charge_completions(1)  # a route charges the rest, once it knows their number
            body = await self._read_body(headers, receive, quota)
            if body is None:
                return
            record = RequestRecord.of(scope)
            scope["state"]["context"] = RequestContext(body, quota, arrival_time, tenant, record)
            await self._run_until_disconnect(scope, receive, send)

    def _authenticate(self, headers: Headers) -> bytes:
        """Returns the digest of the request's API key, or raises a 401."""
        if not self._key_digests:
            return b""
        for key in _offered_keys(headers):
            digest = hashlib.sha256(key.strip().encode("latin-1")).digest()
            if any(hmac.compare_digest(digest, known) for known in self._key_digests):
                return digest
        raise ApiError(
            401,
            "the API key is missing or wrong; "
            "send it in the header 'Authorization: Bearer KEY' or 'X-Api-Key: KEY'",
            code="invalid_api_key",
            headers={"www-authenticate": "Bearer"},
        )

    async def _read_body(
        self, headers: Headers, receive: Receive, quota: Quota
    ) -> bytearray | None:
        """Returns the request's body, or None if the client disconnects first."""
        if headers.get("content-encoding", "identity") != "identity":
            raise ApiError(415, "a compressed body is not supported")
        self._check_body_size(int(headers.get("content-length", 0)))
        body = bytearray()
        start_time = time.monotonic()
        while True:
            seconds_behind = time.monotonic() - start_time - len(body) / _MIN_UPLOAD_RATE
            message = await self._receive_in_time(receive, max(seconds_behind, 0))
            if message["type"] == "http.disconnect":
                return None
            body += message["body"]
            quota.charge_bytes(len(message["body"]))
            self._check_body_size(len(body))
            if not message.get("more_body"):
                return body

    def _check_body_size(self, num_bytes: int) -> None:
        limit = self._config.max_body_bytes
        if num_bytes > limit:
            raise ApiError(413, f"the body is larger than {limit:,} bytes (--max-body-bytes)")

    async def _receive_in_time(self, receive: Receive, seconds_behind: float) -> Message:
        """Returns the next message, or raises a 408. A slow client's lag counts as stalled time."""
        timeout = self._config.client_timeout
        try:
            async with asyncio.timeout(timeout - seconds_behind):
                return await receive()
        except TimeoutError:
            message = f"the body stalled for {timeout:g} s (--client-timeout)"
            raise ApiError(408, message, headers={"connection": "close"}) from None

    async def _run_until_disconnect(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Runs the route, and cancels it if the client disconnects."""
        route = asyncio.ensure_future(self._app(scope, receive, send))
        # The body has been read, so the next message comes when the client leaves, or when the
        # response is complete.
        disconnect = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([route, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            route.cancel()
            with suppress(asyncio.CancelledError):
                await route


def _offered_keys(headers: Headers) -> Iterator[str]:
    """Yields the keys in OpenAI's header and in Anthropic's. A client may fill in both."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        yield token
    if "x-api-key" in headers:
        yield headers["x-api-key"]
