"""Graphs on the host, which hold the CPU kernels' launches and PyTorch's calls."""

import pytest
import torch

from tests.support.engines import TEXTS, greedy, small_llm
from tests.support.kernels import CPU, bind
from turnout.ops import NORM, NormSpec
from turnout.ops.cpu.program import Program
from turnout.platforms.cpu_graph import CPUGraph

WEIGHT = torch.linspace(1, 2, 40)


def norm(x):
    return bind(NORM, NormSpec(dtype=torch.float32, size=40, eps=1e-6), "numba", CPU)(x, WEIGHT)


def in_place(x):
    y = norm(x)
    y[:, :3] = 2
    y += x
    torch.add(y, 1, out=y)
    return norm(torch.nn.functional.relu(y.mul_(x), inplace=True))


RECORDED = {
    "launches": lambda x: norm(norm(x).unflatten(1, (4, 10)).flatten(1)),
    "PyTorch between them": lambda x: norm(
        torch.cat([norm(x)[:, 20:].sin(), x.T.contiguous().T[:, :20]], dim=1)
    ),
    "changes in place": in_place,
    "results that outlive others": lambda x: sum([norm(x + step) * step for step in range(5)]),
}
CALLED_AGAIN = {
    "a value": lambda x: norm(x) * x[0, 0].item(),
    "a branch": lambda x: norm(x) if x[0, 0] > 0 else -x,
    "NumPy": lambda x: norm(torch.from_numpy(norm(x).numpy() + 1)),
    "a view that a value places": lambda x: norm(x) * x[(x[0, 0] > 0).int()],
    "a size that values decide": lambda x: norm(x) * x[x > 0].sum(),
    "several results": lambda x: norm(norm(x).sort().values),
}


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("name", RECORDED | CALLED_AGAIN)
def test_a_replay_computes_from_what_its_inputs_hold_now(name, shared):
    function = (RECORDED | CALLED_AGAIN)[name]
    x = torch.randn(3, 40)
    results = []
    graph = CPU.capture(
        lambda: results.append(function(x)), CPU.capture(lambda: function(x)) if shared else None
    )
    assert len(results) == (not shared)
    for sign in (1, -1, 1):
        x.normal_()[0, 0] = sign
        graph.replay()
        assert torch.equal(results[-1], function(x))
    assert (len(results) == 1) == (name in RECORDED)


@pytest.mark.exhaustive
def test_compiled_code_runs_at_each_replay():
    compiled = torch.compile(lambda x: x.sin() + 1)
    x = torch.randn(3, 40)
    results = []
    for _ in range(2):  # the second time, nothing is traced
        graph = CPU.capture(lambda: results.append(norm(compiled(x))))
        x.normal_()
        graph.replay()
        torch.testing.assert_close(results[-1], norm(x.sin() + 1))


def test_layers_compute_in_the_same_memory():
    x = torch.randn(3, 40)
    addresses = set()

    def layers():
        y = x
        for _ in range(20):
            y = norm(y) + 1
            with torch._C.DisableTorchFunction():
                addresses.add(y.data_ptr())

    CPU.capture(layers, CPU.capture(layers)).replay()
    assert 1 < len(addresses) <= 3


def test_a_recording_that_fails_leaves_launches_working():
    x = torch.randn(3, 40)
    expected = norm(x)
    with pytest.raises(ValueError, match="x must be"):
        CPU.capture(lambda: norm(norm(x)[:, 1:]))
    assert torch.equal(norm(x), expected)


@pytest.mark.parametrize("family", ["llama", "qwen3_vl", "gpt_oss", "qwen3_5_moe_text"])
def test_the_layers_of_a_decode_step_are_one_program(tiny, family, monkeypatch):
    replay = CPUGraph.replay
    seen = []
    monkeypatch.setattr(
        CPUGraph, "replay", lambda graph: replay(graph) or seen.append(graph._recorder)
    )
    actual, expected = (
        small_llm(tiny(family), device="cpu", enforce_eager=eager).generate(TEXTS, greedy())
        for eager in (False, True)
    )
    assert [output.outputs for output in actual] == [output.outputs for output in expected]
    assert seen
    assert all(
        recording.complete and sum(isinstance(step, Program) for step in recording.steps) == 1
        for recording in seen
    )


def test_code_that_follows_a_launch_not_yet_run_reads_zeros():
    x = torch.randn(3, 40)
    seen = []

    def step():
        x.new_empty(3, 40).fill_(torch.nan)  # the next result is lent this memory
        seen.append(norm(x).clone())

    CPUGraph(step)
    assert torch.equal(seen[0], torch.zeros(3, 40))


def test_it_reads_zeros_after_the_recording_has_proved_incomplete_too():
    x = torch.randn(3, 40)
    seen = []

    def step():
        x.numpy()  # as Triton's interpreter does
        seen.append(norm(x).clone())

    torch.use_deterministic_algorithms(True)  # which fills new memory with NaN
    try:
        CPUGraph(step)
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(seen[0], torch.zeros(3, 40))


@pytest.mark.parametrize(
    "unfilled",
    [
        lambda x: torch.empty(3, 40),
        torch.empty_like,
        lambda x: torch.empty_strided((3, 40), (1, 3)),
        lambda x: x.new_empty(3, 40),
        lambda x: x.new_empty_strided((3, 40), (1, 3)),
    ],
)
def test_a_replay_does_not_make_unfilled_tensors_again(unfilled):
    x = torch.randn(3, 40)
    seen = []
    graph = CPUGraph(lambda: seen.append(unfilled(x)))
    assert graph._recorder.steps == []
    assert torch.equal(seen[0], torch.zeros(3, 40))
