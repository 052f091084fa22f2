"""The child: `python -m turnout.dispatch.trial.worker FD` takes tasks until its parent hangs up."""

import contextlib
import faulthandler
import resource
import signal
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

import torch

from turnout import process
from turnout.dispatch import failures
from turnout.dispatch.kernel import REFERENCE
from turnout.dispatch.op import Op
from turnout.dispatch.trial.benchmark import Disturbed, Racer
from turnout.dispatch.trial.check import Expected, Fault, check
from turnout.dispatch.trial.messages import Done, Failed, Running, Setup, Task
from turnout.platforms.backends import open_device

_TIMES_REFERENCE, _TIMES_FLOOR = (
    20,
    200,
)  # how much slower than these a kernel may be before it counts as hung


class Worker:
    def __init__(self, parent: Connection, setup: Setup) -> None:
        self.parent, self.platform = parent, setup.platform
        self.catalog, self.device = setup.load_catalog(), open_device(setup.platform)
        torch.set_num_threads(self.platform.processors if self.platform.kind == "cpu" else 1)
        self.racer = Racer(self.device, self.running, setup.most_lost)
        self.blamed = Running(None)
        self._expected: tuple[object, Expected, float] | None = None

    def running(self, provider: str | None, allowance: float | None = None) -> None:
        self.device.synchronize()  # so that a fault of earlier work is not blamed on the next
        self.blamed = Running(provider, self.blamed.allowance if allowance is None else allowance)
        self.parent.send(self.blamed)

    def do(self, task: Task) -> Done | Failed:
        try:
            with self.device.current(), torch.inference_mode():
                self.running(None)
                return self._do(task)
        except Disturbed as disturbed:
            return Done({}, disturbed.disturbance)
        except Fault as fault:  # after a stray write, nothing in this process can be trusted
            return Failed(self.blamed.provider, str(fault), fatal="outside" in str(fault))
        except BaseException as error:
            print(failures.full_text(error), file=sys.stderr, flush=True)  # for the parent's log
            reason = f"raised {failures.describe(error)}"
            transient = failures.is_transient(error)
            return Failed(
                self.blamed.provider, reason, transient, fatal=not self._healthy(), raised=True
            )

    def _do(self, task: Task) -> Done:
        (op,) = (each for each in self.catalog.ops if each.name == task.op)
        known = {
            each.provider: each for each in self.catalog.candidates(op, task.spec, self.platform)
        }
        kernels = [known[provider] for provider in task.providers]
        if task.timed:
            self._expected = None
            self.running(
                None, allowance=_TIMES_FLOOR * self.racer.floor_us(op, task.spec, task.tokens) / 1e6
            )
            return Done(*self.racer.race(kernels, task.spec, task.tokens))
        (kernel,), (expected, seconds) = kernels, self._expect(op, task)
        if kernel.provider == REFERENCE:
            return Done({REFERENCE: max(own.worst for own in expected.own)})
        self.running(kernel.provider, allowance=_TIMES_REFERENCE * seconds)
        return Done(
            {kernel.provider: check(kernel, task.spec, self.device, expected, task.in_graph)}
        )

    def _expect(self, op: Op[Any], task: Task) -> tuple[Expected, float]:
        """Rivals come one after another, so the last one is kept."""
        if self._expected is None or self._expected[0] != (op, task.spec, task.tokens):
            self._expected, start = None, time.perf_counter()
            self.device.release_memory()  # other children share the device
            expected = Expected(op, task.spec, task.tokens, self.device)
            self._expected = (op, task.spec, task.tokens), expected, time.perf_counter() - start
        return self._expected[1:]

    def _healthy(self) -> bool:
        """A device's fault, or a capture that was cut short, makes every later call fail."""
        try:
            with self.device.current():
                return bool(torch.rand(1, device=self.device.torch).isfinite())
        except Exception:
            return False


def main() -> None:
    process.end_with_parent()
    with contextlib.suppress(
        ValueError, OSError
    ):  # a crash here is expected, and its core would take gigabytes
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.register(signal.SIGUSR1)  # the parent asks where a child that hangs is
    parent = Connection(int(sys.argv[1]))
    with contextlib.suppress(EOFError):
        worker = Worker(parent, parent.recv())
        with worker.device.current():
            parent.send(Done({"free": worker.device.free_memory()}))
        while True:
            parent.send(worker.do(parent.recv()))


if __name__ == "__main__":
    main()
