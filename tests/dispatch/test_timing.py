import gc
import weakref
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from tests.support.described import H100
from tests.support.kernels import CPU
from turnout.dispatch import timing
from turnout.dispatch.op import Cost
from turnout.dispatch.timing import ROUNDS, Ceilings, alternate, timer
from turnout.platforms.device import Device
from turnout.platforms.presets import PRESETS


class GraphDevice(Device):
    """As on a GPU, its graphs do not keep alive the tensors that they read."""

    def capture(self, run, share=None):
        return SimpleNamespace(replay=lambda: None)


def test_a_timer_keeps_what_its_graph_reads():
    table = torch.zeros(4)
    held = weakref.ref(table)
    measure = timer(GraphDevice(H100), [partial(torch.neg, table)], capturable=True)
    del table
    gc.collect()
    assert held() is not None
    assert measure() >= 0


@pytest.mark.parametrize(
    ("preemptions", "seconds", "wanted"),
    [
        ([0, 0], [4e-3], 4e3),
        ([0, 1, 1, 1], [4e-3, 1e-3], 1e3),
        (range(8), [3e-3, 2e-3, 4e-3, 5e-3], 2e3),
        ([0, 1], [1], 1e6),
    ],
)
def test_a_short_round_is_repeated_if_it_lost_its_core(monkeypatch, preemptions, seconds, wanted):
    monkeypatch.setattr(timing, "_preemptions", partial(next, iter(preemptions)))
    monkeypatch.setattr(Device, "seconds", Mock(side_effect=seconds))
    assert timing.round_timer(
        Device(PRESETS["cpu"]), [print], 1, capturable=False
    )() == pytest.approx(wanted)


def test_contenders_take_turns():
    clock = iter(range(1, 2 * ROUNDS + 1))
    first, second = alternate([partial(next, clock)] * 2)
    assert (first.median_us, second.median_us) == (ROUNDS, ROUNDS + 1)


def test_the_floor_is_the_largest_of_memory_arithmetic_and_launch():
    ceilings = Ceilings(bytes_per_second=1e12, flops_per_second=1e14, launch_us=1)
    costs = [Cost(10), Cost(5 * 10**6, 10**8), Cost(5 * 10**6, 10**9)]
    assert [ceilings.floor_us(cost) for cost in costs] == pytest.approx([1, 5, 10])


def test_a_cpu_s_ceiling_is_not_that_of_an_emulated_product(monkeypatch):
    dtypes = set()
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda matrix, other: dtypes.add(matrix.dtype))
    timing.measure_ceilings(CPU, torch.float16, rounds=1)
    assert dtypes == {torch.float32}
