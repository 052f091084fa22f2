"""Benchmarks rival kernels as they will run: in CUDA graphs, on inputs that are not cached."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from turnout.dispatch.disturbance import Disturbance, Monitor
from turnout.dispatch.kernel import Kernel
from turnout.dispatch.layout import Layout
from turnout.dispatch.op import Op
from turnout.dispatch.timing import (
    Call,
    Ceilings,
    Timer,
    calls_within,
    make_timer,
    measure_ceilings,
    rotating_inputs,
    round_robin,
    unpreempted_seconds,
)
from turnout.dispatch.verdict import Timing
from turnout.platforms.device import Device

_MAX_CALLS_PER_ROUND = 16
_ROTATED_BYTES = 128 << 20  # that a kernel's inputs touch between them
_FLUSH_BYTES = 256 << 20  # read before each round, to flush a GPU's L2 cache
_ROUND_SECONDS = 0.005
_SLOW_CALL_SECONDS = 0.1  # a slower call is timed only once
_MIN_ROUNDS = 3
_MAX_ROUNDS = 11
_MAX_SECONDS = 0.25  # after which no more rounds than the minimum are run
_CLEAR_LEAD = 1.5  # a ratio of times that more rounds would not overturn
# On a GPU, a reference that is this many times slower than a rival gets shorter rounds.
_SHORT_ROUND_LEAD = 4
_SHORT_ROUND_SECONDS = 0.001
# One that is this many times slower, and would be timed outside a graph anyway, is timed only once.
_SINGLE_TIMING_LEAD = 20

_InputsByLayout = dict[Layout | None, list[tuple[Any, ...]]]


class _WarmCall(NamedTuple):
    seconds: float
    disturbance: Disturbance = Disturbance()
    is_only_timing: bool = False  # the call is too slow to repeat


class DisturbedError(Exception):
    """Other work took too much of the device for the timings to mean anything."""

    def __init__(self, disturbance: Disturbance) -> None:
        self.disturbance = disturbance


class KernelBenchmark:
    """Times kernels side by side on one device.

    `on_running` gets the name of a provider before its code runs, or None before the trial's own
    code does, so that a crash or a hang can be blamed on the right one.
    """

    def __init__(
        self, device: Device, on_running: Callable[[str | None], None], max_lost_fraction: float
    ) -> None:
        self._device = device
        self._on_running = on_running
        self._max_lost_fraction = max_lost_fraction
        self._monitor = Monitor(device)
        self._ceilings: dict[torch.dtype, Ceilings] = {}
        self._loaded_references: set[tuple[Op[Any], Any]] = set()  # each as its op and a spec

    def floor_us(self, op: Op[Any], spec: Any, tokens: int) -> float:
        """Returns the shortest time that the roofline allows, or raises DisturbedError."""
        if spec.dtype not in self._ceilings:
            measure = functools.partial(measure_ceilings, self._device, spec.dtype, _MIN_ROUNDS)
            ceilings, disturbance = self._monitor.watch(measure)
            self._require_quiet(disturbance)
            self._ceilings[spec.dtype] = ceilings
        return self._ceilings[spec.dtype].floor_us(op.cost(spec, tokens))

    def run(
        self, kernels: Sequence[Kernel], spec: Any, tokens: int
    ) -> tuple[dict[str, Timing], Disturbance]:
        """Returns each provider's timing and the worst disturbance, or raises DisturbedError."""
        floor_us = self.floor_us(kernels[0].op, spec, tokens)
        inputs: _InputsByLayout = {}
        timers: dict[str, Timer] = {}
        timings: dict[str, Timing] = {}
        disturbances = []
        best_seconds = math.inf
        for kernel in kernels:
            calls = self._make_calls(kernel, spec, tokens, inputs)
            # A GPU's references come last, and would otherwise take most of the time.
            is_gpu_reference = kernel.is_reference and self._device.platform.asynchronous
            rival_seconds = best_seconds if is_gpu_reference else math.inf
            if is_gpu_reference and not kernel.capturable:
                warm_call = self._time_eager_reference(kernel.op, spec, calls, rival_seconds)
            else:
                warm_call = self._time_warm_call(calls, _SLOW_CALL_SECONDS)
            best_seconds = min(best_seconds, warm_call.seconds)

            if warm_call.is_only_timing:
                self._require_quiet(warm_call.disturbance)
                disturbances.append(warm_call.disturbance)
                timings[kernel.provider] = Timing(1e6 * warm_call.seconds, spread=0.0)
            else:
                is_far_behind = warm_call.seconds > _SHORT_ROUND_LEAD * rival_seconds
                round_seconds = _SHORT_ROUND_SECONDS if is_far_behind else _ROUND_SECONDS
                num_calls = calls_within(round_seconds, warm_call.seconds)
                timers[kernel.provider] = self._make_timer(kernel, calls, num_calls)

        if timers:
            run_rounds = functools.partial(self._run_rounds, timers, dict(timings))
            timings_of_rounds, disturbance = self._monitor.watch(run_rounds)
            self._require_quiet(disturbance)
            disturbances.append(disturbance)
            timings |= timings_of_rounds

        # The ceilings are only the best that was seen, so a kernel that beats them raises them.
        floor_us = min(floor_us, *(timing.median_us for timing in timings.values()))
        for provider, timing in timings.items():
            timings[provider] = timing._replace(floor_us=floor_us)
        return timings, max(disturbances)

    def _make_calls(
        self, kernel: Kernel, spec: Any, tokens: int, inputs: _InputsByLayout
    ) -> list[Call]:
        """Returns the kernel's call on each sample. Kernels of one layout use the same `inputs`."""
        self._on_running(kernel.provider if kernel.layout else None)
        if kernel.layout not in inputs:
            inputs[kernel.layout] = rotating_inputs(
                kernel.layout,
                kernel.op,
                spec,
                tokens,
                self._device,
                total_bytes=_ROTATED_BYTES,
                max_inputs=_MAX_CALLS_PER_ROUND,
            )
        self._on_running(kernel.provider)
        function = kernel.bind(spec, self._device)
        return [functools.partial(function, *arguments) for arguments in inputs[kernel.layout]]

    def _time_warm_call(self, calls: list[Call], slow_seconds: float) -> _WarmCall:
        """Makes one call to load the kernel's code, and times the next."""
        cold_seconds = self._device.seconds(calls[0])
        if cold_seconds <= slow_seconds:
            return _WarmCall(unpreempted_seconds(self._device, calls[-1]))
        return self._time_watched_call(calls[-1], slow_seconds)

    def _time_eager_reference(
        self, op: Op[Any], spec: Any, calls: list[Call], rival_seconds: float
    ) -> _WarmCall:
        """Times a call of a reference that no graph can hold. Its code is loaded once a spec."""
        slow_seconds = min(_SINGLE_TIMING_LEAD * rival_seconds, _SLOW_CALL_SECONDS)
        if (op, spec) in self._loaded_references:
            return self._time_watched_call(calls[-1], slow_seconds)
        self._loaded_references.add((op, spec))
        return self._time_warm_call(calls, slow_seconds)

    def _time_watched_call(self, call: Call, slow_seconds: float) -> _WarmCall:
        """Times a call, which is the kernel's only timing if it takes over `slow_seconds`."""
        seconds, disturbance = self._monitor.watch(lambda: self._device.seconds(call))
        return _WarmCall(seconds, disturbance, is_only_timing=seconds > slow_seconds)

    def _make_timer(self, kernel: Kernel, calls: list[Call], num_calls: int) -> Timer:
        num_calls = min(num_calls, _MAX_CALLS_PER_ROUND)
        timer = make_timer(self._device, calls, num_calls, kernel.capturable)

        def time_with_cold_cache() -> float:
            self._on_running(kernel.provider)
            if self._device.platform.asynchronous:
                self._flush_buffer.sum()  # also keeps the device busy while the graph is launched
            return timer()

        return time_with_cold_cache

    def _run_rounds(
        self, timers: dict[str, Timer], slow_timings: dict[str, Timing]
    ) -> dict[str, Timing]:
        """Runs the timers in turn. Only close rivals that cost little get more than the minimum."""
        start = time.perf_counter()
        slow_times = [timing.median_us for timing in slow_timings.values()]

        def close_rivals(active: list[str], samples: Mapping[str, list[float]]) -> list[str]:
            if len(samples[active[0]]) < _MIN_ROUNDS:
                return active
            medians = {provider: statistics.median(times) for provider, times in samples.items()}
            limit = _CLEAR_LEAD * min([*medians.values(), *slow_times])
            close = [provider for provider in active if medians[provider] < limit]
            if len(close) < 2 or time.perf_counter() - start > _MAX_SECONDS:
                return []
            return close

        return round_robin(timers, _MAX_ROUNDS, select_next=close_rivals)

    def _require_quiet(self, disturbance: Disturbance) -> None:
        if disturbance.lost > self._max_lost_fraction:
            raise DisturbedError(disturbance)

    @functools.cached_property
    def _flush_buffer(self) -> torch.Tensor:
        return torch.zeros(_FLUSH_BYTES // 4, device=self._device.torch)
