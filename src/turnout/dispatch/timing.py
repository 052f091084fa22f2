"""Times calls as the engine would make them, and measures the limits that a device sets."""

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from turnout.dispatch.device import Device
from turnout.dispatch.op import Cost

ROUNDS = 9
_LONGEST_ROUND = 0.05  # seconds; a slower call is long enough to time in smaller numbers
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
    """A function that makes the calls, as one graph if it can, and returns the microseconds that each took."""
    calls[0]()  # compiles
    calls = calls[: max(int(_LONGEST_ROUND / max(device.seconds(calls[0]), 1e-9)), 1)]

    def run() -> None:
        for call in calls:
            call()

    replay = device.capture(run).replay if capturable and device.platform.graphs else run
    replay()
    # This must hold on to `calls`: a graph does not keep alive the tensors that it reads.
    return lambda: device.seconds(replay) * 1e6 / len(calls)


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

    def microseconds(call: Call, count: int) -> float:
        return alternate([timer(device, [call] * count, capturable=True)])[0].median_us

    return Ceilings(
        bytes_per_second=2e6 * source.nbytes / microseconds(lambda: torch.neg(source, out=target), 4),
        flops_per_second=2e6 * side**3 / microseconds(lambda: matrix @ matrix, 2),
        launch_us=microseconds(cell.zero_, 200),
    )
