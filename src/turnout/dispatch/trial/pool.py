"""Hands tasks to children, and replaces those that die."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait

from turnout.dispatch.trial.child import Child
from turnout.dispatch.trial.messages import Done, Failed, Setup, Task
from turnout.platforms.host import host_memory, usable_cores
from turnout.platforms.platform import Platform

_TICK = 0.5  # seconds
_MAX_CHILDREN, _DEVICE_BYTES_EACH, _HOST_BYTES_EACH = 12, 6 << 30, 3 << 30
Wanted = Callable[[Task], Task | None]  # what is left to do of a task, just before it starts


class NoChild(Exception):
    """Not one child could start."""


def max_children(platform: Platform, free: int) -> int:
    """Most of a GPU's trial is compiling, which takes one core. A CPU's kernels want every core."""
    if not platform.asynchronous:
        return 1
    device_bytes = _DEVICE_BYTES_EACH + (_HOST_BYTES_EACH if platform.unified_memory else 0)
    by_memory = min(free // device_bytes, host_memory().available // _HOST_BYTES_EACH)
    return max(min(usable_cores() - 1, by_memory, _MAX_CHILDREN), 1)


def _subject(task: Task) -> object:
    return task.op, task.spec, task.providers


class Pool:
    def __init__(self, setup: Setup, free: int | None) -> None:
        """If the device's `free` memory is not known, the first child finds out before others start."""
        self.setup = setup
        self._size = None if free is None else max_children(setup.platform, free)
        self._children: list[Child] = []
        self._crashers: set[str | None] = set()  # providers that have crashed a child of their own

    def run(
        self, tasks: deque[Task], wanted: Wanted, together: bool
    ) -> Iterator[tuple[Task, Done | Failed]]:
        """Each task's end. Tasks may be added meanwhile. Unless they may run `together`, each has the device."""
        while tasks:
            doubtful = []
            for task, outcome, child in self._run(tasks, wanted, together):
                if isinstance(outcome, Failed) and self._in_doubt(outcome, child, together):
                    doubtful.append((task, outcome))
                else:
                    yield task, outcome
            for task, failure in doubtful:
                if not failure.transient and failure.provider in self._crashers:
                    yield task, failure
                    continue
                self.shrink(0 if failure.fatal else 1)
                for again, outcome, _ in self._run(deque([task]), wanted, together=False):
                    self._crashers.update(
                        [outcome.provider] if isinstance(outcome, Failed) and outcome.died else []
                    )
                    yield again, outcome

    def shrink(self, size: int) -> None:
        self._children.sort(key=lambda child: not child.ready)
        surplus, self._children = self._children[size:], self._children[:size]
        for child in surplus:
            child.kill()
        for child in surplus:
            child.close()

    def _in_doubt(self, failure: Failed, child: Child, together: bool) -> bool:
        """Other children may have taken the memory, another kernel damaged the heap, or someone killed the child."""
        if failure.transient:
            return together and self._size != 1
        return bool(failure.died) and (len(child.providers) > 1 or failure.died == "SIGKILL")

    def _run(
        self, tasks: deque[Task], wanted: Wanted, together: bool
    ) -> Iterator[tuple[Task, Done | Failed, Child]]:
        if not together:
            self.shrink(1)
        last = checked = time.monotonic()
        compiling = 0.0
        while working := self._employ(tasks, wanted, (self._size or 1) if together else 1):
            wait([child.connection for child in working], _TICK)
            now = time.monotonic()
            if now - checked > 4 * _TICK:
                checked, compiling = (
                    now,
                    compiling + sum(child.compiling() for child in self._children),
                )
            seconds, last = min(now - last, 2 * _TICK), now  # a machine that slept has not hung
            for child in working:
                if (outcome := child.poll(seconds, compiling)) is None:
                    continue
                task, child.task, child.ready = child.task, None, True
                if isinstance(outcome, Failed) and outcome.fatal:
                    self._children.remove(child)
                    child.close()
                if task:
                    yield task, outcome, child
                else:
                    self._started(outcome)

    def _employ(self, tasks: deque[Task], wanted: Wanted, size: int) -> list[Child]:
        """Give out tasks, and start children for the rest. Returns those to wait for, if there is work left."""
        idle = [child for child in self._children if child.ready and not child.task]
        # A kernel's other tasks wait for those that compile it, or they would compile the same beside them.
        compiling = {
            _subject(child.task) for child in self._children if child.task and child.task.compiles
        }
        held = []
        while tasks:
            if (task := wanted(tasks[0])) and not idle:
                break
            tasks.popleft()
            if task and not task.compiles and _subject(task) in compiling:
                held.append(task)
            elif task:
                idle.pop().give(task)
                compiling.update([_subject(task)] if task.compiles else [])
        tasks.extendleft(reversed(held))
        work = len(tasks) + sum(child.task is not None for child in self._children)
        while len(self._children) < min(size, work):
            try:
                self._children.append(Child(self.setup))
            except (
                OSError,
                ValueError,
                TypeError,
            ) as error:  # such as no sys.executable in an embedded Python
                raise NoChild(f"{type(error).__name__}: {error}") from error
        return [child for child in self._children if child.task or not child.ready] if work else []

    def _started(self, outcome: Done | Failed) -> None:
        if isinstance(outcome, Done):
            self._size = self._size or max_children(self.setup.platform, outcome.values["free"])
        elif self._children:  # a device may take only so many processes
            self._size = len(self._children)
        else:
            raise NoChild(f"its child {outcome.reason}")
