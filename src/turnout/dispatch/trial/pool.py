"""Runs the trial's tasks on a pool of child processes, and replaces the children that die."""

import signal
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from turnout.dispatch.trial.child import TrialChild
from turnout.dispatch.trial.messages import ChildReady, Task, TaskDone, TaskFailed, TrialSetup
from turnout.platforms.host import host_memory, usable_cores
from turnout.platforms.platform import Platform
from turnout.process.channel import wait_for_any
from turnout.process.timers import LoopClock, SilenceTimer

_POLL_INTERVAL = 0.5  # seconds
_COMPILER_POLL_INTERVAL = 2.0  # seconds between readings of the compilers' CPU time
_MAX_CHILDREN = 16
_DEVICE_BYTES_PER_CHILD = 5 << 30
_HOST_BYTES_PER_CHILD = 3 << 30

# Called just before a task starts. Returns what is left to do of it, or None if nothing is.
TaskFilter = Callable[[Task], Task | None]


class ChildStartError(Exception):
    """Not one child process could start."""


class _FinishedTask(NamedTuple):
    task: Task
    result: TaskDone | TaskFailed
    child: TrialChild


def max_children(platform: Platform, free_memory: int) -> int:
    """Returns how many children may work at once on a device with `free_memory` bytes.

    Most of a GPU's trial is compiling, which takes one core. A CPU's kernels want every core.
    """
    if not platform.asynchronous:
        return 1
    device_bytes = _DEVICE_BYTES_PER_CHILD
    if platform.unified_memory:
        device_bytes += _HOST_BYTES_PER_CHILD
    by_device_memory = free_memory // device_bytes
    by_host_memory = host_memory().available // _HOST_BYTES_PER_CHILD
    by_cores = usable_cores() - 1
    return max(min(by_cores, by_device_memory, by_host_memory, _MAX_CHILDREN), 1)


class TrialPool:
    """TrialChild processes that run kernels, started as they are needed.

    `free` is the device's free memory. If it is None, one child reports it before others start.
    """

    def __init__(self, setup: TrialSetup, free: int | None) -> None:
        self.setup = setup
        self._start_time = time.perf_counter()
        self._max_size = None if free is None else max_children(setup.platform, free)
        self._children: list[TrialChild] = []
        self._known_crashers: set[str | None] = set()  # providers that crashed again on a retry

    def run(
        self, tasks: deque[Task], task_filter: TaskFilter, together: bool
    ) -> Iterator[tuple[Task, TaskDone | TaskFailed]]:
        """Runs the tasks, and yields each with its result. The caller may add tasks meanwhile.

        Unless they may run `together`, each task has the device to itself.
        """
        while tasks:
            to_retry = []
            postponed = []
            for task, result, child in self._run_queue(tasks, task_filter, together):
                if isinstance(result, TaskFailed) and self._needs_retry(result, child, together):
                    to_retry.append((task, result))
                    if result.exit_status:
                        # Until the retry has judged the kernel, each of them could cost a child.
                        postponed += _remove_tasks_of(tasks, task.op, result.provider)
                else:
                    yield task, result
            for task, failure in to_retry:
                yield from self._retry_alone(task, failure, task_filter)
            tasks.extend(postponed)

    def shrink(self, size: int) -> None:
        """Ends all but `size` children. Those that are still starting go first."""
        self._children.sort(key=lambda child: not child.started)
        surplus = self._children[size:]
        del self._children[size:]
        for child in surplus:  # all at once, because a GPU is slow to release each one
            child.process.kill()
        for child in surplus:
            child.close()

    def _needs_retry(self, failure: TaskFailed, child: TrialChild, together: bool) -> bool:
        """Returns whether something other than the kernel may have caused its failure."""
        if failure.transient:
            # Other children may have taken the memory.
            return together and self._max_size != 1
        if failure.exit_status is None or failure.provider in self._known_crashers:
            return False
        # An earlier kernel may have damaged the heap, or someone may have killed the child.
        return len(child.providers_run) > 1 or failure.exit_status.signal is signal.SIGKILL

    def _retry_alone(
        self, task: Task, failure: TaskFailed, task_filter: TaskFilter
    ) -> Iterator[tuple[Task, TaskDone | TaskFailed]]:
        """Runs a failed task again with the device to itself, in a fresh child if it crashed."""
        if not failure.transient and failure.provider in self._known_crashers:
            yield task, failure
            return
        self.shrink(0 if failure.fatal else 1)
        for retried, result, _ in self._run_queue(deque([task]), task_filter, together=False):
            if isinstance(result, TaskFailed) and result.exit_status:
                self._known_crashers.add(result.provider)
            yield retried, result

    def _run_queue(
        self, tasks: deque[Task], task_filter: TaskFilter, together: bool
    ) -> Iterator[_FinishedTask]:
        """Keeps the children busy until the queue is empty, and yields each task as it ends."""
        if not together:
            self.shrink(1)
        clock = LoopClock(_POLL_INTERVAL)
        compiler_poll_timer = SilenceTimer(_COMPILER_POLL_INTERVAL)
        compiler_seconds = 0.0
        while True:
            self._assign_tasks(tasks, task_filter)
            num_unfinished = len(tasks) + sum(child.task is not None for child in self._children)
            if num_unfinished == 0:
                return
            max_size = self._max_size if together else 1
            self._grow(min(max_size or 1, num_unfinished))

            busy = [child for child in self._children if not child.is_idle]
            wait_for_any([child.process.channel for child in busy], _POLL_INTERVAL)
            seconds = clock.tick()
            compiler_poll_timer.tick(seconds)
            if compiler_poll_timer.expired:
                compiler_poll_timer.reset()
                compiler_seconds += sum(child.new_compiler_seconds() for child in self._children)
            for child in busy:
                result = child.poll(seconds, compiler_seconds)
                if result is not None:
                    yield from self._handle_result(child, result)

    def _assign_tasks(self, tasks: deque[Task], task_filter: TaskFilter) -> None:
        """Gives tasks from the front of the queue to the idle children.

        A kernel's other tasks wait for those that compile it, or they would compile it again.
        Checks on the same arguments go to one child in turn, which runs the reference only once.
        """
        idle = [child for child in self._children if child.is_idle]
        running = [child.task for child in self._children if child.task]
        being_compiled = {task.kernel_key for task in running if task.compiles}
        being_checked = {_reference_key(task) for task in running}
        deferred = []
        while tasks:
            task = task_filter(tasks[0])
            if task is not None and not idle:
                break
            tasks.popleft()
            if task is None:
                continue
            if task.compiles:
                being_compiled.add(task.kernel_key)
            elif task.kernel_key in being_compiled or _reference_key(task) in being_checked:
                deferred.append(task)
                continue
            being_checked.add(_reference_key(task))
            child = _best_child(idle, task)
            idle.remove(child)
            child.submit(task)
        tasks.extendleft(reversed(deferred))

    def _grow(self, size: int) -> None:
        """Starts children until there are `size`."""
        while len(self._children) < size:
            try:
                self._children.append(TrialChild(self.setup, self._start_time))
            except (OSError, ValueError, TypeError) as error:
                # An embedded Python, for example, may have no `sys.executable`.
                raise ChildStartError(f"{type(error).__name__}: {error}") from error

    def _handle_result(
        self, child: TrialChild, result: ChildReady | TaskDone | TaskFailed
    ) -> Iterator[_FinishedTask]:
        """Frees or removes a child that has answered, and yields its task if it had one."""
        if isinstance(result, ChildReady):
            child.started = True
            if self._max_size is None:
                self._max_size = max_children(self.setup.platform, result.free_memory)
            return
        task = child.task
        child.task = None
        if isinstance(result, TaskFailed) and result.fatal:
            self._children.remove(child)
            child.close()
        if task is not None:
            yield _FinishedTask(task, result, child)
        elif isinstance(result, TaskFailed):
            self._handle_failed_start(result)

    def _handle_failed_start(self, failure: TaskFailed) -> None:
        if not self._children:
            raise ChildStartError(f"its child {failure.reason}")
        self._max_size = len(self._children)  # a device may take only so many processes


def _remove_tasks_of(tasks: deque[Task], op: str, provider: str | None) -> list[Task]:
    """Takes the tasks that would run a provider's kernel out of the queue, and returns them."""
    removed = [task for task in tasks if task.op == op and provider in task.providers]
    for task in removed:
        tasks.remove(task)
    return removed


def _best_child(idle: list[TrialChild], task: Task) -> TrialChild:
    """Returns the idle child that holds the reference's results for a task, or else any."""
    for child in idle:
        if child.last_task and _reference_key(child.last_task) == _reference_key(task):
            return child
    return idle[-1]


def _reference_key(task: Task) -> object:
    """Returns what the checks that compare with the same results have in common."""
    return task.op, task.spec, task.tokens
