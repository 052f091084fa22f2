"""Times calls as the engine would make them, and measures the limits that a device sets."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from turnout.dispatch.layout import Layout, sample_in
from turnout.dispatch.op import Cost, Op
from turnout.dispatch.trial.guards import copied
from turnout.dispatch.verdict import Timing
from turnout.platforms.backends import AVX512_BF16
from turnout.platforms.device import Device
from turnout.platforms.torch_calls import tensors

ROUNDS = 9
_LONGEST_ROUND = 0.05  # seconds; a slower call is long enough to time in smaller numbers
_MAX_ATTEMPTS = 4
_MAX_MEMORY = 2 << 30  # for one kernel's inputs
Call = Callable[[], object]


class Ceilings(NamedTuple):
    bytes_per_second: float
    flops_per_second: float
    launch_us: float

    def floor_us(self, cost: Cost) -> float:
        return max(
            1e6 * cost.bytes / self.bytes_per_second,
            1e6 * cost.flops / self.flops_per_second,
            self.launch_us,
        )


def timer(device: Device, calls: Sequence[Call], capturable: bool) -> Callable[[], float]:
    """A `round_timer` that is warm, of as many of the calls as a round has time for."""
    calls[0]()  # compiles
    count = min(calls_within(_LONGEST_ROUND, device.seconds(calls[0])), len(calls))
    measure = round_timer(device, calls[:count], count, capturable)
    measure()
    return measure


def round_timer(
    device: Device, calls: Sequence[Call], count: int, capturable: bool
) -> Callable[[], float]:
    """A function that makes the next `count` calls, as one graph if it can, and returns the microseconds of each."""
    # On the host, calls so long that a round has no time for them all take no less in a graph.
    in_graph = (
        capturable
        and device.platform.graphs
        and (device.platform.asynchronous or count >= len(calls))
    )
    turns = itertools.cycle(calls)

    def run() -> None:
        for call in itertools.islice(turns, count):
            call()

    replay: Call = run
    if in_graph:
        count = min(count, len(calls))  # a repeat would find its inputs in the cache
        replay = device.capture(run).replay
        replay()

    def microseconds(
        held: object = calls,
    ) -> float:  # a graph does not keep alive the tensors that it reads
        return undisturbed_seconds(device, replay) * 1e6 / count

    return microseconds


def undisturbed_seconds(device: Device, run: Call) -> float:
    """Seconds. On a CPU, a short run is repeated if it lost a core meanwhile: that would outweigh all else."""
    times = []
    for _ in range(_MAX_ATTEMPTS if device.platform.kind == "cpu" else 1):
        before = _preemptions()
        times.append(device.seconds(run))
        if _preemptions() == before or sum(times) > _LONGEST_ROUND:
            break
    return min(times)


def _preemptions() -> int:
    """Of all this process's threads."""
    try:
        import resource
    except ImportError:  # Windows
        return 0
    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw


def calls_within(seconds: float, each: float) -> int:
    return max(int(seconds / max(each, 1e-9)), 1)


def alternate(timers: Sequence[Callable[[], float]], rounds: int = ROUNDS) -> list[Timing]:
    """The contenders take turns, so that a change of clock speed or load falls on all of them."""
    return list(
        map(summarise, zip(*([each() for each in timers] for _ in range(rounds)), strict=True))
    )


def summarise(times: Sequence[float]) -> Timing:
    low, median, high = (
        statistics.quantiles(times, n=4, method="inclusive") if times[1:] else [times[0]] * 3
    )
    return Timing(median, (high - low) / median)


def rotating_inputs(
    layout: Layout | None,
    op: Op[Any],
    spec: Any,
    tokens: int,
    device: Device,
    touched: int,
    most: int,
) -> list[tuple[Any, ...]]:
    """Samples that between them touch that many bytes. Every layout gets the same: experts' time depends on routing."""
    torch.manual_seed(0)
    inputs = [sample_in(layout, op, spec, tokens, device)]
    size = sum(each.nbytes for each in tensors(inputs))
    count = min(touched // op.cost(spec, tokens).bytes + 2, most, _MAX_MEMORY // size)
    if (
        device.torch.type == "cpu"
    ):  # where drawing them, or even filling so many, takes longer than the timing
        return [
            *inputs,
            *(copied(inputs[0]) for _ in range(min(count - 1, max(touched // size - 1, 1)))),
        ]
    return [*inputs, *(sample_in(layout, op, spec, tokens, device) for _ in range(count - 1))]


def measure_ceilings(device: Device, dtype: torch.dtype, rounds: int = ROUNDS) -> Ceilings:
    """From a large copy, a large matrix product and a kernel with next to nothing to do."""
    side, values = (8192, 1 << 27) if device.platform.asynchronous else (1024, 1 << 25)
    if device.platform.kind == "cpu" and not (
        dtype == torch.bfloat16 and device.platform.details.endswith(AVX512_BF16)
    ):
        dtype = torch.float32  # which kernels widen to, where PyTorch would emulate 16 bits
    source, target = torch.ones(2, values, device=device.torch)
    matrix, cell = torch.randn(side, side, dtype=dtype, device=device.torch), source[:1]

    def microseconds(call: Call, count: int) -> float:
        return alternate([timer(device, [call] * count, capturable=True)], rounds)[0].median_us

    return Ceilings(
        bytes_per_second=2e6
        * source.nbytes
        / microseconds(lambda: torch.neg(source, out=target), 4),
        flops_per_second=2e6 * side**3 / microseconds(lambda: matrix @ matrix, 2),
        launch_us=microseconds(cell.zero_, 200),
    )
