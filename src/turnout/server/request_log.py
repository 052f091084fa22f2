"""The middleware that gives each request an id, and logs and counts those that end in an error.

An error's message may quote a prompt or a schema, so it goes only to the client. The log has the
status, the error's code and the name of the field at fault.
"""

import http.client
import logging
import re
import secrets
import time
from collections.abc import Awaitable, Collection
from dataclasses import dataclass
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from turnout.logs import logging_for_request
from turnout.server.errors import ApiError
from turnout.server.metrics import Metrics

# OpenAI's SDK reads the first, and Anthropic's the second.
ID_HEADERS = ("x-request-id", "request-id")
_SAFE_ID = re.compile(r"[A-Za-z0-9._:=+/@-]{1,128}")
# The rest of a field's path may be the client's own text, such as a property of a schema.
_TOP_LEVEL_FIELD = re.compile(r"[a-z_0-9]{1,64}")
_MAX_TARGET_LENGTH = 120
logger = logging.getLogger(__name__)
access_logger = logging.getLogger("turnout.access")


@dataclass(slots=True)
class RequestRecord:
    """What the log says about one request. It is in the request's scope."""

    request_id: str
    id_is_from_client: bool
    status: int | None = None  # None until the response starts
    error_code: str = ""
    error_field: str = ""

    @staticmethod
    def of(scope: Scope) -> "RequestRecord":
        record: RequestRecord = scope["state"]["record"]
        return record

    def set_error(self, error: ApiError) -> None:
        """Notes the error that ends the request. In a stream, it replaces the status 200."""
        self.status = error.status
        self.error_code = error.code or ""
        field = _TOP_LEVEL_FIELD.match(error.param or "")
        self.error_field = field[0] if field else ""

    def describe_outcome(self) -> str:
        """Returns a text such as "400 Bad Request, code context_length_exceeded"."""
        if self.status is None:
            return "no response"
        parts = [f"{self.status} {http.client.responses.get(self.status, '')}"]
        if self.error_code:
            parts.append(f"code {self.error_code}")
        if self.error_field:
            parts.append(f"field {self.error_field}")
        return ", ".join(parts)


class RequestLogMiddleware:
    """Puts a request's id in its response's headers and in its log lines, and logs how it ended."""

    def __init__(
        self, app: ASGIApp, metrics: Metrics, access_log: bool, unlogged_paths: Collection[str]
    ) -> None:
        self._app = app
        self._metrics = metrics
        self._access_log = access_log
        self._unlogged_paths = unlogged_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.monotonic()
        record = _new_record(Headers(scope=scope))
        scope.setdefault("state", {})["record"] = record

        # This is not a coroutine, since each chunk of a stream passes through it.
        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                id_headers = [(name.encode(), record.request_id.encode()) for name in ID_HEADERS]
                message["headers"] = [*message.get("headers", ()), *id_headers]
            return send(message)

        with logging_for_request(record.request_id):
            try:
                await self._app(scope, receive, send_with_id)
            finally:
                self._report(scope, record, time.monotonic() - start_time)

    def _report(self, scope: Scope, record: RequestRecord, seconds: float) -> None:
        status = record.status or 0
        if status >= 400:
            self._metrics.record_error(status, record.error_code)
            level, verb = (logging.INFO, "refused") if status < 500 else (logging.WARNING, "failed")
            description = _describe(scope, record)
            logger.log(level, "%s %s", verb, description, extra={"status": status})
        if self._access_log and scope["path"] not in self._unlogged_paths:
            access_logger.info("%s, in %.3f s", _describe(scope, record), seconds)


def _new_record(headers: Headers) -> RequestRecord:
    """Returns a record with the client's id if that is safe to log, and otherwise a random one."""
    offered_id = headers.get("x-request-id", "")
    if _SAFE_ID.fullmatch(offered_id):
        return RequestRecord(offered_id, id_is_from_client=True)
    return RequestRecord(secrets.token_hex(16), id_is_from_client=False)


def _describe(scope: Scope, record: RequestRecord) -> str:
    """Returns a request's method, path, sender and outcome. Its query may hold a key."""
    target = f"{_printable(scope['method'])} {_printable(scope['path'])}"
    client = scope.get("client")
    # The address may come from a proxy's X-Forwarded-For header.
    sender = f" from {_printable(client[0])}" if client else ""
    return f"{target}{sender}: {record.describe_outcome()}"


def _printable(text: str) -> str:
    """Returns the start of a client's text, percent-encoded so that it cannot forge a log line."""
    return quote(text[:_MAX_TARGET_LENGTH], safe="/:", errors="replace")[:_MAX_TARGET_LENGTH]
