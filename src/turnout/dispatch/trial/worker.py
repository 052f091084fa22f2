"""The child: `python -m turnout.dispatch.trial.worker FD` takes tasks until its parent hangs up."""

import contextlib
import errno
import re
import resource
import sys
import time
from multiprocessing.connection import Connection
from typing import Any
from urllib.error import URLError

import torch

from turnout.config import processes
from turnout.dispatch.backends import open_device
from turnout.dispatch.kernel import REFERENCE
from turnout.dispatch.op import Op
from turnout.dispatch.trial.check import Expected, Fault, check
from turnout.dispatch.trial.messages import Done, Failed, Running, Setup, Task
from turnout.dispatch.trial.race import Racer

_TIMES_REFERENCE, _TIMES_FLOOR = 20, 200  # how much slower than these a kernel may be before it counts as hung
_LONGEST_MESSAGE = 300
_PASSING = (KeyboardInterrupt, MemoryError, torch.OutOfMemoryError, ConnectionError, TimeoutError, URLError)
_PASSING_TEXT = re.compile(
    r"Max retries exceeded|out of memory|(can't|cannot) allocate memory|ALLOC_FAILED|bad_alloc", re.IGNORECASE
)


class Worker:
    def __init__(self, parent: Connection, setup: Setup) -> None:
        self.parent, self.platform = parent, setup.platform
        self.catalog, self.device = setup.load_catalog(), open_device(setup.platform)
        torch.set_num_threads(self.platform.processors if self.platform.kind == "cpu" else 1)
        self.racer, self.blamed = Racer(self.device, self.running), Running(None)
        self._expected: tuple[object, Expected, float] | None = None

    def running(self, provider: str | None, allowance: float | None = None) -> None:
        self.device.synchronize()  # so that a fault of earlier work is not blamed on the next
        self.blamed = Running(provider, self.blamed.allowance if allowance is None else allowance)
        self.parent.send(self.blamed)

    def do(self, task: Task) -> Done | Failed:
        try:
            with self.device.current(), torch.inference_mode():
                self.running(None)
                return Done(self._do(task))
        except Fault as fault:  # after a stray write, nothing in this process can be trusted
            return Failed(self.blamed.provider, str(fault), fatal="outside" in str(fault))
        except BaseException as error:
            return Failed(self.blamed.provider, _raised(error), _is_passing(error), fatal=not self._healthy())

    def _do(self, task: Task) -> dict[str, Any]:
        (op,) = (each for each in self.catalog.ops if each.name == task.op)
        known = {each.provider: each for each in self.catalog.candidates(op, task.spec, self.platform)}
        kernels = [known[provider] for provider in task.providers]
        if task.timed:
            self._expected = None
            self.running(None, allowance=_TIMES_FLOOR * self.racer.floor_us(op, task.spec, task.tokens) / 1e6)
            return self.racer.race(kernels, task.spec, task.tokens)
        (kernel,), (expected, seconds) = kernels, self._expect(op, task)
        if kernel.provider == REFERENCE:
            return {REFERENCE: max(own.worst for own in expected.own)}
        self.running(kernel.provider, allowance=_TIMES_REFERENCE * seconds)
        return {kernel.provider: check(kernel, task.spec, self.device, expected, task.in_graph)}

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


def _raised(error: BaseException) -> str:
    """A compiler's message quotes the source first, and gives the cause last."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip(" ^")]
    text = " ".join(lines[-1:] if lines and re.match(r"at \d+:\d+", lines[0]) else lines[:1])
    return f"raised {type(error).__name__}" + (f": {text[:_LONGEST_MESSAGE]}" if text else "")


def _is_passing(error: BaseException | None) -> bool:
    if error is None:
        return False
    if isinstance(error, _PASSING) or _PASSING_TEXT.search(str(error)):
        return True
    full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.EAGAIN)
    return full or _is_passing(error.__cause__)


def main() -> None:
    processes.end_with_parent()
    with contextlib.suppress(ValueError, OSError):  # a crash here is expected, and its core would take gigabytes
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    parent = Connection(int(sys.argv[1]))
    with contextlib.suppress(EOFError):
        worker = Worker(parent, parent.recv())
        with worker.device.current():
            parent.send(Done({"free": worker.device.free_memory()}))
        while True:
            parent.send(worker.do(parent.recv()))


if __name__ == "__main__":
    main()
