"""Threads, children and caches are sized for the container, under any layout of cgroups."""

import os
import subprocess
import textwrap
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest

from tests.support.cgroups import GIB, HOST_CORES, HOST_MEMORY, container, mount
from tests.support.described import H100
from tests.support.processes import run_python
from turnout.dispatch.trial.pool import max_children
from turnout.platforms.host import host_memory, usable_cores
from turnout.process.child import ChildProcess

NO_LIMIT_IN_V1 = 9223372036854771712


def v2(folder):
    """Returns the files of three cores, and of 8 GiB of which 2 are used and 5 hold page cache."""
    stat = f"anon {GIB}\nfile {6 * GIB}\nshmem {GIB}\n"
    stat += f"inactive_file {3 * GIB}\nactive_file {2 * GIB}"
    files = {
        "cpu.max": "300000 100000",
        "memory.max": 8 * GIB,
        "memory.current": 7 * GIB,
        "memory.stat": stat,
    }
    return {f"{folder}{name}": content for name, content in files.items()}


def v1(cpu, memory):
    """Returns the files of the same limits as `v2`."""
    stat = "inactive_file 0\nactive_file 0\n"
    stat += f"total_inactive_file {3 * GIB}\ntotal_active_file {2 * GIB}"
    return {
        f"{cpu}cpu.cfs_quota_us": 150000,
        f"{cpu}cpu.cfs_period_us": 50000,
        f"{memory}memory.limit_in_bytes": 8 * GIB,
        f"{memory}memory.usage_in_bytes": 7 * GIB,
        f"{memory}memory.stat": stat,
    }


def v1_mounts(root="/"):
    cpu = mount("/sys/fs/cgroup/cpu,cpuacct", "cpu,cpuacct", root)
    memory = mount("/sys/fs/cgroup/memory", "memory", root)
    return cpu + memory


def v1_cgroup(path):
    return f"5:memory:{path}\n3:cpu,cpuacct:{path}\n1:name=systemd:/other\n"


UNLIMITED_POD = {
    "pods/a/b/cpu.max": "max 100000",
    "pods/a/b/memory.max": "max",
    "pods/a/b/memory.current": GIB,
}
LAYOUTS = {
    "v2-namespace": dict(files=v2("")),
    "v2-no-namespace": dict(files=v2("pods/a:b/"), cgroup="0::/pods/a:b"),
    "v2-ancestor": dict(files=v2("pods/") | UNLIMITED_POD, cgroup="0::/pods/a/b"),
    "v2-tighter-ancestor": dict(
        files=v2("pods/") | {"pods/a/cpu.max": "900000 100000", "pods/a/memory.max": 99 * GIB},
        cgroup="0::/pods/a",
    ),
    "v2-mounted-elsewhere": dict(
        files=v2("/my groups/a/"), cgroup="0::/a", mounts=mount(r"/my\040groups")
    ),
    "v2-host-s-mount-in-a-namespace": dict(
        files=v2("pods/a/")
        | {"pods/a/cgroup.procs": os.getpid(), "pods/b/cgroup.procs": 0, "pods/b/cpu.max": "1 9"},
        mounts=mount("/sys/fs/cgroup", root="/../.."),
    ),
    "v2-unlisted": dict(files=v2(""), cgroup="", mounts=""),
    "v1-own-mount": dict(
        files=v1("cpu,cpuacct/", "memory/"), cgroup=v1_cgroup("/d/1"), mounts=v1_mounts("/d/1")
    ),
    "v1-namespace": dict(
        files=v1("cpu,cpuacct/", "memory/"), cgroup=v1_cgroup("/"), mounts=v1_mounts()
    ),
    "v1-ancestor": dict(
        files=v1("cpu,cpuacct/job/", "memory/job/"), cgroup=v1_cgroup("/job/0"), mounts=v1_mounts()
    ),
    "v1-unlisted": dict(files=v1("cpu/", "memory/"), cgroup=v1_cgroup("/d/1"), mounts=""),
    "v1-all-in-one": dict(
        files=v1("/cg/a/", "/cg/a/"),
        cgroup="2:cpuacct,memory,cpu:/a",
        mounts=mount("/cg", "cpuacct,memory,cpu"),
    ),
    "hybrid": dict(
        files=v1("cpu,cpuacct/a/", "/unused/") | v2("unified/b/") | {"unified/b/cpu.max": ""},
        cgroup="3:cpu,cpuacct:/a\n0::/b",
        mounts=mount("/sys/fs/cgroup/cpu,cpuacct", "cpu,cpuacct") + mount("/sys/fs/cgroup/unified"),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_limits_are_found_in_every_layout(monkeypatch, tmp_path, layout):
    container(monkeypatch, tmp_path, **LAYOUTS[layout])
    assert usable_cores() == 3
    assert host_memory() == (6 * GIB, 8 * GIB)


@pytest.mark.parametrize(
    "layout",
    [
        dict(files={}, cgroup="", mounts=""),
        dict(
            files={
                "cpu.max": "max 100000",
                "memory.max": "max",
                "memory.high": "max",
                "cpuset.cpus": "",
            }
        ),
        dict(
            files={"cpu.max": "1 0", "memory.max": "\x00?", "memory.stat": "x y z"},
            cgroup="?",
            mounts="?",
        ),
        dict(
            files=v2("other/") | v2("memory/") | {"memory/cgroup.type": "domain"}, cgroup="0::/own"
        ),
        dict(files=v2(""), cgroup="0::/../outside"),
        dict(
            files=v1("cpu,cpuacct/", "memory/")
            | {"cpu,cpuacct/cpu.cfs_quota_us": -1, "memory/memory.limit_in_bytes": NO_LIMIT_IN_V1},
            cgroup=v1_cgroup("/"),
            mounts=v1_mounts(),
        ),
    ],
    ids=["no-cgroups", "v2", "damaged", "others-limits", "outside-the-namespace", "v1"],
)
def test_with_no_limit_of_its_own_a_process_has_the_host(monkeypatch, tmp_path, layout):
    container(monkeypatch, tmp_path, **layout)
    assert usable_cores() == HOST_CORES
    assert host_memory() == (500 * GIB, HOST_MEMORY)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "20000 100000"}, 1),
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "9900000 100000"}, HOST_CORES),
        ({"cpuset.cpus.effective": "0-2,7,10-11", "cpuset.cpus": "0-63"}, 6),
        ({"cpuset/cpuset.cpus": "4", "cpu.max": "400000 100000"}, 1),
    ],
)
def test_cores_are_the_minimum_of_the_quota_the_cpuset_and_the_affinity(
    monkeypatch, tmp_path, files, cores
):
    container(monkeypatch, tmp_path, files)
    assert usable_cores() == cores


@pytest.mark.parametrize(
    ("files", "available", "total"),
    [
        ({"memory.max": 8 * GIB, "memory.high": 4 * GIB, "memory.current": GIB}, 3, 4),
        ({"memory.high": 4 * GIB, "memory.current": 5 * GIB}, 0, 4),
        ({"memory.max": 600 * GIB, "memory.current": GIB}, 500, 512),
        ({"memory.max": 8 * GIB}, 7, 8),
        (
            {
                "memory/memory.stat": f"hierarchical_memory_limit {8 * GIB}",
                "memory/memory.usage_in_bytes": GIB,
            },
            7,
            8,
        ),
    ],
    ids=["high", "beyond-high", "beyond-the-host", "no-usage", "hidden-ancestor"],
)
def test_memory_is_the_minimum_that_any_limit_leaves(
    monkeypatch, tmp_path, files, available, total
):
    container(monkeypatch, tmp_path, files)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda process: SimpleNamespace(rss=GIB))
    assert host_memory() == (available * GIB, total * GIB)


@pytest.mark.parametrize(
    ("files", "unified", "children"),
    [
        ({"cpu.max": "400000 100000"}, False, 3),
        ({"memory.max": 7 * GIB, "memory.current": GIB}, False, 2),
        ({}, False, 7),
        ({}, True, 4),
    ],
)
def test_the_trial_s_children_fit_the_container(monkeypatch, tmp_path, files, unified, children):
    container(monkeypatch, tmp_path, files)
    monkeypatch.setattr("turnout.dispatch.trial.pool._MAX_CHILDREN", 12)
    assert max_children(replace(H100, unified_memory=unified), 36 * GIB) == children


def test_a_child_s_compilers_fit_the_container_unless_the_user_says_otherwise(
    monkeypatch, tmp_path
):
    container(
        monkeypatch,
        tmp_path,
        {"cpu.max": "600000 100000", "memory.max": 9 * GIB, "memory.current": GIB},
    )
    monkeypatch.setattr(subprocess, "Popen", Mock())
    for name in ("MAX_JOBS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)

    def sizes():
        ChildProcess("any").channel.close()
        variables = subprocess.Popen.call_args.kwargs["env"]
        return variables["MAX_JOBS"], variables.get("OPENBLAS_NUM_THREADS")

    assert sizes() == ("2", "6")
    monkeypatch.setenv("MAX_JOBS", "30")
    monkeypatch.setenv("OMP_NUM_THREADS", "9")
    assert sizes() == ("30", None)


def test_pytorch_keeps_to_the_quota_while_the_engine_works_unless_the_user_has_chosen(tmp_path):
    """This runs in a new process, where nothing has set the number of threads."""
    (tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (tmp_path / "sys/fs/cgroup/cpu.max").write_text("100000 100000\n")
    script = f"""
        import os, pathlib, sys
        for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
            os.environ.pop(name, None)
        import torch
        from turnout.platforms import cgroups
        from turnout.platforms.backends import detect
        from turnout.distributed.devices import open_rank_device
        from turnout.distributed.rank_info import RankInfo

        def threads_at_work(device):
            with device.current():
                return torch.get_num_threads()

        def new_device():
            return open_rank_device(RankInfo.driver(1), detect("cpu"))

        default = torch.get_num_threads()
        if default == 1:
            sys.exit(77)
        cgroups.ROOT = pathlib.Path({str(tmp_path)!r})
        first = new_device()
        assert (first.platform.processors, threads_at_work(first)) == (1, 1)
        assert torch.get_num_threads() == default, "the program keeps its own number"
        assert threads_at_work(new_device()) == 1, "a second engine is limited too"

        os.environ["OMP_NUM_THREADS"] = str(default)
        assert threads_at_work(new_device()) == default
        del os.environ["OMP_NUM_THREADS"]

        torch.set_num_threads(default + 1)
        assert threads_at_work(first) == threads_at_work(new_device()) == default + 1
        if torch.backends.mkl.is_available():
            torch.set_num_threads(default)
            assert threads_at_work(new_device()) == default
    """
    done = run_python("-c", textwrap.dedent(script))
    if done.returncode == 77:
        pytest.skip("needs two cores")
    assert done.returncode == 0, done.stderr
