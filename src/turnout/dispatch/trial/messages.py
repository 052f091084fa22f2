"""What a parent and its child say to each other. Ops and kernels go by name; the child finds its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

from turnout.dispatch.catalog import Catalog
from turnout.dispatch.disturbance import MAX_LOST_FRACTION, Disturbance
from turnout.platforms.platform import Platform


class Setup(NamedTuple):
    platform: Platform
    load_catalog: Callable[[], Catalog]  # a module's function, which the child imports
    most_lost: float = MAX_LOST_FRACTION  # a timing that loses more to other work is disturbed


class Task(NamedTuple):
    """Check one provider, or time several side by side."""

    op: str
    spec: Any
    tokens: int
    providers: tuple[str, ...]
    timed: bool = False
    in_graph: bool = False  # check a graph's replay too
    compiles: bool = False  # it is the first to run some of the kernel's code


class Running(NamedTuple):
    """Whose fault it is if the child now dies or hangs. None is the trial's own."""

    provider: str | None
    allowance: float = 0.0  # seconds beyond the usual patience, for work that is slow by nature


class Done(NamedTuple):
    values: dict[
        str, Any
    ]  # by provider: its error, or its Timing. After a Setup, the "free" memory.
    disturbance: Disturbance = Disturbance()  # of a race, which has no values if it was too great


class Failed(NamedTuple):
    provider: str | None
    reason: str  # what it did, such as "raised ..."
    transient: bool = False  # it says nothing about the next start
    fatal: bool = False  # the child is gone, or cannot be trusted with more
    hung: bool = False
    raised: bool = False
    died: str | None = None  # of this signal, or with this exit status
