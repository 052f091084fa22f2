"""The engine's process: requests in, tokens out. It ends when the HTTP process does."""

import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, NoReturn

from turnout.errors import InputError
from turnout.platforms.host import host_memory
from turnout.server import ipc

if TYPE_CHECKING:
    from turnout.llm_engine import LLMEngine

_COMPILER_THREADS = 32  # started on demand, and mostly waiting for a grammar that they share


class EngineServer(logging.Handler):
    """Only the main thread touches the engine. Another reads the socket, and leaves it chores for between steps."""

    llm_engine: "LLMEngine"

    def __init__(self, channel: socket.socket) -> None:
        super().__init__()
        self._channel, self._sending = channel, threading.Lock()
        self._chores: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._compiler = ThreadPoolExecutor(
            _COMPILER_THREADS
        )  # a grammar holds up no step and no other request
        self._compiling: dict[str, Future[None]] = {}
        self._busy = False
        self._steps = 0
        self._weight_bytes = 0
        self._received = 0  # completions

    def send(self, message: object) -> None:
        with self._sending, suppress(OSError):  # the listener finds that the other end has gone
            self._channel.sendall(ipc.encode(message))

    def emit(self, record: logging.LogRecord) -> None:
        self.send(ipc.Log(record.levelno, record.getMessage()))

    def start(self) -> None:
        config, level = ipc.receive(self._channel)
        threading.Thread(target=self._listen, daemon=True).start()
        logging.getLogger("turnout").setLevel(level)
        logging.getLogger("turnout").addHandler(self)
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

        from turnout.engine.setup import setup_as_json
        from turnout.llm_engine import LLMEngine

        self.llm_engine = llm_engine = LLMEngine(config, self.fail)
        llm_engine.start(lambda phase, done: self.send(ipc.Progress(phase, done)))
        self._weight_bytes = llm_engine.setup.requirements.weight_bytes
        gc.freeze()  # a full collection would otherwise walk PyTorch's objects, and stall every stream
        # A service manager signals every process at once.
        signal.signal(signal.SIGTERM, lambda *_: self._terminated("the engine's process"))
        llm_engine.worker.group.on_sigterm(self._terminated)
        defaults = dict(llm_engine.generation.sampling_defaults)
        plan = setup_as_json(llm_engine.setup)
        self.send(
            ipc.Ready(llm_engine.prompts, llm_engine.admission, defaults, plan, host_memory().total)
        )
        # This holds the GIL, so it must precede the first step. The HTTP process loads its tokenizer meanwhile.
        llm_engine.grammars.prepare()

    def run(self) -> None:
        engine = self.llm_engine.core
        while True:
            self._run_chores()
            before = engine.stats().num_preemptions
            events = list(map(ipc.flatten, engine.step()))
            running, waiting, usage, preemptions = engine.stats()
            self.send(
                ipc.Report(events, running, waiting, usage, preemptions - before, self._received)
            )
            self._steps += 1

    def fail(self, reason: str) -> NoReturn:
        self.send(ipc.Failed(reason))
        os._exit(1)  # at once: tidying up could wait on a device that has failed

    def _terminated(self, who: object) -> None:
        self._chores.put(partial(self.send, ipc.Terminated(str(who))))

    def _run_chores(self) -> None:
        """Runs the chores that have come in. An engine with no requests waits for one."""
        if not self.llm_engine.core.has_work:
            self._busy = False
            chore = self._chores.get()
            self._busy = True
            chore()
        for _ in range(self._chores.qsize()):
            self._chores.get()()

    def _send_heartbeats(self) -> None:
        while True:
            self.send(self._heartbeat())
            time.sleep(ipc.HEARTBEAT_SECONDS)

    def _heartbeat(self) -> ipc.Heartbeat:
        if not self._busy:
            return ipc.Heartbeat(cpu_seconds=time.process_time())
        from turnout.engine.work_bound import max_cpu_seconds

        device = self.llm_engine.worker.device
        allowance = 0.0  # a host that waits for a GPU spins, so its processor time says nothing
        if not device.platform.asynchronous:
            running = list(self.llm_engine.core.scheduler.running)
            allowance = max_cpu_seconds(device.activity, running, self._weight_bytes)
        return ipc.Heartbeat(
            True, self._steps + device.activity.calls, time.process_time(), allowance
        )

    def _listen(self) -> None:
        try:
            while not isinstance(message := ipc.receive(self._channel), ipc.Quit):
                self._route(message)
                del message  # or it would hold a video until the next one
            self.llm_engine.worker.group.close()
        except (EOFError, OSError):
            pass
        except BaseException:
            traceback.print_exc()
        os.killpg(0, signal.SIGKILL)

    def _route(self, message: ipc.Add | ipc.Abort) -> None:
        request_id = message.request_id
        compiling = self._compiling.get(request_id)
        if compiling:  # a Stop must not overtake its Add
            compiling.add_done_callback(lambda _: self._take(message))
        elif isinstance(message, ipc.Add) and message.job.constrained:
            compiling = self._compiler.submit(self._take, message)
            self._compiling[request_id] = compiling
            compiling.add_done_callback(lambda _: self._compiling.pop(request_id))
        else:
            self._take(message)

    def _take(self, message: ipc.Add | ipc.Abort) -> None:
        if isinstance(message, ipc.Abort):
            self._chores.put(partial(self.llm_engine.core.abort, *message))
            return
        prompt, params, reading, _ = message.job
        try:
            new_mask = self.llm_engine.grammars.compile(
                prompt.token_ids, params, reading, prompt.cache_scope
            )
            self._chores.put(
                partial(
                    self.llm_engine.core.add_request, message.request_id, prompt, params, new_mask
                )
            )
        except InputError as error:
            self.send(ipc.Refused(message.request_id, str(error)))
        except Exception as error:
            self.send(
                ipc.Log(logging.ERROR, f"a request failed\n{traceback.format_exc().rstrip()}")
            )
            self.send(ipc.RequestFailed(message.request_id, type(error).__name__))
        self._chores.put(partial(self._count_received, params.n))

    def _count_received(self, completions: int) -> None:
        self._received += completions


def main() -> None:
    worker = EngineServer(socket.socket(fileno=int(sys.argv[1])))
    try:
        worker.start()
        worker.run()
    except Exception as error:
        expected = isinstance(error, ValueError | OSError | RuntimeError | MemoryError)
        if not expected or logging.getLogger("turnout").isEnabledFor(logging.INFO):
            traceback.print_exc()
        worker.fail(str(error) or type(error).__name__)


if __name__ == "__main__":
    main()
