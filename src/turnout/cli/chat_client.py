"""Streams chat completions for `turnout chat`, from a server or from an app in this process."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from starlette.types import ASGIApp

from turnout.bench.serving.client import Endpoint
from turnout.bench.serving.stream import EventParser, error_message
from turnout.outputs.request_output import ToolCall
from turnout.server import asgi_client
from turnout.server.asgi_client import AppResponse
from turnout.validation import escape_controls, one_line

Json = dict[str, Any]
OnDelta = Callable[[str, str], None]  # takes the next reasoning and the next text

_MODELS_TIMEOUT_SECONDS = 30
_MALFORMED = (ValueError, AttributeError, LookupError, TypeError)


class ChatError(RuntimeError):
    """A request that was refused or that failed. `status` and `code` are the server's."""

    def __init__(self, message: str, status: int | None = None, code: object = None) -> None:
        super().__init__(escape_controls(message))  # it may quote the server
        self.status = status
        self.code = code


@dataclass
class Reply:
    """As much of a reply as has come. Its times are by `time.perf_counter`."""

    start_time: float = field(default_factory=time.perf_counter)
    first_token_time: float | None = None
    text: str = ""
    tool_calls: dict[int, ToolCall] = field(default_factory=dict)  # by index
    finish_reason: str | None = None
    num_tokens: int | None = None

    def add_chunk(self, chunk: Json) -> tuple[str, str]:
        """Records a chunk of the stream, and returns its reasoning and its text."""
        self.num_tokens = (chunk.get("usage") or {}).get("completion_tokens", self.num_tokens)
        if not chunk.get("choices"):
            return "", ""
        choice = chunk["choices"][0]
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        delta = choice.get("delta") or {}
        reasoning = str(delta.get("reasoning") or delta.get("reasoning_content") or "")
        text = delta.get("content") or ""
        self.text += text
        for call_delta in delta.get("tool_calls") or ():
            call = self.tool_calls.get(call_delta["index"], ToolCall("", ""))
            function = call_delta.get("function") or {}
            self.tool_calls[call_delta["index"]] = ToolCall(
                call.name + (function.get("name") or ""),
                call.arguments + (function.get("arguments") or ""),
            )
        if (reasoning or text) and self.first_token_time is None:
            self.first_token_time = time.perf_counter()
        return reasoning, text


class ChatClient(ABC):
    """A client of `/v1/chat/completions`."""

    async def stream(self, fields: Json, reply: Reply, on_delta: OnDelta) -> None:
        """Sends a request and fills in `reply`, which keeps what came before a failure."""
        body = fields | {"stream": True, "stream_options": {"include_usage": True}}
        async with self._post(json.dumps(body).encode()) as response:
            if response.status != 200:
                raise _refusal(response.status, await response.read())
            parser = EventParser()
            async for block in response.blocks:
                for event in parser.feed(block):
                    if event.data.strip() not in ("", "[DONE]"):
                        on_delta(*_read_chunk(event.data, reply))
        if reply.finish_reason is None:
            raise ChatError("the server's stream of events ended before the reply did")

    @abstractmethod
    def _post(self, body: bytes) -> AbstractAsyncContextManager[AppResponse]:
        """Sends the request. Leaving the block early cancels it."""


class LocalClient(ChatClient):
    """Talks to the app of a model that this command has loaded."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    def _post(self, body: bytes) -> AbstractAsyncContextManager[AppResponse]:
        return asgi_client.post(self._app, "/v1/chat/completions", body)


class RemoteClient(ChatClient):
    """Talks to any server with OpenAI's API, such as one at http://localhost:8000/v1."""

    def __init__(self, base_url: str, api_key: str | None) -> None:
        self._base_url = base_url
        headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self._endpoint = Endpoint(f"{base_url}/chat/completions", chat=True, headers=headers)

    async def first_model(self) -> str:
        """Returns the name of the first model that the server lists."""
        url = f"{self._base_url}/models"
        timeout = aiohttp.ClientTimeout(_MODELS_TIMEOUT_SECONDS)
        async with self._session() as session, session.get(url, timeout=timeout) as response:
            body = await response.read()
        if response.status != 200:
            raise ChatError(f"{url} answers {response.status}: {_refusal(response.status, body)}")
        try:
            return str(json.loads(body)["data"][0]["id"])
        except _MALFORMED:
            raise ChatError(f"{url} lists no model; give --model-name") from None

    @asynccontextmanager
    async def _post(self, body: bytes) -> AsyncIterator[AppResponse]:
        url = self._endpoint.url
        async with self._session() as session, session.post(url, data=body) as response:
            yield AppResponse(response.status, response.content.iter_any())

    @asynccontextmanager
    async def _session(self) -> AsyncIterator[aiohttp.ClientSession]:
        """Yields a session for one request, as no connection would outlast the user's typing."""
        try:
            async with self._endpoint.session() as session:
                yield session
        except aiohttp.ClientConnectorError as error:
            raise ChatError(
                f"cannot reach {self._base_url}: {one_line(error.os_error)}; start a server with "
                "`turnout serve MODEL`, or use `turnout chat MODEL`"
            ) from error
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = one_line(error) or type(error).__name__
            raise ChatError(f"the connection to {self._base_url} failed: {cause}") from error


def _read_chunk(data: str, reply: Reply) -> tuple[str, str]:
    """Adds an event's data to the reply, and returns its reasoning and its text."""
    try:
        chunk = json.loads(data)
        if chunk.get("error"):
            raise ChatError(error_message(data))
        return reply.add_chunk(chunk)
    except _MALFORMED:
        raise ChatError(f"the server sent a malformed event: {data[:200]!r}") from None


def _refusal(status: int, body: bytes) -> ChatError:
    text = body.decode(errors="replace")
    try:
        code = json.loads(text)["error"]["code"]
    except _MALFORMED:
        code = None
    if status == 401:
        return ChatError("the API key is missing or wrong; give --api-key", status)
    return ChatError(error_message(text) or f"HTTP {status}", status, code)
