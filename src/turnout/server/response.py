"""Runs an HTTP request's prompts, and sends the result whole or as server-sent events.

Nothing here depends on an API's format: each API supplies a `Renderer`.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Protocol

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from turnout.outputs.processor import CompletionUpdate
from turnout.server.capacity import MEDIA_COPIES
from turnout.server.engine_client import EngineClient
from turnout.server.errors import ApiError
from turnout.server.ipc import EngineRequest
from turnout.server.middleware import RequestContext
from turnout.server.output_collector import CompletionState, OutputCollector, UpdateBatch
from turnout.server.settings import MAX_PROMPT_LOGPROBS, MAX_REQUESTED_LOGPROBS

_BYTES_PER_TOKEN = 16  # in each completion's lists, in the two processes
_BYTES_PER_LOGPROB = 512
_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}


class Renderer(Protocol):
    """Writes the response to one request in an API's format.

    A stream is `start`, a `delta` for each update, and then `finish` or `error`. Any of them may
    return no bytes. A response that is not streamed is a `collect` for each update, and then
    `whole`.
    """

    def start(self, completions: Sequence[CompletionState]) -> bytes:
        """Returns the events that open the stream."""

    def delta(self, completion: CompletionState, update: CompletionUpdate) -> bytes:
        """Returns the events for one update. The completion's output may be further ahead."""

    def finish(self, completions: Sequence[CompletionState]) -> bytes:
        """Returns the events that close the stream once every completion has finished."""

    def error(self, error: ApiError) -> bytes:
        """Returns the events that close the stream after a failure."""

    def collect(self, completion: CompletionState, update: CompletionUpdate) -> None:
        """Notes what `whole` needs to know of one update."""

    def whole(self, completions: Sequence[CompletionState]) -> bytes:
        """Returns the JSON body for completions that have all finished."""


class GenerationResponse(Response):
    """A response that generates its content while it is being sent.

    However the sending ends, the requests end with it.
    """

    def __init__(
        self,
        engine: EngineClient,
        context: RequestContext,
        requests: Sequence[EngineRequest],
        renderer: Renderer,
        *,
        stream: bool,
    ) -> None:
        super().__init__()
        self._engine = engine
        self._context = context
        self._requests = requests
        self._renderer = renderer
        self._stream = stream
        params = requests[0].params  # the requests of a batch differ only in prompt and max_tokens
        self._logprobs_per_token = _entries_per_token(params.logprobs)
        if params.logprob_token_ids:
            self._logprobs_per_token += len(params.logprob_token_ids)
            _check_requested_logprobs(len(params.logprob_token_ids) * params.n * len(requests))
        self._logprobs_per_prompt_token = _entries_per_token(params.prompt_logprobs)
        self._has_logprobs = bool(self._logprobs_per_token or self._logprobs_per_prompt_token)
        self._charge_for_prompts()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._engine.generate(self._requests, self._context.arrival_time) as collector:
            if self._stream:
                events = self._stream_events(collector)
                stream = StreamingResponse(
                    events, headers=_STREAM_HEADERS, media_type="text/event-stream"
                )
                await stream.stream_response(send)
            else:
                body = await self._whole_body(collector)
                await Response(body, media_type="application/json")(scope, receive, send)

    async def _whole_body(self, collector: OutputCollector) -> bytes:
        async for batch in collector.batches():
            self._charge_for_logprobs(batch)
            for completion, update in batch:
                self._renderer.collect(completion, update)
        if self._has_logprobs:  # there can be enough of them to hold up the event loop
            return await asyncio.to_thread(self._renderer.whole, collector.completions)
        return self._renderer.whole(collector.completions)

    async def _stream_events(self, collector: OutputCollector) -> AsyncIterator[bytes]:
        try:
            opening = self._renderer.start(collector.completions)
            if opening:
                yield opening
            async for batch in collector.batches():
                self._charge_for_logprobs(batch)
                if self._has_logprobs and any(update.is_first for _, update in batch):
                    # A first chunk may echo the log-probabilities of a whole prompt.
                    events = await asyncio.to_thread(self._render_batch, batch)
                else:
                    events = self._render_batch(batch)
                if events:
                    yield events
            closing = self._renderer.finish(collector.completions)
        except Exception as cause:  # it is too late for an error status
            error = ApiError.from_exception(cause)
            self._context.record.set_error(error)
            closing = self._renderer.error(error)
            del error  # or its traceback and this frame would keep each other alive
        yield closing

    def _render_batch(self, batch: UpdateBatch) -> bytes:
        return b"".join([self._renderer.delta(completion, update) for completion, update in batch])

    def _charge_for_prompts(self) -> None:
        """Charges the quota for the prompts' media, tokens and log-probabilities."""
        requests = self._requests
        media_bytes = sum(request.prompt.media_bytes for request in requests)
        num_tokens = sum(len(request.prompt.token_ids) * request.params.n for request in requests)
        num_logprobs = num_tokens * self._logprobs_per_prompt_token
        if num_logprobs > MAX_PROMPT_LOGPROBS:
            message = (
                f"the request asks for {num_logprobs:,} log-probabilities of prompts; "
                f"the most is {MAX_PROMPT_LOGPROBS:,}"
            )
            raise ApiError(400, message, param="logprobs")
        self._context.quota.charge_bytes(
            MEDIA_COPIES * media_bytes
            + _BYTES_PER_TOKEN * num_tokens
            + _BYTES_PER_LOGPROB * num_logprobs
        )

    def _charge_for_logprobs(self, batch: UpdateBatch) -> None:
        if self._logprobs_per_token:
            num_tokens = sum(len(update.token_range) for _, update in batch)
            num_logprobs = num_tokens * self._logprobs_per_token
            self._context.quota.charge_bytes(_BYTES_PER_LOGPROB * num_logprobs)


def _check_requested_logprobs(num_per_step: int) -> None:
    """Refuses `logprob_token_ids` whose results at every step would hold up other responses."""
    if num_per_step > MAX_REQUESTED_LOGPROBS:
        message = (
            f"logprob_token_ids, counted again for each completion, has {num_per_step:,} ids; "
            f"the most is {MAX_REQUESTED_LOGPROBS:,}"
        )
        raise ApiError(400, message, param="logprob_token_ids")


def _entries_per_token(num_top_logprobs: int | None) -> int:
    """Returns how many log-probabilities a token has: its own, and those of the likeliest."""
    return 0 if num_top_logprobs is None else num_top_logprobs + 1
