"""Hands tasks to children, and replaces those that die."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait

from turnout.dispatch.trial.child import Child
from turnout.dispatch.trial.messages import Done, Failed, Setup, Task

_TICK = 0.5  # seconds


class NoChild(Exception):
    """Not one child could start."""


class Pool:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._children: list[Child] = []
        self._crashers: set[str] = set()  # providers that have been seen to crash a child by themselves

    def run(
        self, tasks: deque[Task], size: int, wanted: Callable[[Task], Task | None]
    ) -> Iterator[tuple[Task, Done | Failed]]:
        """Each task's end. Tasks may be added meanwhile, and `wanted` has the last word on each before it starts."""
        doubtful: deque[Task] = deque()
        for task, outcome, alone in self._run(tasks, size, wanted):
            if isinstance(outcome, Failed) and self._in_doubt(outcome, alone, size):
                doubtful.append(task)
            else:
                yield task, outcome
        while doubtful:  # each gets a new child, and the device to itself
            if again := wanted(doubtful.popleft()):
                self.shrink(0)
                yield from ((task, outcome) for task, outcome, _ in self._run(deque([again]), 1, wanted))
        if tasks:
            yield from self.run(tasks, size, wanted)

    def shrink(self, size: int) -> None:
        surplus, self._children = self._children[size:], self._children[:size]
        for child in surplus:
            child.kill()
        for child in surplus:
            child.close()

    def _in_doubt(self, failure: Failed, alone: bool, size: int) -> bool:
        """Others may have taken the memory, damaged the heap or killed the child from outside."""
        if failure.passing:
            return size > 1
        if not failure.reason.startswith("crashed") or failure.provider in self._crashers:
            return False
        return not alone or "SIGKILL" in failure.reason

    def _run(
        self, tasks: deque[Task], size: int, wanted: Callable[[Task], Task | None]
    ) -> Iterator[tuple[Task, Done | Failed, bool]]:
        """The flag says that no other provider had run in that child."""
        self._children.sort(key=lambda child: not child.ready)
        self.shrink(size)
        last = checked = time.monotonic()
        compiling = 0.0
        while True:
            while tasks and not wanted(tasks[0]):
                tasks.popleft()
            for child in (each for each in self._children if each.ready and not each.task):
                while tasks and not child.task:
                    if task := wanted(tasks.popleft()):
                        child.give(task)
            busy = sum(child.task is not None for child in self._children)
            if not tasks and not busy:
                return
            while len(self._children) < min(size, busy + len(tasks)):
                self._children.append(self._start())
            working = [child for child in self._children if child.task or not child.ready]
            wait([child.connection for child in working], _TICK)
            now = time.monotonic()
            if now - checked > 4 * _TICK:
                checked, compiling = now, sum(child.compiling() for child in self._children)
            seconds, last = min(now - last, 2 * _TICK), now  # a machine that slept has not hung
            for child in working:
                if (outcome := child.poll(seconds, compiling)) is None:
                    continue
                task, child.task, child.ready = child.task, None, True
                if isinstance(outcome, Failed) and outcome.fatal:
                    self._children.remove(child)
                    child.close()
                if task:
                    yield task, outcome, len(child.providers) <= 1
                elif isinstance(outcome, Failed) and not (size := size - 1):  # the device may take only so many
                    raise NoChild(f"its child {outcome.reason}")

    def _start(self) -> Child:
        try:
            return Child(self.setup)
        except (OSError, ValueError, TypeError) as error:  # no pass_fds on Windows, no sys.executable when embedded
            raise NoChild(f"{type(error).__name__}: {error}") from error
