"""Timers, taking turns, and the roofline."""

import gc
import itertools
import resource
import weakref
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from tests.support.described import H100
from tests.support.kernels import CPU
from turnout.dispatch.op import Cost
from turnout.dispatch.timing import (
    ROUNDS,
    Ceilings,
    make_timer,
    make_warm_timer,
    measure_ceilings,
    round_robin,
)
from turnout.platforms.device import Device
from turnout.platforms.presets import PRESETS


class GraphDevice(Device):
    """A device whose graphs, like a GPU's, do not keep alive the tensors that they read."""

    def capture(self, run, share=None):
        return SimpleNamespace(replay=lambda: None)


def test_a_timer_keeps_what_its_graph_reads():
    table = torch.zeros(4)
    reference = weakref.ref(table)
    timer = make_warm_timer(GraphDevice(H100), [partial(torch.neg, table)], capturable=True)
    del table
    gc.collect()
    assert reference() is not None
    assert timer() >= 0


@pytest.mark.parametrize(
    ("preemptions", "seconds", "expected_us"),
    [
        ([0, 0], [4e-3], 4e3),
        ([0, 1, 1, 1], [4e-3, 1e-3], 1e3),
        (range(8), [3e-3, 2e-3, 4e-3, 5e-3], 2e3),
        ([0, 1], [1], 1e6),
    ],
)
def test_a_short_round_is_repeated_if_it_was_preempted(
    monkeypatch, preemptions, seconds, expected_us
):
    usages = [SimpleNamespace(ru_nivcsw=count) for count in preemptions]
    monkeypatch.setattr(resource, "getrusage", Mock(side_effect=usages))
    monkeypatch.setattr(Device, "seconds", Mock(side_effect=seconds))
    timer = make_timer(Device(PRESETS["cpu"]), [print], num_calls=1, capturable=False)
    assert timer() == pytest.approx(expected_us)


def test_timers_take_turns():
    tick = partial(next, itertools.count(1))
    timings = round_robin({"first": tick, "second": tick})
    assert timings["first"].median_us == ROUNDS
    assert timings["second"].median_us == ROUNDS + 1


def test_a_timer_that_is_dropped_keeps_its_timing_and_runs_no_more():
    timers = {"fast": Mock(return_value=1.0), "slow": Mock(return_value=9.0)}

    def only_fast_for_three_rounds(active, samples):
        return ["fast"] if len(samples["fast"]) < 3 else []

    timings = round_robin(timers, select_next=only_fast_for_three_rounds)
    assert timers["fast"].call_count == 3
    assert timers["slow"].call_count == 1
    assert timings["slow"].median_us == 9


def test_the_floor_is_the_largest_of_memory_arithmetic_and_launch():
    ceilings = Ceilings(bytes_per_second=1e12, flops_per_second=1e14, launch_us=1)
    costs = [Cost(10), Cost(5 * 10**6, 10**8), Cost(5 * 10**6, 10**9)]
    assert [ceilings.floor_us(cost) for cost in costs] == pytest.approx([1, 5, 10])


def test_a_cpu_s_ceiling_is_not_that_of_an_emulated_product(monkeypatch):
    dtypes = set()
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda matrix, other: dtypes.add(matrix.dtype))
    measure_ceilings(CPU, torch.float16, rounds=1)
    assert dtypes == {torch.float32}
