"""Reads the limits that Linux's control groups (v1, v2 or both) put on this process.

A limit on any ancestor of the process's cgroup applies too, so each function looks at all of them.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

ROOT = Path("/")  # of /proc and /sys
_USUAL_MOUNT = "/sys/fs/cgroup"
_V2 = ""  # in place of a controller's name, as in /proc/self/cgroup
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")


class MemoryLimit(NamedTuple):
    limit: int  # bytes
    used: int | None  # bytes that the kernel cannot reclaim; None if the cgroup does not say


class _Mount(NamedTuple):
    point: str
    root: str  # the cgroup that is mounted there
    controllers: list[str]


def cpu_quota() -> float | None:
    """Returns the process's CPU quota in cores, or None if it has none."""
    quotas = []
    for folder in folders("cpu"):
        fields = _read(folder / "cpu.max").split()
        if not fields:  # v1 has a file for each
            fields = [_read(folder / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")]
        with suppress(ValueError):  # no such files, or "max"
            quota, period = map(int, fields)
            if quota > 0 and period > 0:
                quotas.append(quota / period)
    return min(quotas, default=None)


def cpuset_size() -> int | None:
    """Returns the number of CPUs in the process's cpuset, or None if it has none."""
    sizes = []
    for folder in folders("cpuset"):
        for name in ("cpuset.cpus.effective", "cpuset.effective_cpus", "cpuset.cpus"):
            spans = re.findall(r"(\d+)(?:-(\d+))?", _read(folder / name))
            if spans:
                sizes.append(sum(int(last or first) - int(first) + 1 for first, last in spans))
                break
    return min(sizes, default=None)


def memory_limits() -> Iterator[MemoryLimit]:
    """Yields each limit on memory, including memory.high: a process beyond it all but stops."""
    for folder in folders("memory"):
        stat = _read_table(folder / "memory.stat")
        limits = [_read_number(folder / name) for name in _MEMORY_LIMITS]
        limits.append(stat.get("hierarchical_memory_limit"))  # v1 gives that of hidden ancestors
        limit = min((limit for limit in limits if limit), default=None)
        if limit is not None:
            yield MemoryLimit(limit, _used_memory(folder, stat))


def throttled_seconds(cpu_folders: list[Path]) -> float:
    """Returns for how long the quotas have stopped these cgroups, summed over the CPUs."""
    seconds = 0.0
    for folder in cpu_folders:
        stat = _read_table(folder / "cpu.stat")
        seconds += stat.get("throttled_usec", 0) / 1e6 + stat.get("throttled_time", 0) / 1e9
    return seconds


def folders(controller: str) -> list[Path]:
    """Returns the folders of the process's cgroups and their ancestors. Some may not exist."""
    memberships = _memberships()
    candidates = []
    for mount in _mounts(controller):
        hierarchy = controller if controller in mount.controllers else _V2
        top = ROOT / mount.point.lstrip("/")
        if hierarchy != _V2 and _read(top / "cgroup.type"):
            continue  # a cgroup of v2 that is merely named after a controller
        cgroup = _below_mount(memberships.get(hierarchy, "/"), mount.root, top)
        if cgroup is not None:
            candidates += [top / part for part in (cgroup, *cgroup.parents)]
    return list(dict.fromkeys(folder.resolve() for folder in candidates))


def _used_memory(folder: Path, stat: dict[str, int]) -> int | None:
    """Returns the bytes of a cgroup that the kernel cannot reclaim, or None if it does not say."""
    v2_usage = _read_number(folder / "memory.current")
    usage = v2_usage or _read_number(folder / "memory.usage_in_bytes")
    if usage is None:
        return None
    # Shared memory is on neither list of file pages. In v1, only the totals include child cgroups.
    names = ("active_file", "inactive_file", "slab_reclaimable")
    reclaimable = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in names)
    return max(usage - reclaimable, 0)


def _memberships() -> dict[str, str]:
    """Returns the process's cgroup for each controller."""
    lines = re.findall(r"^\d+:([^:]*):(.*)$", _read(ROOT / "proc/self/cgroup"), re.MULTILINE)
    return {name: cgroup for names, cgroup in lines for name in names.split(",")}


def _mounts(controller: str) -> list[_Mount]:
    """Returns the mounts that may have the controller's files.

    Sandboxes show such files without listing a mount, so the usual places are tried too.
    """
    usual = [
        _Mount(_USUAL_MOUNT, "/", [_V2]),
        _Mount(f"{_USUAL_MOUNT}/{controller}", "/", [controller]),
        _Mount(f"{_USUAL_MOUNT}/cpu,cpuacct", "/", ["cpu"]),
    ]
    by_point = {mount.point: mount for mount in usual}
    pattern = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"
    mountinfo = _read(ROOT / "proc/self/mountinfo")
    for root, point, kind, options in re.findall(pattern, mountinfo, re.MULTILINE):
        controllers = [_V2] if kind == "cgroup2" else options.split(",")
        by_point[point] = _Mount(_unescape(point), _unescape(root), controllers)
    return [mount for mount in by_point.values() if {controller, _V2} & set(mount.controllers)]


def _below_mount(cgroup: str, mount_root: str, top: Path) -> PurePosixPath | None:
    """Returns the cgroup's path relative to the mount, or None if the mount does not show it."""
    root_parts = PurePosixPath(mount_root).parts[1:]
    if set(root_parts) == {".."}:
        # The host's mount inside a cgroup namespace, which hides the names but not the depth.
        pattern = PurePosixPath(*["*"] * len(root_parts), cgroup.lstrip("/"), "cgroup.procs")
        with suppress(OSError):  # other cgroups come and go
            for members in top.glob(str(pattern)):
                if str(os.getpid()) in _read(members).split():
                    return PurePosixPath(members.parent.relative_to(top))
        return None
    path = PurePosixPath(cgroup)
    if ".." in path.parts or not path.is_relative_to(mount_root):
        return None
    return path.relative_to(mount_root)


def _unescape(field: str) -> str:
    """Decodes a path in mountinfo, which has spaces and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _read_number(path: Path) -> int | None:
    text = _read(path).strip()
    return int(text) if text.isdecimal() else None


def _read_table(path: Path) -> dict[str, int]:
    rows = re.findall(r"^(\S+) (\d+)$", _read(path), re.MULTILINE)
    return {name: int(value) for name, value in rows}
