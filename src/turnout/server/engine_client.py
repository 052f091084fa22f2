"""The HTTP process's client of the engine: sends it requests, and routes their outputs back."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from turnout.logs import logging_for_request
from turnout.outputs.events import NOT_FINITE
from turnout.outputs.processor import CompletionId, OutputProcessor
from turnout.process.channel import AsyncChannel, ChannelClosed
from turnout.server import ipc
from turnout.server.engine_process import EngineProcess, relay_log
from turnout.server.errors import ApiError
from turnout.server.metrics import Metrics
from turnout.server.output_collector import OutputCollector
from turnout.server.watchdog import EngineWatchdog

T = TypeVar("T")
_BUSY_WAIT_SECONDS = 1.0  # for an open request's token, before a health probe asks for its own


class _TokenWait(NamedTuple):
    """A health probe's wait for the engine's next token."""

    request_id: str  # of the probe's own request, if it sends one
    has_token: "asyncio.Future[bool]"  # False if that request ends without one


class EngineClient:
    """The asynchronous counterpart of `LLMEngine`, for an engine core in another process."""

    # `connect` sets these.
    _channel: AsyncChannel
    output_handler: "asyncio.Task[str]"  # ends when the engine does, and returns the reason
    terminated: "asyncio.Future[str]"  # gets the name of an engine process that received SIGTERM

    def __init__(
        self,
        process: EngineProcess,
        output_processor: OutputProcessor,
        metrics: Metrics,
        watchdog: EngineWatchdog,
    ) -> None:
        self._process = process
        self._output_processor = output_processor
        self._metrics = metrics
        self._watchdog = watchdog
        self._request_counter = itertools.count()
        self._collectors: dict[str, OutputCollector] = {}  # by the id of each open request
        self._token_wait: _TokenWait | None = None
        self._close_reason: str | None = None
        self._closed = asyncio.Event()

    async def connect(self) -> None:
        """Starts to receive the engine's messages, and to watch for a hang."""
        self._channel = await self._process.connect()
        self.terminated = asyncio.get_running_loop().create_future()
        self._watchdog_task = asyncio.create_task(self._run_watchdog())
        self.output_handler = asyncio.create_task(self._run_output_handler())

    @contextmanager
    def generate(
        self, requests: Sequence[ipc.EngineRequest], arrival_time: float
    ) -> Iterator[OutputCollector]:
        """Submits the requests, and yields the collector of their outputs.

        Leaving the block aborts the completions that have not finished, which frees their blocks.
        """
        self.check_alive()
        collector = OutputCollector(self._metrics, arrival_time)
        request_ids = [str(next(self._request_counter)) for _ in requests]
        try:
            for request_id, request in zip(request_ids, requests, strict=True):
                self._add_request(request_id, request, collector)
            yield collector
        finally:
            collector.close()
            for request_id in request_ids:
                self._collectors.pop(request_id, None)
                self._abort(self._output_processor.abort_request(request_id))

    async def wait_for_token(self, probe: ipc.EngineRequest) -> None:
        """Returns once the engine produces a token, or raises a 503. One call may run at a time.

        Any request's token will do, so a long queue does not hold this up. If none comes soon,
        `probe` is submitted, and is left out of the metrics' counters and histograms.
        """
        request_id = str(next(self._request_counter))
        has_token: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._token_wait = _TokenWait(request_id, has_token)
        try:
            if self._collectors:
                await asyncio.wait([has_token], timeout=_BUSY_WAIT_SECONDS)
            if not has_token.done():
                self.check_alive()
                self._channel.send(ipc.AddRequest(request_id, probe.prompt, probe.params, None))
                self._metrics.record_probe_submitted()
                await self.unless_closed(has_token)
                self._abort([CompletionId(request_id, 0)])  # it may still be in the queue
        finally:
            self._token_wait = None
        if not has_token.result():
            raise ApiError(503, NOT_FINITE)

    async def unless_closed(self, work: Awaitable[T]) -> T:
        """Awaits slow work before `generate`, or raises a 503 if the engine is closed first."""
        task = asyncio.ensure_future(work)
        closed = asyncio.ensure_future(self._closed.wait())
        try:
            await asyncio.wait([task, closed], return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
            closed.cancel()
        if not task.done():
            self.check_alive()
        return task.result()

    @property
    def is_alive(self) -> bool:
        return not self._close_reason

    @property
    def num_advances(self) -> int:
        """A count that grows while the engine finishes steps or kernels, even with no token."""
        return self._watchdog.num_advances

    def check_alive(self) -> None:
        """Raises a 503 once the engine is closed."""
        if self._close_reason:
            raise ApiError(503, self._close_reason)

    def shutdown(self) -> None:
        """Fails the open requests, and asks a tensor-parallel engine to end its workers."""
        if not self._close_reason:
            self._process.request_quit()
        self._close("the server is shutting down")

    def _add_request(
        self, request_id: str, request: ipc.EngineRequest, collector: OutputCollector
    ) -> None:
        prompt = request.prompt
        request_output = self._output_processor.add_request(
            request_id, prompt.text, prompt.token_ids, request.params, request.parse_options
        )
        collector.add_request(request, request_output)
        self._collectors[request_id] = collector
        message = ipc.AddRequest(
            request_id,
            prompt,
            request.params,
            request.grammar,
            request.rules,
            request.priority,
            collector.http_request_id,
        )
        self._channel.send(message)
        self._metrics.record_submitted(request.params.n)

    def _abort(self, completions: Iterable[CompletionId]) -> None:
        for request_id, index in completions:
            self._channel.send(ipc.AbortCompletion(request_id, index))

    def _fail_request(self, request_id: str, error: ApiError) -> None:
        collector = self._collectors.get(request_id)
        if collector:  # otherwise its HTTP client has left
            collector.fail(error)

    def _close(self, reason: str) -> None:
        """Fails every request, present and future. The first reason stays."""
        self._close_reason = self._close_reason or reason
        self._closed.set()
        for collector in self._collectors.values():
            collector.fail(ApiError(503, self._close_reason))

    async def _run_output_handler(self) -> str:
        while not self._close_reason:
            try:
                message = await self._channel.receive()
            except ChannelClosed:
                self._close(self._close_reason or self._process.exit_reason())
            else:
                self._watchdog.record(message)
                self._handle_message(message)
        return self._close_reason

    def _handle_message(self, message: object) -> None:
        match message:
            case ipc.StepOutput():
                self._handle_step(message)
            case ipc.GrammarRefused():
                self._fail_request(message.request_id, ApiError(400, message.reason))
            case ipc.RequestFailed():
                self._fail_request(message.request_id, ApiError.internal(message.error_name))
            case ipc.Log():
                relay_log(message)
            case ipc.Terminated() if not self.terminated.done():
                self.terminated.set_result(message.process_name)
            case ipc.EngineFailed():
                self._close(f"the engine failed: {message.reason}")

    def _handle_step(self, step: ipc.StepOutput) -> None:
        now = time.monotonic()
        self._metrics.record_step(step.stats, step.num_received)
        processed = self._output_processor.process_outputs(step.events())
        for update in processed.updates:
            collector = self._collectors[update.request_output.request_id]
            try:
                collector.put(update, now)
            except Exception as error:  # it must not take the other requests with it
                self._fail_with_exception(collector, error)
        self._metrics.record_generated(processed.updates)
        for request_id, failure in processed.failures.items():
            self._fail_with_exception(self._collectors[request_id], failure)
        self._abort(processed.to_abort)
        if self._token_wait:
            self._end_token_wait(self._token_wait, step)

    def _fail_with_exception(self, collector: OutputCollector, error: Exception) -> None:
        with logging_for_request(collector.http_request_id):
            collector.fail(ApiError.from_exception(error))

    def _end_token_wait(self, wait: _TokenWait, step: ipc.StepOutput) -> None:
        """Ends the wait if the step has a token, or has ended the probe's request without one."""
        has_token = any(event.token_ids for event in step.events())
        ends_probe = any(event.request_id == wait.request_id for event in step.events())
        if (has_token or ends_probe) and not wait.has_token.done():
            wait.has_token.set_result(has_token)

    async def _run_watchdog(self) -> None:
        """Fails every request and closes the channel if the engine hangs, which ends the server."""
        symptom = await self._watchdog.wait_for_hang()
        self._close(f"the engine failed: {self._process.name} hangs: {symptom}")
        self._channel.close()
