"""The parent's end of one child process."""

import contextlib
import logging
import multiprocessing
import os
import re
import signal
import tempfile
import time
from pathlib import Path

import psutil

from turnout import process
from turnout.dispatch import failures
from turnout.dispatch.disturbance import seconds_held_up
from turnout.dispatch.trial.messages import Done, Failed, Running, Setup, Task

PATIENCE = (
    60.0  # seconds for a kernel to load, compile and run, while no compiler is at work outside it
)
_OWN_PATIENCE = (
    600.0  # for the trial's own work: importing PyTorch from a cold network disk takes minutes
)
_MAX_EXTENSIONS = 60
_RETURNED_SHARE = 0.9  # of the time without a core; not all, so that a hang always ends
# OpenMP's idle threads spin for milliseconds, which makes a CPU's trial much slower while a core is busy.
_BRIEF_SPIN = {"GOMP_SPINCOUNT": "3000"}
_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")
_LOOK_SECONDS = 1.0  # between readings of that time
_OUTPUT_BYTES = 1 << 20  # of the end of a task's output, which is searched for a failure's cause
_LOGGED_CHARACTERS = 4000
_DUMP_POLLS = 30  # of a tenth of a second, for a child to print its stack
logger = logging.getLogger(__name__)


class Child:
    _running: Running
    _oom_kills: int  # when its task began
    _patience: float
    _left: float  # of the patience
    _extensions: int
    _compiling: float | None  # the compilers' time when the patience began
    _held_up: float | None  # how long it had been kept from a core, at the last look
    _since_look: float  # seconds
    _output_start: int  # of its task, in the log

    def __init__(self, setup: Setup) -> None:
        self.task: Task | None = None  # None while it starts, and when it is idle
        self.ready, self._compiled = False, 0.0
        self.providers: set[str] = set()  # all that have run in it
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = process.start_module(
                "turnout.dispatch.trial.worker", theirs.fileno(), self._log, _BRIEF_SPIN
            )
        self._send(setup)

    def give(self, task: Task) -> None:
        self.task = task
        self._send(task)

    def poll(self, seconds: float, compiling: float) -> Done | Failed | None:
        """How its work ended, if it has. `seconds` have passed, and compilers have had `compiling` in all."""
        outcome = self._poll(seconds, compiling)
        if isinstance(outcome, Failed) and (outcome.raised or outcome.hung or outcome.died):
            return self._with_cause(outcome)
        return outcome

    def _poll(self, seconds: float, compiling: float) -> Done | Failed | None:
        try:
            while self.connection.poll():
                if not isinstance(message := self.connection.recv(), Running):
                    return message  # type: ignore[no-any-return]
                self._expect(message)
        except (EOFError, OSError):
            return self._death()
        if (
            self._process.poll() is not None and not self.connection.poll()
        ):  # its own children may hold the pipe
            return self._death()
        self._left -= seconds
        self._compiling = compiling if self._compiling is None else self._compiling
        self._allow_for_load(seconds)
        if self._left > 0:
            return None
        if compiling > self._compiling + 0.1 and self._extensions < _MAX_EXTENSIONS:
            if not self._extensions and self._running.provider:
                message = "waiting for a compiler, which can take many minutes, once; --kernels -%s would skip it"
                logger.warning(message, self._running.provider)
            self._left, self._compiling, self._extensions = (
                PATIENCE,
                compiling,
                self._extensions + 1,
            )
            return None
        return self._hang()

    def compiling(self) -> float:
        """The processor time that the programs which it has started have taken since the last call."""
        before = self._compiled
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self._process.pid)
            living = (sum(each.cpu_times()[:4]) for each in process.children(recursive=True))
            self._compiled = sum(process.cpu_times()[2:4]) + sum(living)
        return max(self._compiled - before, 0.0)

    def kill(self) -> None:
        process.kill(self._process)

    def close(self) -> None:
        process.end(self._process)
        self.connection.close()
        self._log.close()

    def _send(self, message: Setup | Task) -> None:
        self._output_start = os.fstat(self._log.fileno()).st_size
        self._oom_kills = _oom_kills()
        self._expect(Running(None))
        with contextlib.suppress(OSError):  # `poll` finds that it has died
            self.connection.send(message)

    def _expect(self, running: Running) -> None:
        self._running, self._extensions = running, 0
        self._compiling = None
        self._held_up = None
        self._since_look = 0.0
        self._left = self._patience = running.allowance + (
            PATIENCE if running.provider else _OWN_PATIENCE
        )
        self.providers.update(filter(None, [running.provider]))

    def _allow_for_load(self, seconds: float) -> None:
        """Gives back the patience that passed while the child had no core to run on."""
        self._since_look += seconds
        if self._since_look < _LOOK_SECONDS:
            return
        self._since_look = 0.0
        held_up = seconds_held_up(self._process.pid)
        if self._held_up is not None:
            self._left += _RETURNED_SHARE * max(held_up - self._held_up, 0.0)
        self._held_up = held_up

    def _hang(self) -> Failed:
        provider = self._running.provider
        awaited = failures.awaited(self._stack_dump()) if provider else None
        reason = f"hung for {self._patience:.0f} s" + (
            f", waiting for {awaited}" if awaited else ""
        )
        return Failed(
            provider, reason, transient=provider is None or bool(awaited), fatal=True, hung=True
        )

    def _stack_dump(self) -> str:
        """Has the child print where it is. The main thread comes last, and ends in `runpy`."""
        self._process.send_signal(signal.SIGUSR1)
        for _ in range(_DUMP_POLLS):
            time.sleep(0.1)
            if self._output().endswith("_run_module_as_main"):
                break
        return self._output()

    def _with_cause(self, failed: Failed) -> Failed:
        """Adds what the task printed to a failure, because builds often give their cause only there."""
        output = self._output()
        if self.task and output:
            logger.info(
                "%s.%s %s:\n%s",
                self.task.op,
                failed.provider,
                failed.reason,
                output[-_LOGGED_CHARACTERS:],
            )
        reason = failures.with_cause(failed.reason, output)
        transient = failed.transient or failures.shows_transient_fault(output)
        if failed.raised and not transient and _oom_kills() > self._oom_kills:
            return failed._replace(
                reason=f"{reason}, while the host was out of memory", transient=True
            )
        return failed._replace(reason=reason, transient=transient)

    def _output(self) -> str:
        """Returns what the child and its compilers have printed during the task."""
        descriptor = self._log.fileno()
        start = max(self._output_start, os.fstat(descriptor).st_size - _OUTPUT_BYTES)
        return os.pread(descriptor, _OUTPUT_BYTES, start).decode(errors="replace").strip()

    def _death(self) -> Failed:
        cause, provider = process.cause_of_death(self._process), self._running.provider
        if cause == "SIGKILL" and _oom_kills() > self._oom_kills:
            return Failed(provider, "ran the host out of memory", transient=True, fatal=True)
        last = self._output()[-300:].rpartition("\n")[2]
        reason = f"crashed the process ({cause}{': ' if last else ''}{last})"
        return Failed(
            provider,
            reason,
            transient=provider is None or cause in _STOP_SIGNALS,
            fatal=True,
            died=cause,
        )


def _oom_kills() -> int:
    """How many processes Linux has ended for lack of memory."""
    with contextlib.suppress(OSError):
        if match := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(match[1])
    return 0
