"""Test-compiles each new grammar in a disposable process, before the engine is asked to compile it.

llguidance cannot be interrupted, and a pattern within the size limit can take it a minute and
gigabytes. That work does not depend on the vocabulary, so the checker processes get only the
special tokens, and are small and quick to start.
"""

import asyncio
import signal
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from turnout.errors import InputError
from turnout.process.channel import AsyncChannel, Channel, ChannelClosed
from turnout.process.child import ChildProcess, ExitStatus, close_all
from turnout.process.parent import connect_to_parent
from turnout.server.errors import ApiError
from turnout.structured_output.compiler import Compiler, GrammarSpec
from turnout.structured_output.manager import StructuredOutputManager
from turnout.structured_output.token_index import SpecialTokens, TokenIndex

MAX_COMPILE_SECONDS = 2  # of CPU time
MAX_PROCESSES = 4
MAX_CACHED_RESULTS = 64  # each keeps its schemas in memory
_SCALE_UP_DELAY = 0.1  # seconds that a request waits for a busy process before it starts another


class _CheckResult(NamedTuple):
    """The outcome of test-compiling one grammar."""

    refusal: str | None = None  # why the grammar cannot be enforced, if it cannot
    cacheable: bool = True  # False if the outcome may be the host's fault and not the grammar's


@dataclass
class _PendingCheck:
    """A check that is queued or running, which all requests with its grammar share."""

    task: "asyncio.Task[_CheckResult]"
    num_waiters: int = 0


class GrammarCheck:
    """Checks each distinct grammar once, and remembers the latest results.

    A `GrammarSpec` includes its cache scope, so tenants never share a result.
    """

    def __init__(self, grammars: StructuredOutputManager) -> None:
        self._pool = _CheckerPool(grammars)
        self._results: OrderedDict[GrammarSpec, _CheckResult] = OrderedDict()  # oldest use first
        self._pending: dict[GrammarSpec, _PendingCheck] = {}
        # The event loop refers to its tasks only weakly.
        self._running: set[asyncio.Task[_CheckResult]] = set()

    async def check(self, spec: GrammarSpec) -> None:
        """Raises ApiError if the grammar cannot be enforced."""
        result = self._results.get(spec)
        if result is None:
            result = await self._join_check(spec)
        else:
            self._results.move_to_end(spec)
        if result.refusal:
            raise ApiError(400, result.refusal)

    def close(self) -> None:
        """Ends the checker processes."""
        self._pool.close()

    async def _join_check(self, spec: GrammarSpec) -> _CheckResult:
        """Waits for the grammar's check, and starts it unless another request has done so."""
        pending = self._pending.get(spec)
        if pending is None:
            pending = _PendingCheck(asyncio.create_task(self._run_check(spec)))
            self._pending[spec] = pending
        pending.num_waiters += 1
        try:
            return await asyncio.shield(pending.task)
        finally:
            pending.num_waiters -= 1
            if pending.num_waiters == 0:
                # Clients that have left must not leave work in the queue.
                pending.task.cancel()
                del self._pending[spec]

    async def _run_check(self, spec: GrammarSpec) -> _CheckResult:
        """Checks the grammar once a process is free. Only the wait can be cancelled."""
        checker = await self._pool.acquire()
        # Even if every client leaves, the process's answer must be read before its next one.
        running = asyncio.create_task(self._check_with(checker, spec))
        self._running.add(running)
        running.add_done_callback(self._running.discard)
        return await asyncio.shield(running)

    async def _check_with(self, checker: "_CheckerHandle", spec: GrammarSpec) -> _CheckResult:
        """Runs one check, hands the checker back to the pool, and caches the result."""
        try:
            result = await checker.check(spec)
        except ChannelClosed:
            result = _result_of_death(self._pool.remove(checker))
        else:
            self._pool.release(checker)
        if result.cacheable:
            self._results[spec] = result
            if len(self._results) > MAX_CACHED_RESULTS:
                self._results.popitem(last=False)
        return result


def _result_of_death(status: ExitStatus) -> _CheckResult:
    """Returns the result for a grammar whose checker died. Only a timeout is surely its fault."""
    timed_out = status.signal is signal.SIGPROF
    outcome = f"takes over {MAX_COMPILE_SECONDS} s" if timed_out else f"crashes ({status})"
    refusal = f"the request's schemas or patterns cannot be enforced: compiling them {outcome}"
    return _CheckResult(refusal, cacheable=timed_out)


class _CheckerHandle:
    """The server's handle on one checker process, which compiles one grammar at a time."""

    _channel: AsyncChannel  # set by `connect`

    def __init__(self) -> None:
        self.process = ChildProcess(__name__)

    async def connect(self, special_tokens: SpecialTokens) -> None:
        """Waits until the process is ready. Raises ChannelClosed if it has died."""
        self._channel = await self.process.channel.to_async()
        self._channel.send(special_tokens)
        await self._channel.receive()

    async def check(self, spec: GrammarSpec) -> _CheckResult:
        """Has the process compile a grammar. Raises ChannelClosed if it dies."""
        self._channel.send(spec)
        return _CheckResult(*await self._channel.receive())

    def disconnect(self) -> None:
        self._channel.close()


class _CheckerPool:
    """A few checker processes, started on demand, so that a slow grammar holds up no other."""

    def __init__(self, grammars: StructuredOutputManager) -> None:
        self._grammars = grammars
        self._checkers: set[_CheckerHandle] = set()
        self._idle: asyncio.Queue[_CheckerHandle] = asyncio.Queue()
        self._acquire_lock = asyncio.Lock()  # serves requests in their order of arrival
        self._starting: asyncio.Task[None] | None = None

    async def acquire(self) -> _CheckerHandle:
        """Returns an idle checker, which must be given to `release` or `remove` afterwards."""
        async with self._acquire_lock:
            if not self._checkers:
                self._scale_up()
            while True:
                try:
                    async with asyncio.timeout(_SCALE_UP_DELAY):
                        checker = await self._idle.get()
                except TimeoutError:
                    self._scale_up()
                    continue
                if checker.process.is_alive():
                    return checker
                self.remove(checker)

    def release(self, checker: _CheckerHandle) -> None:
        self._idle.put_nowait(checker)

    def remove(self, checker: _CheckerHandle) -> ExitStatus:
        """Forgets a checker that has died, and returns how it died."""
        self._checkers.discard(checker)
        checker.disconnect()
        return checker.process.exit_status()

    def close(self) -> None:
        close_all(checker.process for checker in self._checkers)
        self._checkers.clear()

    def _scale_up(self) -> None:
        """Starts a checker if there is room and none is starting. Raises the last start's error."""
        if self._starting:
            if not self._starting.done():
                return
            last_start = self._starting
            self._starting = None
            last_start.result()
        if len(self._checkers) < MAX_PROCESSES:
            checker = _CheckerHandle()
            self._checkers.add(checker)
            self._starting = asyncio.create_task(self._connect(checker))

    async def _connect(self, checker: _CheckerHandle) -> None:
        try:
            await checker.connect(self._grammars.special_tokens)
        except ChannelClosed:
            status = self.remove(checker)
            message = f"the process that checks grammars did not start ({status})"
            raise RuntimeError(message) from None
        self.release(checker)


def _serve(parent: Channel) -> None:
    """Compiles the grammars that the server sends, and answers each with its result."""
    compiler = Compiler(TokenIndex(parent.receive(), token_bytes=[]))
    parent.send(None)  # ready
    while True:
        result = _compile_with_time_limit(compiler, parent.receive())
        parent.send(tuple(result))  # its class is in `__main__` here, which the server lacks


def _compile_with_time_limit(compiler: Compiler, spec: GrammarSpec) -> _CheckResult:
    """Compiles a grammar. If that takes too long, SIGPROF ends this process."""
    signal.setitimer(signal.ITIMER_PROF, MAX_COMPILE_SECONDS)
    try:
        compiler.compile(spec)
    except InputError as error:
        return _CheckResult(refusal=str(error))
    except Exception:  # the engine's process will meet the same fault, and log it
        return _CheckResult(cacheable=False)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return _CheckResult()


def main() -> None:
    # A service manager signals every process at once, but this one works while the server drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with suppress(ChannelClosed):
        _serve(connect_to_parent())


if __name__ == "__main__":
    main()
