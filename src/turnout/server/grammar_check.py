"""Compiles each request's grammar in a process that can be lost, before the engine's process is asked to.

llguidance cannot be interrupted, and a pattern within the size limit can take it a minute and gigabytes. That work
does not depend on the vocabulary, so these processes get only the special tokens, and are small and quick to start.
"""

import asyncio
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import tokenizers

from turnout import process
from turnout.errors import InputError
from turnout.server import ipc
from turnout.server.errors import ApiError
from turnout.structured_output.compiler import Compiler, GrammarSpec
from turnout.structured_output.manager import StructuredOutputManager
from turnout.structured_output.token_index import SpecialTokens, TokenIndex

MAX_SECONDS = 2  # of processor time
MAX_PROCESSES = 4
PATIENCE = 0.1  # seconds that a request waits for a busy process before it starts another


class _Checker:
    """One process, which checks one grammar at a time."""

    _reader: asyncio.StreamReader
    _writer: asyncio.StreamWriter

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.process: subprocess.Popen[bytes] = process.start_module(__name__, theirs.fileno())

    async def connect(self, special: SpecialTokens) -> None:
        """Returns once the process is ready. Raises EOFError or OSError if it has ended."""
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)
        await self.ask(special)

    async def ask(self, message: SpecialTokens | GrammarSpec) -> str | None:
        """Returns the reason for a refusal, if any. Raises EOFError or OSError if the process has ended."""
        self._writer.write(ipc.encode(message))
        try:
            refusal: str | None = await ipc.receive_async(self._reader)
        except (EOFError, OSError):
            self._writer.close()
            raise
        return refusal


class GrammarCheck:
    """A few processes, which start as they are needed, so that a slow grammar holds up no other."""

    def __init__(
        self, tokenizer: tokenizers.Tokenizer, vocab_size: int, eos_token_ids: frozenset[int]
    ) -> None:
        self._grammars = StructuredOutputManager(tokenizer, vocab_size, eos_token_ids)
        self._checkers: set[_Checker] = set()
        self._idle: asyncio.Queue[_Checker] = asyncio.Queue()
        self._turn = asyncio.Lock()  # to wait for a process
        self._starting: asyncio.Task[None] | None = None

    async def check(self, job: ipc.EngineRequest) -> None:
        """Raises ApiError or InputError if the job's grammar cannot be enforced."""
        if not job.constrained:
            return
        prompt, params, reading, _ = job
        spec = await asyncio.to_thread(
            self._grammars.describe, prompt.token_ids, params, reading, prompt.cache_scope
        )
        assert spec
        async with self._turn:
            checker = await self._take_idle()
        # If this client leaves, its answer must still be read before the next one's.
        refusal = await asyncio.shield(self._ask(checker, spec))
        if refusal:
            raise ApiError(400, refusal)

    def close(self) -> None:
        while self._checkers:
            process.end(self._checkers.pop().process)

    async def _take_idle(self) -> _Checker:
        if not self._checkers:
            self._start_another()
        while True:
            try:
                async with asyncio.timeout(PATIENCE):
                    checker = await self._idle.get()
            except TimeoutError:
                self._start_another()
                continue
            if checker.process.poll() is None:
                return checker
            self._checkers.discard(checker)

    def _start_another(self) -> None:
        """Starts a process if none is starting and there is room. Raises the failure of the last start."""
        if self._starting and not self._starting.done():
            return
        last = self._starting
        self._starting = None
        if last:
            last.result()
        if len(self._checkers) < MAX_PROCESSES:
            checker = _Checker()
            self._checkers.add(checker)
            self._starting = asyncio.create_task(self._connect(checker))

    async def _connect(self, checker: _Checker) -> None:
        try:
            await checker.connect(self._grammars.special_tokens)
        except (EOFError, OSError):
            self._checkers.discard(checker)
            cause = process.cause_of_death(checker.process)
            raise RuntimeError(
                f"the process that checks grammars did not start ({cause})"
            ) from None
        self._idle.put_nowait(checker)

    async def _ask(self, checker: _Checker, spec: GrammarSpec) -> str | None:
        try:
            refusal = await checker.ask(spec)
        except (EOFError, OSError):
            self._checkers.discard(checker)
            cause = process.cause_of_death(checker.process)
            outcome = f"takes over {MAX_SECONDS} s" if cause == "SIGPROF" else f"crashes ({cause})"
            return f"the request's schemas or patterns cannot be enforced: compiling them {outcome}"
        self._idle.put_nowait(checker)
        return refusal


def main() -> None:
    signal.signal(
        signal.SIGTERM, signal.SIG_IGN
    )  # it serves while the server drains, and ends with its socket
    channel = socket.socket(fileno=int(sys.argv[1]))
    with suppress(EOFError, OSError):
        compiler = Compiler(TokenIndex(ipc.receive(channel), token_bytes=[]))
        channel.sendall(ipc.encode(None))
        while True:
            spec = ipc.receive(channel)
            refusal = None
            signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)  # whose signal ends the process
            try:
                compiler.compile(spec)
            except InputError as error:
                refusal = str(error)
            except Exception:  # the engine's process meets the same fault, and logs it
                refusal = None
            signal.setitimer(signal.ITIMER_PROF, 0)
            channel.sendall(ipc.encode(refusal))


if __name__ == "__main__":
    main()
