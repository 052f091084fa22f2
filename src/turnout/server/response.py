"""Runs a request's jobs, and sends the result whole or as server-sent events."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import ClassVar

from pydantic_core import to_json
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from turnout.server import ipc
from turnout.server.engine_client import EngineClient
from turnout.server.errors import ApiError
from turnout.server.generation import Choice, Generation, Piece, usage
from turnout.server.middleware import RequestContext
from turnout.server.openai import protocol
from turnout.server.openai.protocol import Json
from turnout.server.served_model import ServedModel
from turnout.server.settings import MAX_PROMPT_SCORES

_BYTES_A_TOKEN = 16  # in each completion's lists, in the two processes
_BYTES_A_SCORE = 512


class Renderer(ABC):
    """How one request's choices are written: as a chat's, or as a completion's."""

    prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: ServedModel, request: protocol.Generate) -> None:
        self.model, self.request = model, request

    @abstractmethod
    def whole(self, choice: Choice) -> Json: ...

    @abstractmethod
    def chunks(self, piece: Piece) -> Iterator[Json]:
        """None, where the piece's text is held back and nothing else is asked for."""

    def about_prompt(self, choice: Choice) -> Json:
        """What the response has beside its choices; a stream has it in its first chunk."""
        return {}

    def entry(self, choice: Choice, tokens: range, last: bool) -> Json:
        """What the two shapes share."""
        output = choice.output
        entry: Json = {"index": choice.index, "logprobs": None, "finish_reason": None}
        if last:
            called = output.tool_calls and output.finish_reason == "stop"
            entry |= {"finish_reason": "tool_calls" if called else output.finish_reason}
            entry |= {"stop_reason": output.stop_reason}
        if self.request.return_token_ids:
            entry["token_ids"] = output.token_ids[tokens.start : tokens.stop]
        return entry


class GenerationResponse(Response):
    """The jobs run only while this is being sent, so however that ends, they do too."""

    def __init__(
        self,
        engine: EngineClient,
        visit: RequestContext,
        jobs: Sequence[ipc.EngineRequest],
        shape: Renderer,
    ) -> None:
        super().__init__()
        media = sum(job.prompt.media_bytes for job in jobs)
        tokens = sum(len(job.prompt.token_ids) * job.params.n for job in jobs)
        params = jobs[0].params
        scores = 0 if params.prompt_logprobs is None else tokens * (params.prompt_logprobs + 1)
        if scores > MAX_PROMPT_SCORES:
            message = f"the request asks for {scores:,} log-probabilities of prompts; the most is {MAX_PROMPT_SCORES:,}"
            raise ApiError(400, message, "logprobs")
        visit.share.take(size=2 * media + _BYTES_A_TOKEN * tokens + _BYTES_A_SCORE * scores)
        self._engine, self._visit, self._jobs, self._shape = engine, visit, jobs, shape
        self._scores_a_token = 0 if params.logprobs is None else params.logprobs + 1
        self._scored = bool(scores or self._scores_a_token)
        self._head = {
            "id": f"{shape.prefix}-{shape.request.request_id or secrets.token_hex(16)}",
            "object": shape.chunk_object if shape.request.stream else shape.whole_object,
            "created": int(time.time()),
            "model": shape.model.name,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._engine.generate(self._jobs, self._visit.arrived) as generation:
            if self._shape.request.stream:
                headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
                stream = StreamingResponse(
                    self._events(generation), headers=headers, media_type="text/event-stream"
                )
                await stream.stream_response(send)
            else:
                await Response(await self._whole(generation), media_type="application/json")(
                    scope, receive, send
                )

    async def _whole(self, generation: Generation) -> bytes:
        async for _ in self._pieces(generation):
            pass

        def write() -> bytes:
            body = {
                "choices": list(map(self._shape.whole, generation.choices)),
                "usage": generation.usage(),
            }
            return _json(self._head | body | self._shape.about_prompt(generation.choices[0]))

        return await asyncio.to_thread(write) if self._scored else write()

    async def _pieces(self, generation: Generation) -> AsyncIterator[list[Piece]]:
        async for pieces in generation.pieces():
            if self._scores_a_token:
                self._visit.share.take(size=len(pieces) * self._scores_a_token * _BYTES_A_SCORE)
            yield pieces

    async def _events(self, generation: Generation) -> AsyncIterator[bytes]:
        options = self._shape.request.stream_options or protocol.StreamOptions()
        head = self._head | ({"usage": None} if options.include_usage else {})
        once = self._shape.about_prompt(generation.choices[0])

        def write(pieces: list[Piece]) -> bytes:
            events = []
            for piece in pieces:
                if options.continuous_usage_stats:
                    head["usage"] = usage(len(piece.choice.job.prompt.token_ids), piece.tokens.stop)
                for entry in self._shape.chunks(piece):
                    events.append(_event({**head, "choices": [entry], **once}))
                    once.clear()
            return b"".join(events)

        try:
            async for pieces in self._pieces(generation):
                may_echo = self._scored and any(piece.tokens.start == 0 for piece in pieces)
                if events := await asyncio.to_thread(write, pieces) if may_echo else write(pieces):
                    yield events
            if options.include_usage:
                yield _event(head | {"choices": [], "usage": generation.usage()})
        except Exception as error:  # the status has been sent
            yield _event(ApiError.of(error).as_json())
        yield b"data: [DONE]\n\n"


def _event(content: Json) -> bytes:
    return b"data: %b\n\n" % _json(content)


def _json(content: Json) -> bytes:
    """In ASCII, because some clients split a stream at Unicode's line separators, or read it as Latin-1."""
    return to_json(content, ensure_ascii=True, inf_nan_mode="null")
