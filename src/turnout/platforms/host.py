"""The cores and memory that this process may use. Every pool and cache is sized from these."""

import os
from typing import NamedTuple

import psutil

from turnout.platforms import cgroups


class HostMemory(NamedTuple):
    """In bytes. Page cache that the kernel can reclaim counts as available."""

    available: int
    total: int


def usable_cores() -> int:
    """Returns how many threads can be busy at once, within the affinity mask and the container."""
    allowed = len(allowed_cpus())
    return min(allowed, container_cores() or allowed)


def allowed_cpus() -> set[int]:
    """Returns the CPUs that the calling thread may run on."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def container_cores() -> int | None:
    """Returns the cores that the container's quota and cpuset allow, or None if it has neither.

    A fractional quota is rounded down: with one thread more, all would be stopped in every period.
    """
    limits = [limit for limit in (cgroups.cpu_quota(), cgroups.cpuset_size()) if limit]
    return max(int(min(limits)), 1) if limits else None


def host_memory() -> HostMemory:
    """Returns the available and total memory, within the container's limits."""
    machine = psutil.virtual_memory()
    available = machine.available
    total = machine.total
    for limit, used in cgroups.memory_limits():
        if used is None:
            used = psutil.Process().memory_info().rss
        available = min(available, max(limit - used, 0))
        total = min(total, limit)
    return HostMemory(available, total)
