"""Measures how much of the device other work took while something was being timed.

A spread does not show this: under steady load every round is slow. On the host, the evidence is
the OS scheduler's statistics. On an accelerator, it is the gaps in a queue of equal kernels, in
which another process had its time slices.
"""

import math
import re
import statistics
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from turnout.platforms import cgroups
from turnout.platforms.device import Device
from turnout.platforms.host import allowed_cpus

T = TypeVar("T")

# On two cores, one busy process beside a trial takes about 0.8. A time-sliced GPU should lose half.
MAX_LOST_FRACTION = 0.25

_WAKE_SECONDS = 50e-6  # a thread waits this long even for an idle core
_TICK = 0.01  # seconds, the unit of /proc/stat
_IDLE_SAMPLES = 3
_IDLE_SAMPLE_SECONDS = 0.1

_PROBE_BYTES = 256 << 20  # summing them takes longer than launching the sum
_PROBE_SECONDS = 0.008  # a GPU's time slice is about 2 ms
_MIN_PROBE_CALLS = 16
_MAX_PROBE_CALLS = 256
_PROBE_PERIOD = 1.0  # seconds between probes, while nothing suggests another process
_MIN_GAP = 0.0003  # seconds

monitoring = threading.Event()  # while it is set, kernels must not adapt themselves to the load


class Disturbance(NamedTuple):
    """How much other work interfered with a timing, and how that is known."""

    lost: float = 0.0  # the fraction of a core's or an accelerator's time that went to other work
    evidence: str = "nothing was measured"

    @property
    def spoils_timing(self) -> bool:
        return self.lost > MAX_LOST_FRACTION


class CpuTimes(NamedTuple):
    """Running totals in seconds, over the CPUs that the process may use."""

    idle: float
    stolen: float  # by a hypervisor
    rounding: float  # how far off a difference of two totals may be, since each line is in ticks


class ThreadTimes(NamedTuple):
    """The OS scheduler's running totals, in seconds."""

    wall: float
    process_time: float  # the CPU time of this process
    waited: dict[str, float]  # for a core, by each of its threads
    throttled: float  # by a quota, for each thread
    cpus: CpuTimes | None


class Monitor:
    """Runs timings on a device, and reports what disturbed them."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._cpus = allowed_cpus()
        self._cpu_cgroups = [folder for folder in cgroups.folders("cpu") if folder.exists()]
        self._next_probe = -math.inf

    def watch(self, timing: Callable[[], T]) -> tuple[T, Disturbance]:
        """Calls `timing`, and returns its result with the disturbance that it met."""
        platform = self._device.platform
        needs_host = not (platform.asynchronous and platform.graphs)  # a graph replays by itself
        before = self._read_stats() if needs_host else None
        monitoring.set()
        try:
            result = timing()
        finally:
            monitoring.clear()
        disturbances = []
        if before:
            disturbances.append(host_disturbance(before, self._read_stats(), len(self._cpus)))
        if platform.asynchronous:
            disturbances.append(self._device_disturbance())
        return result, max(disturbances)

    def _read_stats(self) -> ThreadTimes:
        return ThreadTimes(
            waited=_waited_by_thread("self"),
            throttled=cgroups.throttled_seconds(self._cpu_cgroups) / torch.get_num_threads(),
            cpus=_cpu_times(self._cpus),
            process_time=time.process_time(),
            wall=time.perf_counter(),
        )

    def _device_disturbance(self) -> Disturbance:
        """Probes the device now and then, and whenever it is slow to answer."""
        start = time.perf_counter()
        self._device.seconds(lambda: None)
        latency = time.perf_counter() - start
        answered = f"the device answered in {latency * 1e6:.0f} µs"
        if latency < _MIN_GAP and start < self._next_probe:
            return Disturbance(0.0, answered)
        probe = self._probe()
        if probe.spoils_timing:  # a pause of the host leaves a gap too, but not twice
            probe = min(probe, self._probe())
        self._next_probe = start if probe.spoils_timing else start + _PROBE_PERIOD
        return Disturbance(probe.lost, f"{answered}; {probe.evidence}")

    def _probe(self) -> Disturbance:
        """Queues equal kernels for a few time slices, and looks for gaps between them."""
        values = torch.zeros(_PROBE_BYTES // 4, dtype=torch.float32, device=self._device.torch)
        shortest = max(min(self._device.intervals(values.sum, 3)), 1e-6)
        count = min(max(int(_PROBE_SECONDS / shortest), _MIN_PROBE_CALLS), _MAX_PROBE_CALLS)
        return queue_disturbance(self._device.intervals(values.sum, count))


def host_disturbance(before: ThreadTimes, after: ThreadTimes, cpu_count: int) -> Disturbance:
    """Returns what this process lost to other processes, to a hypervisor and to its quota."""
    wall = after.wall - before.wall
    waits = (total - before.waited.get(thread, 0.0) for thread, total in after.waited.items())
    waited = sum(max(wait, 0.0) for wait in waits)
    stolen = 0.0
    if before.cpus and after.cpus:
        idle = after.cpus.idle - before.cpus.idle
        all_stolen = after.cpus.stolen - before.cpus.stolen
        stolen = max(all_stolen - after.cpus.rounding, 0.0) / cpu_count
        # Threads also wait for one another, so waiting counts only as far as others have run.
        process_time = after.process_time - before.process_time
        others = cpu_count * wall - idle - all_stolen - process_time
        if idle:
            others -= after.cpus.rounding
        waited = min(waited, max(others, 0.0))
    throttled = after.throttled - before.throttled
    evidence = (
        f"in {wall * 1e3:.0f} ms, {waited * 1e3:.0f} went to other processes, "
        f"{stolen * 1e3:.0f} to a hypervisor and {throttled * 1e3:.0f} to the CPU quota"
    )
    return Disturbance(max(waited, stolen, throttled) / wall, evidence)


def queue_disturbance(intervals: list[float]) -> Disturbance:
    """Returns the fraction of a queue of equal kernels that was lost in gaps.

    A change of clock speed makes no kernel take twice as long, so it does not count.
    """
    usual = statistics.quantiles(intervals, n=4)[0]
    gaps = [interval - usual for interval in intervals if interval > 2 * usual + _MIN_GAP]
    evidence = (
        f"{len(intervals)} kernels of {usual * 1e6:.0f} µs had {len(gaps)} gaps, "
        f"of {sum(gaps) * 1e3:.1f} ms"
    )
    return Disturbance(sum(gaps) / max(sum(intervals), 1e-9), evidence)


def predict_disturbance(threads: int) -> Disturbance:
    """Returns what a timing on `threads` threads would lose now, from a brief look at the host."""
    cpus = allowed_cpus()
    num_threads = min(threads, len(cpus))
    quota = cgroups.cpu_quota()
    throttled = 1 - quota / num_threads if quota else 0.0
    if throttled > MAX_LOST_FRACTION:
        return Disturbance(throttled, f"the CPU quota is {quota:g} for {num_threads} threads")
    max_idle = 0.0
    for _ in range(_IDLE_SAMPLES):
        max_idle = max(max_idle, _idle_cores(cpus))
        if max_idle > num_threads - 0.5:
            return Disturbance(0.0, "enough cores are idle")
    lost = min(num_threads - max_idle, 1.0)
    return Disturbance(lost, f"{max_idle:.1f} cores are idle for {num_threads} threads")


def seconds_starved(pid: int) -> float:
    """Returns a running total of how long a child's main thread was kept from running."""
    waited = _waited_by_thread(str(pid)).get(str(pid), 0.0)
    return max(waited, cgroups.throttled_seconds(cgroups.folders("cpu")) / len(allowed_cpus()))


def _idle_cores(cpus: set[int]) -> float:
    """Returns how many of the CPUs are idle over a short sleep, or all if that is unknown."""
    start = time.perf_counter()
    before = _cpu_times(cpus)
    time.sleep(_IDLE_SAMPLE_SECONDS)
    after = _cpu_times(cpus)
    if before is None or after is None:
        return len(cpus)
    return (after.idle - before.idle) / (time.perf_counter() - start)


def _cpu_times(cpus: set[int]) -> CpuTimes | None:
    """Returns the CPUs' totals from /proc/stat, or None if the system does not keep them."""
    lines = dict(re.findall(r"^cpu(\d*) +(.*)$", _read_proc("stat"), re.MULTILINE))
    names = set(map(str, cpus))
    if lines.keys() == {"", *names}:
        names = {""}  # the line for the whole machine is rounded only once
    if not names <= lines.keys():
        return None
    idle = 0
    stolen = 0
    for name in names:
        _user, _nice, _system, sleeping, iowait, _irq, _softirq, steal = lines[name].split()[:8]
        idle += int(sleeping) + int(iowait)
        stolen += int(steal)
    if not idle:  # some sandboxes give only zeros
        return None
    return CpuTimes(idle * _TICK, stolen * _TICK, math.sqrt(len(names)) * _TICK)


def _waited_by_thread(process: str) -> dict[str, float]:
    """Returns each thread's seconds in the run queue, less what waking it takes."""
    waited = {}
    for folder in Path(cgroups.ROOT, "proc", process, "task").glob("*"):
        thread = folder.name
        schedstat = _read_proc(f"{process}/task/{thread}/schedstat")
        with suppress(ValueError):  # the thread has ended, or the kernel keeps no statistics
            _running, waiting_ns, timeslices = map(int, schedstat.split())
            waited[thread] = waiting_ns / 1e9 - timeslices * _WAKE_SECONDS
    return waited


def _read_proc(name: str) -> str:
    try:
        return Path(cgroups.ROOT, "proc", name).read_text()
    except OSError:
        return ""
