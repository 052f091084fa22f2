"""Times calls as the engine would make them, and measures the limits that a device sets."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from turnout.dispatch.device import Device
from turnout.dispatch.op import Cost

ROUNDS = 9
# A round is long enough to hide the cost of starting it: this many calls, or as many as fit in this many seconds.
MOST_CALLS, _ROUND_SECONDS = 256, 0.02
Call = Callable[[], object]


class Timing(NamedTuple):
    median_us: float
    spread: float  # the interquartile range, as a share of the median


class Ceilings(NamedTuple):
    bytes_per_second: float
    flops_per_second: float
    launch_us: float

    def floor_us(self, cost: Cost) -> float:
        return max(1e6 * cost.bytes / self.bytes_per_second, 1e6 * cost.flops / self.flops_per_second, self.launch_us)


def timer(device: Device, calls: Sequence[Call], capturable: bool) -> Callable[[], float]:
    """A function that makes a round of the calls, as one graph if it can, and returns the microseconds that each took."""
    calls[0]()  # compiles
    count = min(int(_ROUND_SECONDS / max(device.seconds(calls[0]), 1e-9)) + 1, MOST_CALLS)
    turns = itertools.cycle(calls)

    def run() -> None:
        for call in itertools.islice(turns, count):
            call()

    replay = device.capture(run).replay if capturable and device.platform.graphs else run
    replay()
    return lambda: device.seconds(replay) * 1e6 / count


def alternate(timers: Sequence[Callable[[], float]]) -> list[Timing]:
    """The contenders take turns, so that a change of clock speed or load falls on all of them."""
    rounds = [[each() for each in timers] for _ in range(ROUNDS)]
    quartiles = (statistics.quantiles(times, n=4) for times in zip(*rounds, strict=True))
    return [Timing(median, (high - low) / median) for low, median, high in quartiles]


def measure_ceilings(device: Device, dtype: torch.dtype) -> Ceilings:
    """From a large copy, a large matrix product and a kernel with next to nothing to do."""
    side = 1024 if device.platform.kind == "cpu" else 8192
    source, target = torch.rand(2, 1 << 27, device=device.torch)
    matrix, cell = torch.randn(side, side, dtype=dtype, device=device.torch), source[:1]

    def microseconds(call: Call) -> float:
        return alternate([timer(device, [call], capturable=True)])[0].median_us

    return Ceilings(
        bytes_per_second=2e6 * source.nbytes / microseconds(lambda: torch.neg(source, out=target)),
        flops_per_second=2e6 * side**3 / microseconds(lambda: matrix @ matrix),
        launch_us=microseconds(cell.zero_),
    )
