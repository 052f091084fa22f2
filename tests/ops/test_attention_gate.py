"""Attention whose result is multiplied by the sigmoid of a gate behind each head of q."""

from dataclasses import replace

import pytest
import torch

from tests.support.kernels import DTYPES, bind, device_for, run_trial_check
from turnout.ops.attention.op import ATTENTION, AttentionSpec, sample_batch

HOPPER = pytest.param("gluon_hopper", marks=pytest.mark.gpu)
PHASES = pytest.mark.parametrize("decode", [False, True], ids=["prefill", "decode"])
SPEC = AttentionSpec(
    dtype=DTYPES[2], heads=6, kv_heads=2, head_dim=64, block_size=16, output_gate=True
)


@PHASES
@pytest.mark.parametrize("provider", ["torch", "triton", "numba"])
def test_a_gate_passes_the_trial_with_heads_that_fill_no_tile(provider, decode):
    spec = replace(SPEC, dtype=torch.float32, head_dim=22, window=200, sinks=True, decode=decode)
    kernel, _, error = run_trial_check(ATTENTION, spec, provider, tokens=5 if decode else 23)
    assert error < 1e-5
    assert kernel.implemented_spec(spec).output_gate == (provider != "torch")


@PHASES
@pytest.mark.parametrize("provider", ["reference", "torch", "triton", "numba", HOPPER])
def test_each_value_is_multiplied_by_the_sigmoid_of_its_own_gate(provider, decode):
    spec = replace(SPEC, decode=decode)
    device = device_for(provider).torch
    q, *cache, out = sample_batch(spec, [1, 1] if decode else [7, 2], [300, 9], device)
    queries, gates = q.chunk(2, dim=2)
    gates[0, 1, :2] = gates.new_tensor([-60, 60])
    bind(ATTENTION, spec, provider)(q, *cache, out)

    ungated = torch.empty_like(out)
    plain = bind(ATTENTION, replace(spec, output_gate=False), provider)
    plain(queries.contiguous(), *cache, ungated)
    torch.testing.assert_close(out.float(), ungated * gates.float().sigmoid(), rtol=2e-3, atol=1e-6)


@pytest.mark.parametrize("provider", ["reference", "torch", "triton", "numba", HOPPER])
def test_a_gated_prefill_leaves_the_decodes_rows_alone(provider):
    *arguments, out = sample_batch(SPEC, [3, 5, 2], [0, 9, 0], device_for(provider).torch)
    bind(ATTENTION, SPEC, provider)(*arguments, out.fill_(7))
    assert (out == 7).flatten(1).all(1).tolist() == [True] * 3 + [False] * 5 + [True] * 2


@pytest.mark.parametrize("provider", ["triton", "numba"])
def test_queries_without_their_gates_are_refused(provider):
    ungated = replace(SPEC, output_gate=False)
    arguments = sample_batch(ungated, [3], [3], device_for(provider).torch)
    with pytest.raises(ValueError, match=r"q must be torch.float16 \[3, 6, 128\]"):
        bind(ATTENTION, SPEC, provider)(*arguments)
