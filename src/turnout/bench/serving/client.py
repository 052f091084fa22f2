"""Talking to the server: its address, the bodies of requests, and sending one."""

import asyncio
import json
import time
import urllib.request
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from turnout.bench.serving.outcome import Outcome, StreamReader, error_message
from turnout.bench.serving.sse import EventParser
from turnout.bench.serving.workload import Request
from turnout.validation import one_line

_CONNECT_SECONDS, _MODELS_SECONDS, _SILENCE_SECONDS = 60, 10, 6 * 3600
_IDLE_SECONDS = 2  # uvicorn hangs up after five, and a request sent at that moment would fail
_PAUSE_SECONDS, _LINGER_SECONDS = 0.002, 0.25  # for the end of a reply, after its [DONE]
RETRY_SECONDS = 1.0


@dataclass(frozen=True)
class Endpoint:
    url: str
    chat: bool
    headers: Mapping[str, str] = field(default_factory=dict)
    fields: Mapping[str, Any] = field(
        default_factory=dict
    )  # for every body; None takes a field out
    verify: bool = True
    request_id_prefix: str | None = None

    def body(self, model: str, request: Request) -> bytes:
        fields: dict[str, Any]
        if self.chat:
            images = [{"type": "image_url", "image_url": {"url": url}} for url in request.images]
            message = {
                "role": "user",
                "content": [{"type": "text", "text": request.prompt}, *images],
            }
            fields = {"messages": [message], "max_completion_tokens": request.output_len}
        elif request.images:
            raise ValueError("the data set has images, which need --backend openai-chat")
        else:
            fields = {
                "prompt": request.prompt,
                "max_tokens": request.output_len,
                "repetition_penalty": 1.0,
            }
        fields = {"model": model, **fields, "stream": True, "stream_options": {}, **self.fields}
        if isinstance(options := fields["stream_options"], dict):
            fields["stream_options"] = {"include_usage": True, **options}
        return json.dumps(
            {name: value for name, value in fields.items() if value is not None}
        ).encode()

    def session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, ssl=self.verify, keepalive_timeout=_IDLE_SECONDS
            ),
            timeout=aiohttp.ClientTimeout(
                sock_connect=_CONNECT_SECONDS, sock_read=_SILENCE_SECONDS
            ),
            headers={"content-type": "application/json", **self.headers},
            proxy=_proxy(self.url),
        )


async def send(
    session: aiohttp.ClientSession,
    url: str,
    body: bytes,
    arrived: float | None = None,
    request_id: str | None = None,
    clock: Callable[[], float] = time.perf_counter,
) -> Outcome:
    sent = clock()
    outcome = Outcome(sent if arrived is None else min(arrived, sent), sent)
    try:
        reply = await session.post(
            url, data=body, headers={"x-request-id": request_id} if request_id else None
        )
        try:
            await _read(reply, StreamReader(outcome), clock)
        except BaseException:
            reply.release()
            raise
    except aiohttp.ClientPayloadError:
        outcome.error = "the stream was cut short: the connection was lost"
    except (aiohttp.ClientError, OSError) as error:
        outcome.error = f"the connection failed: {one_line(error) or type(error).__name__}"
    except ValueError as error:
        outcome.error = str(error)
    outcome.ended = clock()
    if not outcome.error and reply.connection:
        # The end is usually just behind, and frees the connection for the next request. That waits only a moment.
        await asyncio.wait([asyncio.create_task(_linger(reply))], timeout=_PAUSE_SECONDS)
    return outcome


async def _read(
    reply: aiohttp.ClientResponse, reader: StreamReader, clock: Callable[[], float]
) -> None:
    if reply.status != 200:
        raise ValueError(await _refusal(reply))
    parser, streamed = EventParser(), False
    async for piece in reply.content.iter_any():
        now = clock()
        for event in parser.feed(piece):
            streamed = True
            reader.read(event, now)
            if reader.done:
                return reader.close()
    if not streamed and reply.content_type in ("application/json", "text/html"):
        raise ValueError(f"the reply is not a stream of events: its type is {reply.content_type}")
    return reader.close()


async def _linger(reply: aiohttp.ClientResponse) -> None:
    """aiohttp reuses a connection only if its reply has ended when it is released."""
    with suppress(aiohttp.ClientError, OSError):
        async with reply, asyncio.timeout(_LINGER_SECONDS):
            await reply.content.wait_eof()


async def find_model(endpoint: Endpoint, name: str | None, patience: float = 0) -> tuple[str, str]:
    """The server's name for a model, or for its first one, and where that model is from.

    With `patience`, this waits for up to that many seconds until the server has answered a request.
    """
    async with endpoint.session() as session:
        if not patience:
            return await _listed_model(session, endpoint.url, name)
        cause = "it has not answered"
        try:
            async with asyncio.timeout(patience):
                while True:
                    try:
                        found = await _listed_model(session, endpoint.url, name)
                        probe = await send(
                            session, endpoint.url, endpoint.body(found[0], Request("Hello", 1))
                        )
                        if not (cause := probe.error):
                            return found
                    except ValueError as error:
                        cause = str(error)
                    await asyncio.sleep(RETRY_SECONDS)
        except TimeoutError:
            raise ValueError(
                f"{endpoint.url} was not ready after {patience:g} s: {cause}"
            ) from None


async def _listed_model(
    session: aiohttp.ClientSession, url: str, name: str | None
) -> tuple[str, str]:
    parts = urlsplit(url)
    listing = parts._replace(
        path=parts.path.removesuffix("/completions").removesuffix("/chat") + "/models"
    ).geturl()
    models, cause = {}, "it lists none"
    try:
        async with session.get(listing, timeout=aiohttp.ClientTimeout(_MODELS_SECONDS)) as reply:
            if reply.status != 200:
                raise ValueError(await _refusal(reply))
            entries = (await reply.json(content_type=None))["data"]
            models = {str(entry["id"]): str(entry.get("root") or entry["id"]) for entry in entries}
    except aiohttp.ClientConnectorError as error:
        raise ValueError(f"cannot reach {url}: {error}") from error
    except (
        aiohttp.ClientError,
        OSError,
        ValueError,
        LookupError,
        TypeError,
    ) as error:  # the route is optional
        cause = str(error) or type(error).__name__
    if name is None:
        if not models:
            raise ValueError(f"give --model, because {listing} does not name one: {cause}")
        return next(iter(models.items()))
    # A folder may have been typed with its slash on one side only.
    name = (
        name
        if name in models
        else next((each for each in models if each.rstrip("/") == name.rstrip("/")), name)
    )
    return name, models.get(name, name)


async def _refusal(reply: aiohttp.ClientResponse) -> str:
    return (
        f"HTTP {reply.status}: {error_message(await reply.text(errors='replace')) or reply.reason}"
    )


def _proxy(url: str) -> str | None:
    """Looked up once, where aiohttp's `trust_env` would do it in a thread for each request."""
    parts = urlsplit(url)
    if parts.hostname in (
        "localhost",
        "127.0.0.1",
        "0.0.0.0",
        "::1",
    ) or urllib.request.proxy_bypass(parts.netloc):
        return None
    return urllib.request.getproxies().get(parts.scheme)
