"""Times calls as the engine would make them, and measures a device's roofline."""

import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from turnout.dispatch.layout import Layout, sample_arguments
from turnout.dispatch.op import Cost, Op
from turnout.dispatch.trial.guards import copy_arguments
from turnout.dispatch.verdict import Timing
from turnout.platforms.backends import AVX512_BF16
from turnout.platforms.cpu_graph import find_tensors
from turnout.platforms.device import Device

ROUNDS = 9
_MAX_ROUND_SECONDS = 0.05  # slow calls are long enough to time in smaller numbers
_MAX_ATTEMPTS = 4  # at a round that is not preempted
_MAX_INPUT_BYTES = 2 << 30  # for all of one kernel's inputs

Call = Callable[[], object]
# Runs one round of calls, and returns the microseconds for each call.
Timer = Callable[[], float]
# Takes the names that ran in the last round and all samples so far. Returns the names to run next.
SelectNext = Callable[[list[str], Mapping[str, list[float]]], list[str]]


class Ceilings(NamedTuple):
    """A device's measured roofline: its bandwidth, its arithmetic and its launch latency."""

    bytes_per_second: float
    flops_per_second: float
    launch_us: float

    def floor_us(self, cost: Cost) -> float:
        """Returns the shortest time in which any kernel could do this work."""
        memory_us = 1e6 * cost.bytes / self.bytes_per_second
        compute_us = 1e6 * cost.flops / self.flops_per_second
        return max(memory_us, compute_us, self.launch_us)


def round_robin(
    timers: Mapping[str, Timer], rounds: int = ROUNDS, select_next: SelectNext | None = None
) -> dict[str, Timing]:
    """Runs the timers in turn for a number of rounds, and returns the timing of each.

    Taking turns lets a change of clock speed or load fall on all of them. After each round,
    `select_next` may drop timers, or stop early by dropping them all.
    """
    samples: dict[str, list[float]] = {name: [] for name in timers}
    active = list(timers)
    for _ in range(rounds):
        for name in active:
            samples[name].append(timers[name]())
        if select_next:
            active = select_next(active, samples)
        if not active:
            break
    return {name: summarise(times) for name, times in samples.items()}


def summarise(times: Sequence[float]) -> Timing:
    """Returns the median of some times, and their interquartile range as a fraction of it."""
    if len(times) == 1:
        return Timing(times[0], spread=0.0)
    low, median, high = statistics.quantiles(times, n=4, method="inclusive")
    return Timing(median, spread=(high - low) / median)


def make_warm_timer(device: Device, calls: Sequence[Call], capturable: bool) -> Timer:
    """Returns a warmed-up timer of as many of the calls as fit in a round."""
    calls[0]()  # compiles
    num_calls = min(calls_within(_MAX_ROUND_SECONDS, device.seconds(calls[0])), len(calls))
    timer = make_timer(device, calls[:num_calls], num_calls, capturable)
    timer()
    return timer


def make_timer(device: Device, calls: Sequence[Call], num_calls: int, capturable: bool) -> Timer:
    """Returns a timer that makes the next `num_calls` of the calls, in a CUDA graph if it can."""
    platform = device.platform
    # On the host, calls that are too long to fit in one round gain nothing from a graph.
    worth_a_graph = platform.asynchronous or num_calls >= len(calls)
    in_graph = capturable and platform.graphs and worth_a_graph
    if in_graph:
        num_calls = min(num_calls, len(calls))  # a repeat would find its inputs in the cache
    endless_calls = itertools.cycle(calls)

    def run_eagerly() -> None:
        for call in itertools.islice(endless_calls, num_calls):
            call()

    run_round: Call = run_eagerly
    if in_graph:
        run_round = device.capture(run_eagerly).replay
        run_round()

    # The default argument keeps alive the tensors that a graph reads, which the graph does not.
    def timer(keep_alive: object = calls) -> float:
        return unpreempted_seconds(device, run_round) * 1e6 / num_calls

    return timer


def unpreempted_seconds(device: Device, run: Call) -> float:
    """Returns the seconds that `run` takes.

    On a CPU, a short run is repeated if it was preempted, which would outweigh all else.
    """
    attempts = _MAX_ATTEMPTS if device.platform.kind == "cpu" else 1
    times = []
    for _ in range(attempts):
        preemptions_before = _num_preemptions()
        times.append(device.seconds(run))
        if _num_preemptions() == preemptions_before or sum(times) > _MAX_ROUND_SECONDS:
            break
    return min(times)


def calls_within(seconds: float, seconds_per_call: float) -> int:
    """Returns how many calls fit in a time, and at least one."""
    return max(int(seconds / max(seconds_per_call, 1e-9)), 1)


def rotating_inputs(
    layout: Layout | None,
    op: Op[Any],
    spec: Any,
    tokens: int,
    device: Device,
    *,
    total_bytes: int,
    max_inputs: int,
) -> list[tuple[Any, ...]]:
    """Returns sample arguments for calls that between them touch `total_bytes`, to defeat caches.

    Every layout gets the same values, because the experts' time depends on the routing.
    """
    torch.manual_seed(0)
    first = sample_arguments(layout, op, spec, tokens, device)
    input_bytes = sum(tensor.nbytes for tensor in find_tensors(first))
    num_needed = total_bytes // op.cost(spec, tokens).bytes + 2
    num_others = min(num_needed, max_inputs, _MAX_INPUT_BYTES // input_bytes) - 1
    if device.torch.type == "cpu":
        # Drawing new values, or even filling so many copies, would take longer than the timing.
        num_others = min(num_others, max(total_bytes // input_bytes - 1, 1))
        others = [copy_arguments(first) for _ in range(num_others)]
    else:
        others = [sample_arguments(layout, op, spec, tokens, device) for _ in range(num_others)]
    return [first, *others]


def measure_ceilings(device: Device, dtype: torch.dtype, rounds: int = ROUNDS) -> Ceilings:
    """Measures the roofline with a large copy, a large matrix product and a trivial kernel."""
    platform = device.platform
    matrix_size = 8192 if platform.asynchronous else 1024
    num_values = 1 << 27 if platform.asynchronous else 1 << 25
    is_native = dtype == torch.bfloat16 and platform.details.endswith(AVX512_BF16)
    if platform.kind == "cpu" and not is_native:
        dtype = torch.float32  # kernels widen to this, where PyTorch would emulate 16 bits
    source, target = torch.ones(2, num_values, device=device.torch)
    matrix = torch.randn(matrix_size, matrix_size, dtype=dtype, device=device.torch)

    def median_us(call: Call, num_calls: int) -> float:
        timer = make_warm_timer(device, [call] * num_calls, capturable=True)
        return summarise([timer() for _ in range(rounds)]).median_us

    copy_us = median_us(lambda: torch.neg(source, out=target), num_calls=4)
    product_us = median_us(lambda: matrix @ matrix, num_calls=2)
    launch_us = median_us(source[:1].zero_, num_calls=200)
    return Ceilings(
        bytes_per_second=1e6 * 2 * source.nbytes / copy_us,
        flops_per_second=1e6 * 2 * matrix_size**3 / product_us,
        launch_us=launch_us,
    )


def _num_preemptions() -> int:
    """Returns how often this process's threads have been preempted so far."""
    try:
        import resource
    except ImportError:  # Windows
        return 0
    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw
