"""The messages between the trial's pool and its child processes.

Ops and kernels travel by name, and the child looks them up in a catalog of its own.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from turnout.dispatch.catalog import Catalog
from turnout.dispatch.disturbance import MAX_LOST_FRACTION, Disturbance
from turnout.platforms.platform import Platform
from turnout.process.child import ExitStatus


class TrialSetup(NamedTuple):
    """The first message to a child, which it answers with `ChildReady`."""

    platform: Platform
    load_catalog: Callable[[], Catalog]  # a module-level function, which the child imports
    # A timing that loses more of the device than this to other work is disturbed.
    max_lost_fraction: float = MAX_LOST_FRACTION


class ChildReady(NamedTuple):
    """The child has opened the device, and waits for tasks."""

    free_memory: int  # bytes on the device


class Task(NamedTuple):
    """An order to check one provider's kernel, or to time several side by side."""

    op: str
    spec: Any
    tokens: int
    providers: tuple[str, ...]
    timed: bool = False
    in_graph: bool = False  # also check the kernel's replay from a graph
    compiles: bool = False  # the task is the first to run some of the kernel's code

    @property
    def kernel_key(self) -> object:
        """What the tasks that run the same compiled code have in common."""
        return self.op, self.spec, self.providers


class Running(NamedTuple):
    """Says whose code the child is about to run, and so who is to blame if it dies or hangs."""

    provider: str | None  # None for the trial's own code
    extra_seconds: float = 0.0  # beyond the usual timeout, for work that is slow by nature


class TaskDone(NamedTuple):
    """The result of a task that ran to its end."""

    # By provider, a check's error or a `Timing`. Empty if the timing was too disturbed to count.
    values: dict[str, Any]
    disturbance: Disturbance = Disturbance()


class TaskFailed(NamedTuple):
    """The result of a task, or of a child's start, that went wrong."""

    provider: str | None  # None if the trial's own code is to blame
    reason: str  # what it did, such as "raised ..."
    transient: bool = False  # the failure says nothing about the next start
    fatal: bool = False  # the child is gone, or cannot be trusted with more tasks
    hung: bool = False
    raised: bool = False
    exit_status: ExitStatus | None = None  # if it crashed the child
