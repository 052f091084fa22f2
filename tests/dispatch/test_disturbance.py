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
from tests.support.kernels import CPU, DEVICE
from tests.support.planted import plant
from tests.support.trials import (
    SPEC,
    norm_plan,
    run_tasks_in_process,
    stand_in_children,
    trial_of,
    winners,
)
from turnout.dispatch import disturbance
from turnout.dispatch.disturbance import (
    MAX_LOST_FRACTION,
    Disturbance,
    Monitor,
    predict_disturbance,
)
from turnout.dispatch.timing import Ceilings
from turnout.dispatch.trial import benchmark
from turnout.ops import NORM
from turnout.ops.cpu.threads import Team
from turnout.platforms.device import Accelerator, Device

pytestmark = pytest.mark.usefixtures("store")
SPECS = [replace(SPEC, size=size) for size in range(8, 72, 8)]
NUM_BENCHMARKS = 3 * len(SPECS)  # one for each range of token counts


@pytest.fixture(autouse=True)
def usual_limit(monkeypatch):
    monkeypatch.setattr(disturbance, "MAX_LOST_FRACTION", MAX_LOST_FRACTION)


@pytest.fixture
def clock(monkeypatch):
    """A clock that stands still unless a test moves it."""
    clock = SimpleNamespace(wall=0.0, cpu_seconds=0.0, sleep=None)
    clock.perf_counter = lambda: clock.wall
    clock.process_time = lambda: clock.cpu_seconds
    monkeypatch.setattr(disturbance, "time", clock)
    return clock


def host_files(threads=4, waited=0.0, timeslices=0, idle=0.0, stolen=0.0, throttled=0.0):
    """Returns the statistics files of a host of 64 CPUs. Times are seconds per thread or CPU."""
    ticks = f"9 0 9 {1000 + round(idle * 100)} 0 0 0 {round(stolen * 100)} 0 0"
    files = {
        "/proc/stat": "".join(f"cpu{cpu} {ticks}\n" for cpu in range(HOST_CORES)),
        "cpu.stat": f"nr_throttled 1\nthrottled_usec {round(throttled * threads * 1e6)}",
    }
    for thread in range(threads):
        files[f"/proc/self/task/{thread}/schedstat"] = f"5 {round(waited * 1e9)} {timeslices}"
    return files


@pytest.mark.parametrize(
    ("after", "cpu_seconds", "disturbed"),
    [
        (dict(idle=0.94), 4, False),
        (dict(waited=0.3, timeslices=200), 3, True),
        (dict(waited=0.2, timeslices=4000), 4, False),
        (dict(waited=0.5, timeslices=200), HOST_CORES, False),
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
def test_a_second_on_the_host_is_judged_by_the_scheduler_s_statistics(
    monkeypatch, tmp_path, clock, after, cpu_seconds, disturbed
):
    def timing():
        container(monkeypatch, tmp_path, host_files(**after))
        clock.wall = 1
        clock.cpu_seconds = cpu_seconds

    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    container(monkeypatch, tmp_path, host_files())
    _, measured = Monitor(CPU).watch(timing)
    assert measured.spoils_timing == disturbed, measured


def test_a_host_that_keeps_no_statistics_is_never_disturbed(monkeypatch, tmp_path):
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
        container(monkeypatch, tmp_path, host_files(idle=idle * clock.wall / seconds))

    clock.sleep = sleep
    container(monkeypatch, tmp_path, host_files() | {"cpu.max": f"{quota} 100000"})
    assert predict_disturbance(threads).spoils_timing == busy


class Gpu(Accelerator):
    """A GPU whose kernels take 90 µs, or up to 30% more as its clock sags.

    Each probe's queue gets the next of `gaps`, which are extra seconds by position.
    """

    def __init__(self, clock, gaps):
        self.platform = H100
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
    ("gaps", "disturbed"),
    [
        ([{}], False),
        ([{5: 0.001}], False),
        ([{5: 0.05}, {}], False),
        ([TIME_SLICED, TIME_SLICED], True),
    ],
    ids=["quiet", "a-display", "the-host-paused", "another-process"],
)
def test_a_gpu_is_judged_by_the_gaps_in_its_queue_and_not_by_its_host(
    monkeypatch, clock, gaps, disturbed
):
    monkeypatch.setattr(disturbance, "host_disturbance", lambda *_: Disturbance(1.0))
    _, measured = Monitor(Gpu(clock, iter(gaps))).watch(lambda: None)
    assert measured.spoils_timing == disturbed, measured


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
    device = Device(replace(CPU.platform, graphs=False))
    bench = benchmark.KernelBenchmark(device, lambda provider: None, MAX_LOST_FRACTION)
    with pytest.raises(benchmark.DisturbedError):
        bench.floor_us(NORM, SPEC, 1)
    timings, _ = bench.run([norm_plan().choices[0].kernel], SPEC, 1)
    assert benchmark.measure_ceilings.call_count == 2
    assert timings["reference"].floor_us == timings["reference"].median_us


def test_a_call_that_is_too_slow_to_repeat_is_timed_once_and_only_if_it_is_quiet(monkeypatch):
    losses = iter([0, 0.6, 0])  # of the ceilings, and then of each warm call
    ceilings = Ceilings(bytes_per_second=1e12, flops_per_second=1e12, launch_us=1)
    seconds = Mock(return_value=0.5)
    monkeypatch.setattr(Monitor, "watch", lambda _, timing: (timing(), Disturbance(next(losses))))
    monkeypatch.setattr(benchmark, "measure_ceilings", Mock(return_value=ceilings))
    monkeypatch.setattr(Device, "seconds", seconds)
    bench = benchmark.KernelBenchmark(CPU, lambda provider: None, MAX_LOST_FRACTION)
    kernels = [norm_plan().choices[0].kernel]
    with pytest.raises(benchmark.DisturbedError):
        bench.run(kernels, SPEC, 1)

    seconds.reset_mock()
    timings, _ = bench.run(kernels, SPEC, 1)
    assert timings["reference"].median_us == 0.5e6
    assert seconds.call_count == 2, "a cold call and a warm one"


@pytest.mark.parametrize(
    ("capturable", "seconds", "calls"),
    [
        (False, 0.004, [2, 1]),  # a cold call is needed only once
        (False, 0.0008, [2 + 3, 1 + 3]),  # three short rounds
        (True, 0.004, [2 + 3, 2 + 3]),
        (False, 0.0003, [2 + 3 * 16, 1 + 3 * 16]),  # it is close enough for whole rounds
    ],
)
def test_a_gpu_spends_few_calls_on_a_reference_that_is_far_behind(
    monkeypatch, capturable, seconds, calls
):
    work = []  # the seconds of each call so far

    def device_seconds(device, run):
        start = len(work)
        run()
        return sum(work[start:])

    def taking(seconds, **changes):
        def build(spec, device):
            return lambda *arguments: work.append(seconds)

        return replace(norm_plan().choices[0].kernel, build=build, **changes)

    ceilings = Ceilings(bytes_per_second=1e12, flops_per_second=1e12, launch_us=1)
    monkeypatch.setattr(Monitor, "watch", lambda _, timing: (timing(), Disturbance()))
    monkeypatch.setattr(benchmark, "measure_ceilings", Mock(return_value=ceilings))
    monkeypatch.setattr(benchmark, "_FLUSH_BYTES", 4)
    monkeypatch.setattr(Device, "seconds", device_seconds)
    gpu = Device(replace(H100, graphs=False))
    bench = benchmark.KernelBenchmark(gpu, lambda provider: None, MAX_LOST_FRACTION)
    kernels = [taking(0.0001, provider="fast"), taking(seconds, capturable=capturable)]
    for tokens, num_calls in enumerate(calls, start=1):
        work.clear()
        timings, _ = bench.run(kernels, SPEC, tokens)
        assert work.count(seconds) == num_calls
        assert timings["reference"].median_us == pytest.approx(seconds * 1e6)
        assert timings["fast"].median_us == pytest.approx(100)


def test_cpu_kernels_are_timed_on_every_thread_whatever_load_came_before(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr("turnout.ops.cpu.threads.time", SimpleNamespace(monotonic=lambda: 0.0))
    team = Team()
    for _ in range(4):
        team.waited(1)
    assert (team.size(), Monitor(CPU).watch(team.size)[0]) == (3, 4)


def test_a_burst_costs_only_the_benchmarks_that_it_met(monkeypatch, tmp_path):
    plant(monkeypatch, tmp_path, "sound")
    tasks = stand_in_children(monkeypatch, itertools.chain([0.1, 0.9, 0.9], itertools.repeat(0.1)))
    plan = trial_of(norm_plan(specs=SPECS)).plan
    assert not plan.disturbed
    assert winners(plan) == {"reference"}
    assert sum(task.timed for task in tasks) == NUM_BENCHMARKS + 2
    assert not trial_of(norm_plan(specs=SPECS)).ran


def test_under_steady_load_priority_decides_and_a_later_start_times_without_checking(
    monkeypatch, tmp_path
):
    def start(predicted, lost):
        """Returns whether it was disturbed, the winners, whether it checked, and its benchmarks."""
        prediction = Disturbance(predicted)
        monkeypatch.setattr(disturbance, "predict_disturbance", lambda threads: prediction)
        tasks = stand_in_children(monkeypatch, itertools.repeat(lost))
        plan = trial_of(norm_plan(platform=CPU.platform, specs=SPECS)).plan
        assert plan.tried
        num_benchmarks = sum(task.timed for task in tasks)
        return plan.disturbed, winners(plan), len(tasks) > num_benchmarks, num_benchmarks

    plant(monkeypatch, tmp_path, "sound")
    assert start(predicted=0.6, lost=0.6) == (True, {"sound"}, True, 4)
    assert start(predicted=0.6, lost=0.6) == (True, {"sound"}, False, 0)
    assert start(predicted=0.0, lost=0.6) == (True, {"sound"}, False, 4)
    assert start(predicted=0.0, lost=0.0) == (False, {"reference"}, False, NUM_BENCHMARKS)
    assert start(predicted=0.6, lost=0.6) == (False, {"reference"}, False, 0)


@contextmanager
def running(script):
    """Runs a script in the background, from the moment that it has printed a line."""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield
        finally:
            process.kill()


@pytest.mark.skipif(
    not os.access("/proc/self/schedstat", os.R_OK), reason="needs the scheduler's statistics"
)
def test_a_real_busy_process_is_noticed_by_a_real_trial(monkeypatch, tmp_path):
    plant(monkeypatch, tmp_path, "slow")
    untried = norm_plan(platform=replace(CPU.platform, processors=1, graphs=False), tokens=1)
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cpus)})  # which both children inherit
    try:
        with running("print(flush=True)\nwhile True: pass"):
            busy = trial_of(untried).plan
    finally:
        os.sched_setaffinity(0, cpus)
    assert busy.tried
    assert busy.disturbed
    assert winners(busy) == {"slow"}

    monkeypatch.setattr(disturbance, "MAX_LOST_FRACTION", math.inf)
    run_tasks_in_process(monkeypatch)
    later = trial_of(untried).plan
    assert not later.disturbed
    assert winners(later) == {"reference"}
