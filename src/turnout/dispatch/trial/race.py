"""Times rival kernels as they will run: in a graph where there are graphs, on inputs that are not in the cache."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from turnout.dispatch.device import Device
from turnout.dispatch.kernel import Kernel
from turnout.dispatch.layout import Layout
from turnout.dispatch.op import Op
from turnout.dispatch.timing import Call, calls_within, measure_ceilings, rotating_inputs, round_timer, summarise
from turnout.dispatch.verdict import Timing

_MOST_CALLS, _ROTATED_BYTES, _FLUSHED_BYTES = 16, 128 << 20, 256 << 20
_ROUND_SECONDS, _SLOW_SECONDS = 0.005, 0.1  # a call slower than the second is timed once
_FEWEST_ROUNDS, _MOST_ROUNDS, _RACE_SECONDS = 3, 11, 0.25
_CLEAR_LEAD = 1.5  # which more rounds would not change


class Racer:
    def __init__(self, device: Device, running: Callable[[str | None], None]) -> None:
        self.device, self.running = device, running
        self._ceilings = functools.cache(functools.partial(measure_ceilings, device, rounds=_FEWEST_ROUNDS))

    def floor_us(self, op: Op[Any], spec: Any, tokens: int) -> float:
        return self._ceilings(spec.dtype).floor_us(op.cost(spec, tokens))

    def race(self, kernels: Sequence[Kernel], spec: Any, tokens: int) -> dict[str, Timing]:
        op = kernels[0].op
        floor_us = self.floor_us(op, spec, tokens)
        inputs: dict[Layout | None, list[tuple[Any, ...]]] = {}
        timers, times = {}, {}
        for kernel in kernels:
            self.running(kernel.provider if kernel.layout else None)
            if kernel.layout not in inputs:
                inputs[kernel.layout] = rotating_inputs(
                    kernel.layout, op, spec, tokens, self.device, _ROTATED_BYTES, _MOST_CALLS
                )
            self.running(kernel.provider)
            function = kernel.bind(spec, self.device)
            calls: list[Call] = [functools.partial(function, *each) for each in inputs[kernel.layout]]
            calls[0]()  # loads its code
            if (seconds := self.device.seconds(calls[-1])) > _SLOW_SECONDS:
                times[kernel.provider] = [1e6 * seconds]
            else:
                count = min(calls_within(_ROUND_SECONDS, seconds), _MOST_CALLS)
                timers[kernel.provider] = round_timer(self.device, calls, count, kernel.capturable)
                times[kernel.provider] = []
        self._take_turns(timers, times)
        return {provider: summarise(each)._replace(floor_us=floor_us) for provider, each in times.items()}

    def _take_turns(self, timers: dict[str, Callable[[], float]], times: dict[str, list[float]]) -> None:
        """So that a change of clock speed falls on all. Only a close race that costs little gets more rounds."""
        start = time.perf_counter()
        for done in range(1, _MOST_ROUNDS + 1):
            for provider, timer in timers.items():
                self.running(provider)
                if self.device.platform.asynchronous:  # this also keeps the device busy while the graph is launched
                    self._flushed.sum()
                times[provider].append(timer())
            if done >= _FEWEST_ROUNDS:
                near = _CLEAR_LEAD * min(map(statistics.median, times.values()))
                timers = {name: timer for name, timer in timers.items() if statistics.median(times[name]) < near}
                if len(timers) < 2 or time.perf_counter() - start > _RACE_SECONDS:
                    return

    @functools.cached_property
    def _flushed(self) -> torch.Tensor:
        return torch.zeros(_FLUSHED_BYTES // 4, device=self.device.torch)
