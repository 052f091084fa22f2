"""The main module of a trial's child process: runs tasks until the parent closes the channel."""

import contextlib
import faulthandler
import gc
import resource
import signal
import sys
import time
from typing import Any, NamedTuple

import torch

from turnout.dispatch import failures
from turnout.dispatch.kernel import REFERENCE, Kernel
from turnout.dispatch.op import Op
from turnout.dispatch.trial.benchmark import DisturbedError, KernelBenchmark
from turnout.dispatch.trial.check import Expected, KernelFault, check
from turnout.dispatch.trial.messages import (
    ChildReady,
    Running,
    Task,
    TaskDone,
    TaskFailed,
    TrialSetup,
)
from turnout.platforms.backends import open_device
from turnout.process.channel import Channel, ChannelClosed
from turnout.process.parent import connect_to_parent

# Before it counts as hung, a kernel may be this many times slower than the reference in a check,
# or than the device's limit in a timing.
_MAX_SLOWDOWN_OVER_REFERENCE = 20
_MAX_SLOWDOWN_OVER_LIMIT = 200
# Other children share the device, but asking its driver for memory anew would slow every check.
_MAX_CACHED_BYTES = 1 << 30


class _ReferenceRun(NamedTuple):
    """The reference's results for one op, spec and token count."""

    key: tuple[Op[Any], Any, int]
    expected: Expected
    seconds: float


class TaskRunner:
    """Checks and times kernels, and tells the parent whose code is running at each moment."""

    def __init__(self, parent: Channel, setup: TrialSetup) -> None:
        self._parent = parent
        self._platform = setup.platform
        self._catalog = setup.load_catalog()
        self._device = open_device(setup.platform)
        torch.set_num_threads(setup.platform.processors if setup.platform.kind == "cpu" else 1)
        self._benchmark = KernelBenchmark(self._device, self._announce, setup.max_lost_fraction)
        self._running = Running(provider=None)
        self._last_reference: _ReferenceRun | None = None

    def free_memory(self) -> int:
        with self._device.current():
            return self._device.free_memory()

    def run(self, task: Task) -> TaskDone | TaskFailed:
        """Runs a task, and returns any error in it as a failure."""
        try:
            with self._device.current(), torch.inference_mode():
                self._announce(None)
                op, kernels = self._find_kernels(task)
                if task.timed:
                    return self._time(op, kernels, task)
                (kernel,) = kernels
                return self._check(op, kernel, task)
        except DisturbedError as disturbed:
            return TaskDone({}, disturbed.disturbance)
        except KernelFault as fault:
            # After a stray write, nothing in this process can be trusted.
            return TaskFailed(self._running.provider, str(fault), fatal=fault.corrupts_memory)
        except BaseException as error:
            print(failures.full_text(error), file=sys.stderr, flush=True)  # for the parent's log
            return TaskFailed(
                self._running.provider,
                f"raised {failures.describe(error)}",
                transient=failures.is_transient(error),
                fatal=not self._device_is_healthy(),
                raised=True,
            )

    def _announce(self, provider: str | None, extra_seconds: float | None = None) -> None:
        """Tells the parent whose code runs next. By default, `extra_seconds` is unchanged."""
        self._device.synchronize()  # so that a fault of earlier work is not blamed on the next
        if extra_seconds is None:
            extra_seconds = self._running.extra_seconds
        self._running = Running(provider, extra_seconds)
        self._parent.send(self._running)

    def _find_kernels(self, task: Task) -> tuple[Op[Any], list[Kernel]]:
        """Returns the op and the kernels that a task names."""
        (op,) = (op for op in self._catalog.ops if op.name == task.op)
        candidates = self._catalog.candidates(op, task.spec, self._platform)
        by_provider = {kernel.provider: kernel for kernel in candidates}
        return op, [by_provider[provider] for provider in task.providers]

    def _time(self, op: Op[Any], kernels: list[Kernel], task: Task) -> TaskDone:
        self._last_reference = None  # frees its memory
        min_seconds = self._benchmark.floor_us(op, task.spec, task.tokens) / 1e6
        self._announce(None, extra_seconds=_MAX_SLOWDOWN_OVER_LIMIT * min_seconds)
        timings, disturbance = self._benchmark.run(kernels, task.spec, task.tokens)
        return TaskDone(timings, disturbance)

    def _check(self, op: Op[Any], kernel: Kernel, task: Task) -> TaskDone:
        reference = self._run_reference(op, task)
        if kernel.is_reference:
            return TaskDone({REFERENCE: reference.expected.reference_error})
        extra_seconds = _MAX_SLOWDOWN_OVER_REFERENCE * reference.seconds
        self._announce(kernel.provider, extra_seconds)
        error = check(kernel, task.spec, self._device, reference.expected, task.in_graph)
        return TaskDone({kernel.provider: error})

    def _run_reference(self, op: Op[Any], task: Task) -> _ReferenceRun:
        """Returns the reference's results. The last are kept, as an op's kernels come in a row."""
        key = (op, task.spec, task.tokens)
        if self._last_reference is None or self._last_reference.key != key:
            start = time.perf_counter()
            self._last_reference = None
            self._device.release_memory(_MAX_CACHED_BYTES)
            expected = Expected(op, task.spec, task.tokens, self._device)
            self._last_reference = _ReferenceRun(key, expected, time.perf_counter() - start)
        return self._last_reference

    def _device_is_healthy(self) -> bool:
        """Returns whether the device still works.

        A fault on the device, or a graph capture that was cut short, makes every later call fail.
        """
        try:
            with self._device.current():
                return bool(torch.rand(1, device=self._device.torch).isfinite())
        except Exception:
            return False


def main() -> None:
    parent = connect_to_parent()
    # A crash here is expected, and its core dump would take gigabytes.
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.register(signal.SIGUSR1)  # the parent asks where a child that hangs is
    with contextlib.suppress(ChannelClosed):
        runner = TaskRunner(parent, parent.receive())
        gc.freeze()  # or each full collection would walk all of PyTorch's objects
        parent.send(ChildReady(runner.free_memory()))
        while True:
            parent.send(runner.run(parent.receive()))


if __name__ == "__main__":
    main()
