"""The engine's process: it receives requests, steps the engine core, and sends token events back.

It ends when the HTTP process does.
"""

import gc
import logging
import os
import signal
import threading
import time
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from turnout.errors import InputError, InputErrors
from turnout.logs import current_request_id, logging_for_request
from turnout.platforms.host import host_memory
from turnout.process.channel import Channel, ChannelClosed
from turnout.process.parent import connect_to_parent, kill_own_process_group, start_heartbeats
from turnout.server import ipc
from turnout.structured_output.masks import MaskFnFactory

if TYPE_CHECKING:
    from turnout.llm_engine import LLMEngine

_COMPILER_THREADS = 32  # started on demand, and mostly waiting for a grammar that they share
_EXPECTED_ERRORS = (ValueError, OSError, RuntimeError, MemoryError)  # whose messages say enough
logger = logging.getLogger("turnout")


class _CompiledRequest(NamedTuple):
    """A request whose grammar, if it has one, has been compiled."""

    request: ipc.AddRequest
    make_mask_fn: MaskFnFactory | None


class _UncompiledRequest(NamedTuple):
    """A request whose grammar did not compile. It still counts as received."""

    num_completions: int


_Input = _CompiledRequest | _UncompiledRequest | ipc.AbortCompletion | ipc.Terminated


class _LogForwarder(logging.Handler):
    """Sends log records to the HTTP process, which owns the terminal."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.send(ipc.Log(record.levelno, self.format(record), current_request_id.get()))


class EngineServer:
    """Runs an engine core for the HTTP process at the other end of a channel.

    Only the main thread touches the core. An input thread reads the channel, and queues what it
    reads for between two steps. Grammars are compiled on further threads, so that a slow one holds
    up no step and no other request.
    """

    llm_engine: "LLMEngine"  # set by `start`

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._input_queue: SimpleQueue[_Input] = SimpleQueue()
        self._compiler_threads = ThreadPoolExecutor(_COMPILER_THREADS)
        self._compilations: dict[str, Future[None]] = {}  # that are running, by request id
        self._num_received = 0  # completions
        # The heartbeat thread reads these.
        self._busy = False
        self._num_steps = 0
        self._weight_bytes = 0

    def start(self) -> None:
        """Loads the model that the first message names, and reports that the engine is ready."""
        start: ipc.Start = self._channel.receive()
        threading.Thread(target=self._run_input_thread, daemon=True).start()
        logger.setLevel(start.log_level)
        forwarder = _LogForwarder(self._channel)
        logger.addHandler(forwarder)
        logging.captureWarnings(True)
        logging.getLogger("py.warnings").addHandler(forwarder)
        start_heartbeats(self._channel, self._heartbeat)

        # These import PyTorch, which takes seconds, so the heartbeats begin first.
        from turnout.engine.startup.model_setup import setup_as_json
        from turnout.llm_engine import LLMEngine

        try:
            llm_engine = LLMEngine(start.config, self.fail)
        except InputErrors as error:
            self._channel.send(ipc.SettingsRefused(error.messages))
            raise
        self.llm_engine = llm_engine
        llm_engine.start(lambda phase, done: self._channel.send(ipc.StartupProgress(phase, done)))
        self._weight_bytes = llm_engine.setup.requirements.weight_bytes
        gc.freeze()  # or a full collection would walk PyTorch's objects, and stall every stream
        # A service manager signals every process at once, and the server must still drain.
        signal.signal(signal.SIGTERM, lambda *_: self._on_sigterm("the engine's process"))
        llm_engine.worker.group.on_sigterm(self._on_sigterm)
        config = llm_engine.setup.config
        ready = ipc.Ready(
            prompts=llm_engine.prompts,
            validator=llm_engine.validator,
            sampling_defaults=dict(llm_engine.generation.sampling_defaults),
            plan=setup_as_json(llm_engine.setup),
            host_memory=host_memory().total,
            prefix_block_size=config.block_size if config.enable_prefix_caching else None,
            scheduling_policy=config.scheduling_policy,
        )
        self._channel.send(ready)
        # This holds the GIL, so it must precede the first step. The HTTP process loads its
        # tokenizer meanwhile.
        llm_engine.grammars.prepare()

    def run_busy_loop(self) -> NoReturn:
        """Applies new inputs, runs a step and sends its output, until the process ends."""
        core = self.llm_engine.core
        while True:
            self.process_input_queue()
            events = core.step()
            self._channel.send(ipc.StepOutput.pack(events, core.stats(), self._num_received))
            self._num_steps += 1

    def process_input_queue(self) -> None:
        """Applies the inputs that are queued. If the core has no work, it first waits for one."""
        if not self.llm_engine.core.has_work:
            self._busy = False
            first_input = self._input_queue.get()
            self._busy = True
            self._apply_input(first_input)
        for _ in range(self._input_queue.qsize()):
            self._apply_input(self._input_queue.get())

    def receive(self, message: ipc.AddRequest | ipc.AbortCompletion) -> None:
        """Queues a message for the main thread. A request's grammar is compiled first."""
        request_id = message.request_id
        if isinstance(message, ipc.AbortCompletion):
            compilation = self._compilations.get(request_id)
            if compilation:  # an abort must not overtake its request
                compilation.add_done_callback(lambda _: self._input_queue.put(message))
            else:
                self._input_queue.put(message)
        elif message.grammar is None:
            self._input_queue.put(_CompiledRequest(message, make_mask_fn=None))
        else:
            compilation = self._compiler_threads.submit(self._compile_and_queue, message)
            self._compilations[request_id] = compilation
            compilation.add_done_callback(lambda _: self._compilations.pop(request_id))

    def fail(self, reason: str) -> NoReturn:
        """Reports why the engine cannot go on, and exits."""
        self._channel.send(ipc.EngineFailed(reason))
        os._exit(1)  # at once, since tidying up could wait on a device that has failed

    def _apply_input(self, item: _Input) -> None:
        core = self.llm_engine.core
        match item:
            case _CompiledRequest(request, make_mask_fn):
                with logging_for_request(request.http_request_id):
                    core.add_request(
                        request.request_id,
                        request.prompt,
                        request.params,
                        make_mask_fn,
                        bad_words=request.rules.bad_words,
                        make_forced_fn=self.llm_engine.forced_tokens(request.rules, request.params),
                        priority=request.priority,
                    )
                self._num_received += request.params.n
            case _UncompiledRequest():
                self._num_received += item.num_completions
            case ipc.AbortCompletion():
                core.abort(item.request_id, item.completion_index)
            case ipc.Terminated():
                self._channel.send(item)

    def _run_input_thread(self) -> None:
        """Reads the channel until the server quits or dies, and then ends this process."""
        try:
            while True:
                message = self._channel.receive()
                if isinstance(message, ipc.Quit):
                    break
                self.receive(message)
                del message  # or it would hold a video until the next message
            self.llm_engine.worker.group.close()
        except (ChannelClosed, OSError):
            pass
        except BaseException:
            logger.exception("the engine's input thread failed")
        kill_own_process_group()

    def _compile_and_queue(self, request: ipc.AddRequest) -> None:
        assert request.grammar is not None
        try:
            with logging_for_request(request.http_request_id):
                make_mask_fn = self.llm_engine.grammars.compile_spec(request.grammar)
        except Exception as error:
            self._report_rejection(request, error)
            self._input_queue.put(_UncompiledRequest(request.params.n))
        else:
            self._input_queue.put(_CompiledRequest(request, make_mask_fn))

    def _report_rejection(self, request: ipc.AddRequest, error: Exception) -> None:
        if isinstance(error, InputError):
            self._channel.send(ipc.GrammarRefused(request.request_id, str(error)))
            return
        details = "".join(traceback.format_exception(error)).rstrip()
        message = f"a request failed\n{details}"
        self._channel.send(ipc.Log(logging.ERROR, message, request.http_request_id))
        self._channel.send(ipc.RequestFailed(request.request_id, type(error).__name__))

    def _on_sigterm(self, process: object) -> None:
        """Queues the report. A signal handler must not send: it may have interrupted a send."""
        self._input_queue.put(ipc.Terminated(str(process)))

    def _heartbeat(self) -> ipc.Heartbeat:
        if not self._busy:
            return ipc.Heartbeat(busy=False, cpu_seconds=time.process_time())
        from turnout.server.step_time_bound import max_cpu_seconds

        device = self.llm_engine.worker.device
        allowed_cpu_seconds = 0.0  # a host that waits for a GPU spins, so its CPU time says nothing
        if not device.platform.asynchronous:
            running = list(self.llm_engine.core.scheduler.running)
            allowed_cpu_seconds = max_cpu_seconds(device.activity, running, self._weight_bytes)
        return ipc.Heartbeat(
            busy=True,
            progress=self._num_steps + device.activity.calls,
            cpu_seconds=time.process_time(),
            allowed_cpu_seconds=allowed_cpu_seconds,
        )


def main() -> None:
    server = EngineServer(connect_to_parent())
    try:
        server.start()
        server.run_busy_loop()
    except Exception as error:
        is_verbose = logger.isEnabledFor(logging.INFO)
        if is_verbose or not isinstance(error, _EXPECTED_ERRORS):
            logger.exception("the engine failed")
        server.fail(str(error) or type(error).__name__)


if __name__ == "__main__":
    main()
