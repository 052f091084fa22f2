"""Times rival kernels as they will run: in a graph where there are graphs, on inputs that are not in the cache."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from turnout.dispatch.disturbance import Disturbance, Monitor
from turnout.dispatch.kernel import Kernel
from turnout.dispatch.layout import Layout
from turnout.dispatch.op import Op
from turnout.dispatch.timing import (
    Call,
    Ceilings,
    calls_within,
    measure_ceilings,
    rotating_inputs,
    round_timer,
    summarise,
    undisturbed_seconds,
)
from turnout.dispatch.verdict import Timing
from turnout.platforms.device import Device

_MAX_CALLS, _ROTATED_BYTES, _FLUSHED_BYTES = 16, 128 << 20, 256 << 20
_ROUND_SECONDS, _SLOW_SECONDS = 0.005, 0.1  # a call slower than the second is timed once
_FEWEST_ROUNDS, _MAX_ROUNDS, _RACE_SECONDS = 3, 11, 0.25
_CLEAR_LEAD = 1.5  # which more rounds would not change


class Disturbed(Exception):
    """Other work took too much of the device for the times to mean anything."""

    def __init__(self, disturbance: Disturbance) -> None:
        self.disturbance = disturbance


class Racer:
    def __init__(
        self, device: Device, running: Callable[[str | None], None], most_lost: float
    ) -> None:
        self.device = device
        self.running = running
        self._most_lost = most_lost
        self._monitor = Monitor(device)
        self._ceilings: dict[torch.dtype, Ceilings] = {}

    def floor_us(self, op: Op[Any], spec: Any, tokens: int) -> float:
        """Returns the least time that the device's ceilings allow, or raises Disturbed."""
        if spec.dtype not in self._ceilings:
            measure = functools.partial(measure_ceilings, self.device, spec.dtype, _FEWEST_ROUNDS)
            ceilings, disturbance = self._monitor.watch(measure)
            self._require_quiet(disturbance)
            self._ceilings[spec.dtype] = ceilings
        return self._ceilings[spec.dtype].floor_us(op.cost(spec, tokens))

    def race(
        self, kernels: Sequence[Kernel], spec: Any, tokens: int
    ) -> tuple[dict[str, Timing], Disturbance]:
        """Returns each provider's timing and the slight disturbance that they met, or raises Disturbed."""
        floor_us = self.floor_us(kernels[0].op, spec, tokens)
        inputs: dict[Layout | None, list[tuple[Any, ...]]] = {}
        timers = {}
        times: dict[str, list[float]] = {}
        disturbances = []
        for kernel in kernels:
            calls = self._calls(kernel, spec, tokens, inputs)
            seconds = self.device.seconds(calls[0])  # loads its code
            if seconds > _SLOW_SECONDS:  # the next call may be its only timing
                seconds, disturbance = self._monitor.watch(
                    functools.partial(self.device.seconds, calls[-1])
                )
                if seconds > _SLOW_SECONDS:
                    disturbances.append(self._require_quiet(disturbance))
                    times[kernel.provider] = [1e6 * seconds]
                    continue
            else:
                seconds = undisturbed_seconds(self.device, calls[-1])
            count = min(calls_within(_ROUND_SECONDS, seconds), _MAX_CALLS)
            timers[kernel.provider] = round_timer(self.device, calls, count, kernel.capturable)
            times[kernel.provider] = []
        if timers:
            _, disturbance = self._monitor.watch(functools.partial(self._take_turns, timers, times))
            disturbances.append(self._require_quiet(disturbance))

        timings = {provider: summarise(rounds) for provider, rounds in times.items()}
        # The ceilings are only the best that was seen, and a kernel that beats them has raised them.
        floor_us = min(floor_us, *(timing.median_us for timing in timings.values()))
        timings = {
            provider: timing._replace(floor_us=floor_us) for provider, timing in timings.items()
        }
        return timings, max(disturbances)

    def _calls(
        self,
        kernel: Kernel,
        spec: Any,
        tokens: int,
        inputs: dict[Layout | None, list[tuple[Any, ...]]],
    ) -> list[Call]:
        """Returns the kernel's call on each sample. Rivals of one layout share the samples in `inputs`."""
        self.running(kernel.provider if kernel.layout else None)
        if kernel.layout not in inputs:
            inputs[kernel.layout] = rotating_inputs(
                kernel.layout, kernel.op, spec, tokens, self.device, _ROTATED_BYTES, _MAX_CALLS
            )
        self.running(kernel.provider)
        function = kernel.bind(spec, self.device)
        return [functools.partial(function, *arguments) for arguments in inputs[kernel.layout]]

    def _require_quiet(self, disturbance: Disturbance) -> Disturbance:
        if disturbance.lost > self._most_lost:
            raise Disturbed(disturbance)
        return disturbance

    def _take_turns(
        self, timers: dict[str, Callable[[], float]], times: dict[str, list[float]]
    ) -> None:
        """So that a change of clock speed falls on all. Only a close race that costs little gets more rounds."""
        start = time.perf_counter()
        for done in range(1, _MAX_ROUNDS + 1):
            for provider, timer in timers.items():
                self.running(provider)
                if (
                    self.device.platform.asynchronous
                ):  # this also keeps the device busy while the graph is launched
                    self._flushed.sum()
                times[provider].append(timer())
            if done >= _FEWEST_ROUNDS:
                near = _CLEAR_LEAD * min(map(statistics.median, times.values()))
                timers = {
                    name: timer
                    for name, timer in timers.items()
                    if statistics.median(times[name]) < near
                }
                if len(timers) < 2 or time.perf_counter() - start > _RACE_SECONDS:
                    return

    @functools.cached_property
    def _flushed(self) -> torch.Tensor:
        return torch.zeros(_FLUSHED_BYTES // 4, device=self.device.torch)
