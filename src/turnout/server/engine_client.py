"""The HTTP process's end of the engine: sends it jobs, and routes its tokens to whoever waits for them."""

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import tokenizers

from turnout.outputs.events import TokenEvent
from turnout.server import ipc
from turnout.server.engine_process import EngineProcess
from turnout.server.errors import ApiError
from turnout.server.generation import Generation
from turnout.server.metrics import Metrics
from turnout.server.watchdog import Watchdog

T = TypeVar("T")
logger = logging.getLogger(__name__)


class EngineClient:
    _writer: asyncio.StreamWriter

    def __init__(
        self,
        process: EngineProcess,
        tokenizer: tokenizers.Tokenizer,
        metrics: Metrics,
        watchdog: Watchdog,
    ) -> None:
        self._process, self._tokenizer, self._metrics = process, tokenizer, metrics
        self._ids = map(str, itertools.count())
        self._open: dict[str, Generation] = {}  # by the id of each of its jobs
        self._closed: str | None = None
        self._closing = asyncio.Event()
        self._watchdog = watchdog
        self.terminated: asyncio.Future[str]  # with who got SIGTERM

    async def connect(self) -> "asyncio.Task[str]":
        """The task ends if the engine does, and says why."""
        reader, self._writer = await asyncio.open_unix_connection(
            sock=self._process.channel, limit=1 << 24
        )
        self.terminated = asyncio.get_running_loop().create_future()
        self._watching = asyncio.create_task(self._watch())
        return asyncio.create_task(self._listen(reader))

    def quit(self) -> None:
        """Close, and have a split model end its other ranks."""
        if self._process.has_ranks and not self._closed:
            self._send(ipc.Quit())
            self._process.quitting = True
        self.close("the server is shutting down")

    def check_alive(self) -> None:
        if self._closed:
            raise ApiError(503, self._closed)

    def close(self, reason: str) -> None:
        """Fail every request, present and future."""
        self._closed = self._closed or reason
        self._closing.set()
        for generation in self._open.values():
            generation.fail(ApiError(503, self._closed))

    async def unless_closed(self, work: Awaitable[T]) -> T:
        """For slow work on a request that has no jobs yet, which `close` must fail too."""
        task, closing = asyncio.ensure_future(work), asyncio.ensure_future(self._closing.wait())
        try:
            await asyncio.wait([task, closing], return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
            closing.cancel()
        if not task.done():
            self.check_alive()
        return task.result()

    @contextmanager
    def generate(self, jobs: Sequence[ipc.EngineRequest], arrived: float) -> Iterator[Generation]:
        """Whatever is unfinished when the block is left is stopped, and gives its blocks back."""
        self.check_alive()
        by_id = dict(zip(self._ids, jobs, strict=False))
        generation = Generation(by_id, self._tokenizer, self._metrics, arrived)
        try:
            for request_id, job in by_id.items():
                self._open[request_id] = generation
                self._send(ipc.Add(request_id, job))
                self._metrics.submit(job.params.n)
            yield generation
        finally:
            for request_id in by_id:
                self._open.pop(request_id, None)
            for stop in generation.abandon():
                self._send(stop)

    def _send(self, message: ipc.Add | ipc.Abort | ipc.Quit) -> None:
        if not self._writer.is_closing():
            self._writer.writelines(ipc.encode_in_parts(message))

    async def _watch(self) -> None:
        """Fails every request and drops the connection to the engine once it hangs, which ends the server."""
        watchdog = self._watchdog
        while not (watchdog.silent or watchdog.stalled):
            await asyncio.sleep(ipc.HEARTBEAT_SECONDS)
            watchdog.tick(ipc.HEARTBEAT_SECONDS)
        if watchdog.silent:
            cause = self._process.silence(watchdog.timeout)
        else:
            cause = f"{self._process.name} hangs: a step has made no progress for {watchdog.timeout:g} s"
        self.close(f"the engine failed: {cause}")
        self._writer.transport.abort()

    async def _listen(self, reader: asyncio.StreamReader) -> str:
        while not self._closed:
            try:
                message = await ipc.receive_async(reader)
            except (EOFError, OSError):
                self.close(self._closed or self._process.exit_reason())
                break
            self._watchdog.heard(message)
            match message:
                case ipc.Report():
                    self._route(message)
                case ipc.Refused() if generation := self._open.get(message.request_id):
                    generation.fail(ApiError(400, message.reason))
                case ipc.RequestFailed() if generation := self._open.get(message.request_id):
                    generation.fail(ApiError.internal(message.error_name))
                case ipc.Log():
                    logger.log(message.level, "%s", message.message)
                case ipc.Terminated() if not self.terminated.done():
                    self.terminated.set_result(message.who)
                case ipc.Failed():
                    self.close(f"the engine failed: {message.reason}")
        return str(self._closed)

    def _route(self, report: ipc.Report) -> None:
        now = time.monotonic()
        self._metrics.step(report)
        for event in itertools.starmap(TokenEvent, report.events):
            if generation := self._open.get(event.request_id):
                try:
                    finished = generation.add(event, now)
                except Exception as error:  # it must not take the other requests with it
                    generation.fail(ApiError.of(error))
                    continue
                if finished and event.finish_reason is None:  # the engine does not see stop strings
                    self._send(ipc.Abort(event.request_id, event.index))
