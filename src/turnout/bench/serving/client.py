"""Talks to the server: builds the body of a request, sends one, and finds the served model."""

import asyncio
import json
import time
import urllib.request
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohttp

from turnout.bench.serving.datasets import SampleRequest
from turnout.bench.serving.stream import EventParser, ReplyReader, RequestResult, error_message
from turnout.validation import one_line

_CONNECT_TIMEOUT_SECONDS = 60
_READ_TIMEOUT_SECONDS = 6 * 3600
_MODELS_TIMEOUT_SECONDS = 10
_KEEPALIVE_SECONDS = 2  # uvicorn hangs up after five, and a request sent at that moment would fail
# After [DONE], the connection waits so long for the reply's end, and the next request for that.
_LINGER_SECONDS = 0.25
_REUSE_WAIT_SECONDS = 0.002
_LOCAL_HOSTS = ("localhost", "127.0.0.1", "0.0.0.0", "::1")
RETRY_SECONDS = 1.0


@dataclass(frozen=True)
class Endpoint:
    """A server's completions or chat route, with what is sent in every request to it."""

    url: str
    chat: bool
    headers: Mapping[str, str] = field(default_factory=dict)
    extra_body: Mapping[str, Any] = field(default_factory=dict)  # None takes a field out
    verify: bool = True  # the server's certificate
    request_id_prefix: str | None = None

    def body(self, model: str, request: SampleRequest) -> bytes:
        """Returns the JSON body of a request for a streamed reply."""
        fields: dict[str, Any] = {"model": model}
        if self.chat:
            content: list[dict[str, Any]] = [{"type": "text", "text": request.prompt}]
            content += [{"type": "image_url", "image_url": {"url": url}} for url in request.images]
            fields["messages"] = [{"role": "user", "content": content}]
            fields["max_completion_tokens"] = request.output_len
        elif request.images:
            raise ValueError("the data set has images, which need --backend openai-chat")
        else:
            fields["prompt"] = request.prompt
            fields["max_tokens"] = request.output_len
            fields["repetition_penalty"] = 1.0
        fields |= {"stream": True, "stream_options": {}, **self.extra_body}
        if isinstance(fields["stream_options"], dict):
            fields["stream_options"] = {"include_usage": True, **fields["stream_options"]}
        fields = {name: value for name, value in fields.items() if value is not None}
        return json.dumps(fields).encode()

    def session(self) -> aiohttp.ClientSession:
        """Returns a session with no limit on its connections."""
        connector = aiohttp.TCPConnector(
            limit=0, ssl=self.verify, keepalive_timeout=_KEEPALIVE_SECONDS
        )
        timeout = aiohttp.ClientTimeout(
            sock_connect=_CONNECT_TIMEOUT_SECONDS, sock_read=_READ_TIMEOUT_SECONDS
        )
        return aiohttp.ClientSession(
            connector=connector,
            timeout=timeout,
            headers={"content-type": "application/json", **self.headers},
            proxy=_find_proxy(self.url),
        )


class ListedModel(NamedTuple):
    """A model as `/v1/models` lists it."""

    name: str  # by which requests ask for it
    root: str  # the folder or the name on the Hub that it was loaded from


async def send(
    session: aiohttp.ClientSession,
    url: str,
    body: bytes,
    arrival_time: float | None = None,
    request_id: str | None = None,
    clock: Callable[[], float] = time.perf_counter,
) -> RequestResult:
    """Sends one request and reads its reply. A failure is recorded in the result, not raised."""
    send_time = clock()
    arrival_time = send_time if arrival_time is None else min(arrival_time, send_time)
    result = RequestResult(arrival_time, send_time)
    headers = {"x-request-id": request_id} if request_id else None
    try:
        response = await session.post(url, data=body, headers=headers)
        try:
            await _read_response(response, ReplyReader(result), clock)
        except BaseException:
            response.release()
            raise
    except aiohttp.ClientPayloadError:
        result.error = "the stream was cut short: the connection was lost"
    except (aiohttp.ClientError, OSError) as error:
        result.error = f"the connection failed: {one_line(error) or type(error).__name__}"
    except ValueError as error:
        result.error = str(error)
    result.end_time = clock()
    if not result.error and response.connection:
        # The reply's end is usually just behind, and frees the connection for the next request.
        release = asyncio.create_task(_release_at_end(response))
        await asyncio.wait([release], timeout=_REUSE_WAIT_SECONDS)
    return result


async def _read_response(
    response: aiohttp.ClientResponse, reader: ReplyReader, clock: Callable[[], float]
) -> None:
    """Feeds a response's events to the reader, until [DONE] or the end."""
    if response.status != 200:
        raise ValueError(await _describe_http_error(response))
    parser = EventParser()
    has_events = False
    async for block in response.content.iter_any():
        now = clock()
        for event in parser.feed(block):
            has_events = True
            reader.read(event, now)
            if reader.done:
                reader.close()
                return
    if not has_events and response.content_type in ("application/json", "text/html"):
        raise ValueError(
            f"the reply is not a stream of events: its type is {response.content_type}"
        )
    reader.close()


async def _release_at_end(response: aiohttp.ClientResponse) -> None:
    """Releases a response once it has ended, since only then does aiohttp reuse its connection."""
    with suppress(aiohttp.ClientError, OSError):
        async with response, asyncio.timeout(_LINGER_SECONDS):
            await response.content.wait_eof()


async def find_model(endpoint: Endpoint, name: str | None, ready_timeout: float = 0) -> ListedModel:
    """Returns the server's model of this name, or its first one if the name is None.

    With a `ready_timeout`, this waits for up to so many seconds until the server has answered a
    request.
    """
    async with endpoint.session() as session:
        if not ready_timeout:
            return await _look_up_model(session, endpoint.url, name)
        cause = "it has not answered"
        try:
            async with asyncio.timeout(ready_timeout):
                while True:
                    try:
                        return await _probe_model(session, endpoint, name)
                    except ValueError as error:
                        cause = str(error)
                    await asyncio.sleep(RETRY_SECONDS)
        except TimeoutError:
            message = f"{endpoint.url} was not ready after {ready_timeout:g} s: {cause}"
            raise ValueError(message) from None


async def _probe_model(
    session: aiohttp.ClientSession, endpoint: Endpoint, name: str | None
) -> ListedModel:
    """Returns the model once it has generated a token, or raises a ValueError."""
    model = await _look_up_model(session, endpoint.url, name)
    body = endpoint.body(model.name, SampleRequest("Hello", output_len=1))
    result = await send(session, endpoint.url, body)
    if result.error:
        raise ValueError(result.error)
    return model


async def _look_up_model(session: aiohttp.ClientSession, url: str, name: str | None) -> ListedModel:
    """Asks `/v1/models` for a model. The route is optional if the model's name is known."""
    parts = urlsplit(url)
    base_path = parts.path.removesuffix("/completions").removesuffix("/chat")
    models_url = parts._replace(path=f"{base_path}/models").geturl()
    try:
        models = await _list_models(session, models_url)
        cause = "it lists none"
    except aiohttp.ClientConnectorError as error:
        raise ValueError(f"cannot reach {url}: {error}") from error
    except (aiohttp.ClientError, OSError, ValueError, LookupError, TypeError) as error:
        models = []
        cause = str(error) or type(error).__name__

    if name is None:
        if not models:
            raise ValueError(f"give --model, because {models_url} does not name one: {cause}")
        return models[0]
    matches = [model for model in models if model.name == name]
    # A folder may have been typed with its slash on one side only.
    matches += [model for model in models if model.name.rstrip("/") == name.rstrip("/")]
    return matches[0] if matches else ListedModel(name, root=name)


async def _list_models(session: aiohttp.ClientSession, models_url: str) -> list[ListedModel]:
    timeout = aiohttp.ClientTimeout(_MODELS_TIMEOUT_SECONDS)
    async with session.get(models_url, timeout=timeout) as response:
        if response.status != 200:
            raise ValueError(await _describe_http_error(response))
        listing = await response.json(content_type=None)
    return [
        ListedModel(name=str(entry["id"]), root=str(entry.get("root") or entry["id"]))
        for entry in listing["data"]
    ]


async def _describe_http_error(response: aiohttp.ClientResponse) -> str:
    body = await response.text(errors="replace")
    return f"HTTP {response.status}: {error_message(body) or response.reason}"


def _find_proxy(url: str) -> str | None:
    """Returns the environment's proxy for a URL.

    aiohttp's `trust_env` would look it up again for each request, in a thread.
    """
    parts = urlsplit(url)
    if parts.hostname in _LOCAL_HOSTS or urllib.request.proxy_bypass(parts.netloc):
        return None
    return urllib.request.getproxies().get(parts.scheme)
