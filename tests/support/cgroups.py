"""Made-up trees of /proc and /sys/fs/cgroup, on a made-up large host."""

import os
from types import SimpleNamespace

import psutil

from turnout.platforms import cgroups

GIB = 1 << 30
HOST_CORES = 64
HOST_MEMORY = 512 * GIB


def mount(point, controllers=None, root="/"):
    """Returns a line of mountinfo: for v1 if it has `controllers`, and otherwise for v2."""
    kind = f"cgroup cgroup rw,{controllers}" if controllers else "cgroup2 cgroup2 rw,nsdelegate"
    return f"37 36 0:33 {root} {point} rw,nosuid shared:9 - {kind}\n"


def container(monkeypatch, folder, files, cgroup="0::/\n", mounts=None, available=500 * GIB):
    """Puts this process in a made-up container.

    `files` gives contents by path, which is below /sys/fs/cgroup unless it is absolute.
    """
    proc_files = {
        "/proc/self/cgroup": cgroup,
        "/proc/self/mountinfo": mount("/sys/fs/cgroup") if mounts is None else mounts,
    }
    for name, content in (proc_files | files).items():
        path = folder / "root" / (name[1:] if name.startswith("/") else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")
    monkeypatch.setattr(cgroups, "ROOT", folder / "root")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(HOST_CORES)), raising=False)
    memory = SimpleNamespace(available=available, total=HOST_MEMORY)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
