"""Timings that other work disturbs decide nothing and are not stored. Quiet ones are kept."""

import itertools
import math
import os
import random
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from tests.support.cgroups import HOST_CORES, container
from tests.support.described import H100
from tests.support.kernels import CPU
from tests.support.planted import plant
from tests.support.trials import SPEC, declared, stand_in_children, tried, winners
from turnout.dispatch import disturbance
from turnout.dispatch.disturbance import (
    MAX_LOST_FRACTION,
    Disturbance,
    Monitor,
    predict_disturbance,
)
from turnout.dispatch.timing import Ceilings
from turnout.dispatch.trial import benchmark, child
from turnout.dispatch.trial.messages import Running
from turnout.ops import NORM
from turnout.ops.cpu.threads import Team
from turnout.platforms.device import Accelerator, Device

pytestmark = pytest.mark.usefixtures("store")
SPECS = [replace(SPEC, size=size) for size in range(8, 72, 8)]


@pytest.fixture(autouse=True)
def usual_limit(monkeypatch):
    monkeypatch.setattr(disturbance, "MAX_LOST_FRACTION", MAX_LOST_FRACTION)


@pytest.fixture
def clock(monkeypatch):
    """Stands still unless a test moves it."""
    clock = SimpleNamespace(wall=0.0, own=0.0, sleep=None)
    clock.perf_counter = lambda: clock.wall
    clock.process_time = lambda: clock.own
    monkeypatch.setattr(disturbance, "time", clock)
    return clock


def accounts(threads=4, waited=0.0, turns=0, idle=0.0, stolen=0.0, throttled=0.0):
    """The files of a host of 64 CPUs. Times are in seconds, for each thread or each CPU."""
    ticks = f"9 0 9 {1000 + round(idle * 100)} 0 0 0 {round(stolen * 100)} 0 0"
    files = {"/proc/stat": "".join(f"cpu{cpu} {ticks}\n" for cpu in range(HOST_CORES))}
    files |= {
        f"/proc/self/task/{thread}/schedstat": f"5 {round(waited * 1e9)} {turns}"
        for thread in range(threads)
    }
    return files | {
        "cpu.stat": f"nr_throttled 1\nthrottled_usec {round(throttled * threads * 1e6)}"
    }


@pytest.mark.parametrize(
    ("after", "own", "spoilt"),
    [
        (dict(idle=0.94), 4, False),
        (dict(waited=0.3, turns=200), 3, True),
        (dict(waited=0.2, turns=4000), 4, False),
        (dict(waited=0.5, turns=200), HOST_CORES, False),
        (dict(idle=0.9, throttled=0.5), 2, True),
        (dict(idle=0.9, throttled=0.03), 4, False),
        (dict(idle=0.5, stolen=0.4), 3, True),
        (dict(idle=0.9, stolen=0.04), 4, False),
    ],
    ids=[
        "quiet",
        "cores-shared",
        "waking-on-a-full-host",
        "own-threads-collide",
        "throttled",
        "at-the-quota",
        "hypervisor",
        "ordinary-vm",
    ],
)
def test_a_second_on_the_host_is_judged_by_the_scheduler_s_accounts(
    monkeypatch, tmp_path, clock, after, own, spoilt
):
    def timing():
        container(monkeypatch, tmp_path, accounts(**after))
        clock.wall = 1
        clock.own = own

    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    container(monkeypatch, tmp_path, accounts())
    _, found = Monitor(CPU).watch(timing)
    assert found.spoils_timing == spoilt, found


def test_a_host_that_keeps_no_accounts_is_never_disturbed(monkeypatch, tmp_path):
    container(monkeypatch, tmp_path, {"/proc/stat": "cpu0 0 0 0 0 0 0 0 0 0 0"})
    assert Monitor(CPU).watch(lambda: "result")[1].lost == 0
    assert predict_disturbance(4).lost == 0


@pytest.mark.parametrize(
    ("idle", "quota", "threads", "busy"),
    [
        (0.1, "max", 64, False),
        (0, "max", 1, True),
        (0.05, "max", 8, False),
        (0.1, 50000, 1, True),
        (0.1, "max", 99, False),
    ],
)
def test_a_brief_look_tells_whether_timing_is_worth_a_child(
    monkeypatch, tmp_path, clock, idle, quota, threads, busy
):
    def sleep(seconds):
        clock.wall += seconds
        container(monkeypatch, tmp_path, accounts(idle=idle * clock.wall / seconds))

    clock.sleep = sleep
    container(monkeypatch, tmp_path, accounts() | {"cpu.max": f"{quota} 100000"})
    assert predict_disturbance(threads).spoils_timing == busy


class Gpu(Accelerator):
    """Its kernels take 90 µs, up to 30% more as its clock sags, and each queue gets the next of `gaps`."""

    def __init__(self, clock, gaps):
        self.platform = replace(H100, asynchronous=True)
        self.torch = torch.device("meta")
        self.clock = clock
        self.gaps = gaps
        self.latency = 20e-6
        self.probes = 0

    def seconds(self, run):
        self.clock.wall += self.latency
        return 0.0

    def intervals(self, run, count):
        times = [90e-6 * random.Random(index).uniform(1, 1.3) for index in range(count)]
        if count > 3:
            self.probes += 1
            for index, gap in next(self.gaps).items():
                times[index] += gap
        return times


TIME_SLICED = dict.fromkeys((20, 42, 64), 0.002)


@pytest.mark.parametrize(
    ("gaps", "spoilt"),
    [
        ([{}], False),
        ([{5: 0.001}], False),
        ([{5: 0.05}, {}], False),
        ([TIME_SLICED, TIME_SLICED], True),
    ],
    ids=["quiet", "a-display", "the-host-paused", "another-process"],
)
def test_a_gpu_is_judged_by_the_gaps_in_its_queue_and_not_by_its_host(
    monkeypatch, clock, gaps, spoilt
):
    monkeypatch.setattr(disturbance, "host_disturbance", lambda *_: Disturbance(1.0))
    _, found = Monitor(Gpu(clock, iter(gaps))).watch(lambda: None)
    assert found.spoils_timing == spoilt, found


def test_a_quiet_gpu_is_probed_once_a_second_and_whenever_it_is_slow_to_answer(clock):
    gpu = Gpu(clock, itertools.repeat({}))
    monitor = Monitor(gpu)
    for _ in range(25):
        clock.wall += 0.1
        monitor.watch(lambda: None)
    assert gpu.probes == 3
    gpu.gaps = itertools.repeat(TIME_SLICED)
    gpu.latency = 0.002
    assert monitor.watch(lambda: None)[1].spoils_timing


@pytest.mark.gpu
def test_a_real_gpu_is_quiet_until_another_process_uses_it():
    from tests.support.kernels import DEVICE

    # The first product loads cuBLAS, during which the GPU is idle.
    script = "import torch\na = torch.ones(8192, 8192, device='cuda')\n(a @ a).sum().item()\n"
    script += "for _ in range(10): a @ a\nprint(flush=True)\nwhile True: a @ a"
    before = Monitor(DEVICE).watch(lambda: None)[1]
    if before.spoils_timing and "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("the run's other workers use the GPU")
    with running(script):
        beside = Monitor(DEVICE).watch(lambda: None)[1]
    print(before, beside, sep="\n")
    assert (before.spoils_timing, beside.spoils_timing) == (False, True)


def test_disturbed_ceilings_are_not_kept_and_no_kernel_is_faster_than_its_floor(monkeypatch):
    losses = iter([0.6, 0, 0, 0])
    slow = Ceilings(bytes_per_second=1, flops_per_second=1, launch_us=1)
    monkeypatch.setattr(
        Monitor, "watch", lambda monitor, timing: (timing(), Disturbance(next(losses)))
    )
    monkeypatch.setattr(benchmark, "measure_ceilings", Mock(return_value=slow))
    monkeypatch.setattr(Device, "seconds", lambda device, run: 0.01)
    racer = benchmark.KernelBenchmark(
        Device(replace(CPU.platform, graphs=False)), lambda provider: None, MAX_LOST_FRACTION
    )
    with pytest.raises(benchmark.DisturbedError):
        racer.floor_us(NORM, SPEC, 1)
    timings, _ = racer.run([declared().choices[0].kernel], SPEC, 1)
    assert benchmark.measure_ceilings.call_count == 2
    assert timings["reference"].floor_us == timings["reference"].median_us


def test_cpu_kernels_are_timed_on_every_thread_whatever_load_came_before(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr("turnout.ops.cpu.threads.time", SimpleNamespace(monotonic=lambda: 0.0))
    team = Team()
    for _ in range(4):
        team.waited(1)
    assert (team.size(), Monitor(CPU).watch(team.size)[0]) == (3, 4)


def test_time_without_a_core_does_not_count_towards_a_hang(monkeypatch):
    def polls_until_hung(held_up):
        monkeypatch.setattr(child, "seconds_held_up", Mock(side_effect=itertools.count(0, held_up)))
        waiting = child.Child(None)
        waiting._expect(Running("slow"))
        polls = next(count for count in itertools.count(1) if waiting.poll(1, 0))
        waiting._log.close()
        return polls

    pipe = Mock(**{"poll.return_value": False})
    monkeypatch.setattr(child.multiprocessing, "Pipe", lambda: (pipe, open(os.devnull)))  # noqa: PTH123, SIM115
    monkeypatch.setattr(
        child.processes, "start_module", Mock(**{"return_value.poll.return_value": None})
    )
    monkeypatch.setattr(child, "_DUMP_POLLS", 0)
    assert polls_until_hung(0) == child.PATIENCE
    assert 3 * child.PATIENCE < polls_until_hung(0.8) < 4 * child.PATIENCE


def test_a_burst_costs_only_the_races_that_it_met(monkeypatch, tmp_path):
    plant(monkeypatch, tmp_path, "sound")
    counts = stand_in_children(monkeypatch, itertools.chain([0.1, 0.9, 0.9], itertools.repeat(0.1)))
    plan, _ = tried(declared(specs=SPECS))
    assert (plan.disturbed, winners(plan), counts["races"]) == (
        False,
        {"reference"},
        3 * len(SPECS) + 2,
    )
    assert not tried(declared(specs=SPECS))[1]


def test_under_steady_load_priority_decides_and_a_later_start_times_without_checking(
    monkeypatch, tmp_path
):
    def start(foreseen, lost):
        monkeypatch.setattr(
            disturbance, "predict_disturbance", lambda threads: Disturbance(foreseen)
        )
        counts = stand_in_children(monkeypatch, itertools.repeat(lost))
        plan, _ = tried(declared(platform=CPU.platform, specs=SPECS))
        assert plan.tried
        return plan.disturbed, winners(plan), counts["checks"] > 0, counts["races"]

    plant(monkeypatch, tmp_path, "sound")
    assert start(foreseen=0.6, lost=0.6) == (True, {"sound"}, True, 4)
    assert start(foreseen=0.6, lost=0.6) == (True, {"sound"}, False, 0)
    assert start(foreseen=0.0, lost=0.6) == (True, {"sound"}, False, 4)
    assert start(foreseen=0.0, lost=0.0) == (False, {"reference"}, False, 3 * len(SPECS))
    assert start(foreseen=0.6, lost=0.6) == (False, {"reference"}, False, 0)


@contextmanager
def running(script):
    """A process that is at work once it has printed a line."""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield
        finally:
            process.kill()


@pytest.mark.skipif(
    not os.access("/proc/self/schedstat", os.R_OK), reason="needs the scheduler's accounts"
)
def test_a_real_busy_process_is_noticed_by_a_real_trial(monkeypatch, tmp_path):
    plant(monkeypatch, tmp_path, "slow")
    plan = declared(platform=replace(CPU.platform, processors=1, graphs=False), tokens=1)
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cpus)})  # which both children inherit
    try:
        with running("print(flush=True)\nwhile True: pass"):
            busy, _ = tried(plan)
    finally:
        os.sched_setaffinity(0, cpus)
    assert (busy.tried, busy.disturbed, winners(busy)) == (True, True, {"slow"})
    monkeypatch.setattr(disturbance, "MAX_LOST_FRACTION", math.inf)
    later, _ = tried(plan)
    assert (later.disturbed, winners(later)) == (False, {"reference"})
