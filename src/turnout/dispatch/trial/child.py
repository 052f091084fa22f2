"""Supervises one of the trial's child processes, and turns its crash or hang into a failure."""

import contextlib
import logging
import os
import re
import signal
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

from turnout.dispatch import failures
from turnout.dispatch.disturbance import seconds_starved
from turnout.dispatch.trial.messages import (
    ChildReady,
    Running,
    Task,
    TaskDone,
    TaskFailed,
    TrialSetup,
)
from turnout.process.channel import ChannelClosed
from turnout.process.child import ChildProcess
from turnout.process.timers import SilenceTimer

# Seconds for a kernel to load, compile and run, while no external compiler is at work.
KERNEL_TIMEOUT = 60.0
# Seconds for the trial's own work: importing PyTorch from a cold network disk takes minutes.
_HARNESS_TIMEOUT = 600.0
_MAX_TIMEOUT_EXTENSIONS = 60
_MIN_COMPILER_SECONDS = 0.1  # of CPU time, which show that a compiler is still at work
# The part of the time without a core that does not count. It is below 1 so that a hang always ends.
_STARVED_TIME_DISCOUNT = 0.9
_STARVED_TIME_POLL_INTERVAL = 1.0  # seconds

# Idle OpenMP threads spin for milliseconds, which slows a CPU's trial badly while a core is busy.
_DEFAULT_ENV = {"GOMP_SPINCOUNT": "3000"}
# A GPU's children have a core each, on which NumPy would start a spinning thread for every core.
_DEFAULT_GPU_ENV = _DEFAULT_ENV | {"OPENBLAS_NUM_THREADS": "1"}
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)  # sent by a user, not by a kernel
_MAX_OUTPUT_BYTES = 1 << 20  # at the end of a task's output, searched for a failure's cause
_MAX_LOGGED_CHARACTERS = 4000
_MAX_QUOTED_CHARACTERS = 300
_STACK_DUMP_POLLS = 30
_STACK_DUMP_POLL_INTERVAL = 0.1  # seconds
logger = logging.getLogger(__name__)


class HangDetector:
    """Decides whether the code that a child has announced with `Running` takes too long.

    Time in which the child had no core hardly counts, and a working compiler extends the timeout.
    """

    def __init__(self, pid: int, running: Running) -> None:
        self.provider = running.provider
        base_timeout = KERNEL_TIMEOUT if running.provider else _HARNESS_TIMEOUT
        self.timeout = base_timeout + running.extra_seconds
        self._pid = pid
        self._timer = SilenceTimer(self.timeout)
        self._num_extensions = 0
        self._compiler_seconds: float | None = None  # when the timer started
        self._starved_seconds: float | None = None  # at the last reading
        self._seconds_since_reading = 0.0

    def tick(self, seconds: float, compiler_seconds: float) -> bool:
        """Counts `seconds`, and returns whether the child hangs.

        `compiler_seconds` is a running total of the CPU time of all the children's compilers.
        """
        if self._compiler_seconds is None:
            self._compiler_seconds = compiler_seconds
        self._timer.tick(seconds - self._discount_for_starvation(seconds))
        if not self._timer.expired:
            return False
        is_compiling = compiler_seconds > self._compiler_seconds + _MIN_COMPILER_SECONDS
        if not is_compiling or self._num_extensions >= _MAX_TIMEOUT_EXTENSIONS:
            return True
        self._extend_timeout(compiler_seconds)
        return False

    def _extend_timeout(self, compiler_seconds: float) -> None:
        if self._num_extensions == 0 and self.provider:
            logger.warning(
                "waiting for a compiler, which can take many minutes, once; "
                "--kernels -%s would skip it",
                self.provider,
            )
        self._num_extensions += 1
        self._compiler_seconds = compiler_seconds
        self._timer = SilenceTimer(KERNEL_TIMEOUT)

    def _discount_for_starvation(self, seconds: float) -> float:
        """Returns the seconds to leave uncounted because the child has had no core to run on."""
        self._seconds_since_reading += seconds
        if self._seconds_since_reading < _STARVED_TIME_POLL_INTERVAL:
            return 0.0
        self._seconds_since_reading = 0.0
        previous = self._starved_seconds
        self._starved_seconds = seconds_starved(self._pid)
        if previous is None:
            return 0.0
        return _STARVED_TIME_DISCOUNT * max(self._starved_seconds - previous, 0.0)


class TrialChild:
    """The pool's handle on one child process, which runs one task at a time."""

    # These are set anew for each task.
    _hang_detector: HangDetector
    _initial_oom_count: int
    _output_offset: int  # where the task's output begins in the log
    _sent_at: float
    _announced_at: float  # when the child last said whose code runs
    _seconds_by_provider: defaultdict[str | None, float]

    def __init__(self, setup: TrialSetup, trial_start: float) -> None:
        """Starts the child. The log counts from `trial_start`, a value of `time.perf_counter`."""
        self.task: Task | None = None  # None while it starts, and when it is idle
        self.last_task: Task | None = None
        self.started = False
        self.providers_run: set[str] = set()
        self._trial_start = trial_start
        self._compiler_seconds = 0.0
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        default_env = _DEFAULT_GPU_ENV if setup.platform.asynchronous else _DEFAULT_ENV
        self.process = ChildProcess(
            "turnout.dispatch.trial.worker", output=self._log, default_env=default_env
        )
        self._send(setup)

    @property
    def is_idle(self) -> bool:
        return self.started and self.task is None

    def submit(self, task: Task) -> None:
        """Starts a task on an idle child."""
        self.task = self.last_task = task
        self._send(task)

    def poll(
        self, seconds: float, compiler_seconds: float
    ) -> ChildReady | TaskDone | TaskFailed | None:
        """Returns the result of the child's start or task, or None while that goes on.

        The arguments are those of `HangDetector.tick`.
        """
        # Asked first, so that the last messages of a child that has died are still read.
        is_alive = self.process.is_alive()
        try:
            result = self._read_messages()
        except ChannelClosed:
            result = self._crash_failure()
        if result is None and not is_alive:  # its own children may hold the channel open
            result = self._crash_failure()
        if result is None and self._hang_detector.tick(seconds, compiler_seconds):
            result = self._hang_failure()
        if result is not None:
            self._log_times()
        return self._add_cause(result) if isinstance(result, TaskFailed) else result

    def new_compiler_seconds(self) -> float:
        """Returns the CPU time that the child's subprocesses have used since the last call."""
        previous = self._compiler_seconds
        with contextlib.suppress(psutil.Error):
            self._compiler_seconds = _descendants_cpu_seconds(self.process.pid)
        return max(self._compiler_seconds - previous, 0.0)

    def close(self) -> None:
        self.process.close()
        self._log.close()

    def _send(self, message: TrialSetup | Task) -> None:
        self._output_offset = os.fstat(self._log.fileno()).st_size
        self._initial_oom_count = _count_oom_kills()
        self._hang_detector = HangDetector(self.process.pid, Running(provider=None))
        self._sent_at = self._announced_at = time.perf_counter()
        self._seconds_by_provider = defaultdict(float)
        self.process.channel.send(message)

    def _read_messages(self) -> ChildReady | TaskDone | TaskFailed | None:
        """Reads what the child has sent, and returns the result if that has come."""
        channel = self.process.channel
        while channel.poll():
            message: Running | ChildReady | TaskDone | TaskFailed = channel.receive()
            if not isinstance(message, Running):
                return message
            self._count_seconds()
            self._hang_detector = HangDetector(self.process.pid, message)
            if message.provider:
                self.providers_run.add(message.provider)
        return None

    def _count_seconds(self) -> None:
        """Adds the time since the child's last announcement to the provider that it named."""
        now = time.perf_counter()
        self._seconds_by_provider[self._hang_detector.provider] += now - self._announced_at
        self._announced_at = now

    def _log_times(self) -> None:
        """Logs when the child's task or start began, and whose code took its time."""
        self._count_seconds()
        work = "start"
        if self.task:
            kind = "timing" if self.task.timed else "first check" if self.task.compiles else "check"
            work = f"{kind} of {self.task.op} at {self.task.tokens} tokens"
        shares = [
            f"{provider or 'trial'} {seconds:.3f}"
            for provider, seconds in self._seconds_by_provider.items()
        ]
        logger.debug(
            "child %d: %s from %.2f s took %.3f s (%s)",
            self.process.pid,
            work,
            self._sent_at - self._trial_start,
            self._announced_at - self._sent_at,
            ", ".join(shares),
        )

    def _crash_failure(self) -> TaskFailed:
        """Returns the failure for a child that has died."""
        provider = self._hang_detector.provider
        status = self.process.exit_status()
        if status.signal is signal.SIGKILL and self._host_ran_out_of_memory():
            return TaskFailed(provider, "ran the host out of memory", transient=True, fatal=True)
        last_line = self._read_output()[-_MAX_QUOTED_CHARACTERS:].rpartition("\n")[2]
        detail = f"{status}: {last_line}" if last_line else str(status)
        return TaskFailed(
            provider,
            f"crashed the process ({detail})",
            transient=provider is None or status.signal in _STOP_SIGNALS,
            fatal=True,
            exit_status=status,
        )

    def _hang_failure(self) -> TaskFailed:
        """Returns the failure for a child that hangs. A wait for something outside is transient."""
        provider = self._hang_detector.provider
        awaited = failures.awaited(self._dump_stack()) if provider else None
        reason = f"hung for {self._hang_detector.timeout:.0f} s"
        if awaited:
            reason += f", waiting for {awaited}"
        transient = provider is None or bool(awaited)
        return TaskFailed(provider, reason, transient=transient, fatal=True, hung=True)

    def _dump_stack(self) -> str:
        """Has the child print the stacks of its threads, and returns its output."""
        self.process.send_signal(signal.SIGUSR1)
        for _ in range(_STACK_DUMP_POLLS):
            time.sleep(_STACK_DUMP_POLL_INTERVAL)
            # The main thread comes last, and its outermost frame is in `runpy`.
            if self._read_output().endswith("_run_module_as_main"):
                break
        return self._read_output()

    def _add_cause(self, failure: TaskFailed) -> TaskFailed:
        """Adds a cause from the task's output, which is often the only place a build gives one."""
        if not (failure.raised or failure.hung or failure.exit_status):
            return failure
        output = self._read_output()
        if self.task and output:
            tail = output[-_MAX_LOGGED_CHARACTERS:]
            logger.info("%s.%s %s:\n%s", self.task.op, failure.provider, failure.reason, tail)
        reason = failures.with_cause(failure.reason, output)
        transient = failure.transient or failures.shows_transient_fault(output)
        if failure.raised and not transient and self._host_ran_out_of_memory():
            reason += ", while the host was out of memory"
            transient = True
        return failure._replace(reason=reason, transient=transient)

    def _read_output(self) -> str:
        """Returns what the child and its compilers have printed during the task."""
        log_fd = self._log.fileno()
        start = max(self._output_offset, os.fstat(log_fd).st_size - _MAX_OUTPUT_BYTES)
        return os.pread(log_fd, _MAX_OUTPUT_BYTES, start).decode(errors="replace").strip()

    def _host_ran_out_of_memory(self) -> bool:
        """Returns whether Linux has killed any process for lack of memory during the task."""
        return _count_oom_kills() > self._initial_oom_count


def _descendants_cpu_seconds(pid: int) -> float:
    """Returns the CPU time of all that a process has started, whether running or finished."""
    process = psutil.Process(pid)
    own_times = process.cpu_times()
    total: float = own_times.children_user + own_times.children_system
    for descendant in process.children(recursive=True):
        times = descendant.cpu_times()
        total += times.user + times.system + times.children_user + times.children_system
    return total


def _count_oom_kills() -> int:
    """Returns how many processes Linux has killed for lack of memory since it booted."""
    try:
        vmstat = Path("/proc/vmstat").read_text()
    except OSError:
        return 0
    match = re.search(r"^oom_kill (\d+)", vmstat, re.MULTILINE)
    return int(match[1]) if match else 0
