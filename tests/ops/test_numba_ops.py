"""The CPU kernels of the small ops, under the trial's check and on their own edge cases."""

import itertools
from dataclasses import replace

import pytest
import torch

from tests.support.cases import exhaustive
from tests.support.kernels import CATALOG, CPU, DTYPES, bind
from turnout.config.rope import Frequencies
from turnout.dispatch.trial.check import Expected, check
from turnout.ops import (
    ATTENTION,
    NORM,
    ROPE,
    SAMPLING,
    AttentionSpec,
    NormSpec,
    RopeSpec,
    SamplingSpec,
)
from turnout.ops.attention.op import sample_batch
from turnout.ops.cpu.threads import team
from turnout.ops.sampling.op import NO_TOKEN, RowSettings

PLAIN = RopeSpec(
    dtype=torch.float32,
    heads=5,
    kv_heads=1,
    head_dim=64,
    rotary_dim=64,
    frequencies=Frequencies(1e5),
)
YARN = Frequencies(
    150000,
    type="yarn",
    factor=32,
    original_length=4096,
    slow_turns=1,
    fast_turns=32,
    amplitude=1.35,
)
PAGED = AttentionSpec(dtype=torch.float32, heads=9, kv_heads=3, head_dim=64, block_size=16)
SHAPES = {
    "": PAGED,
    "sliding ": replace(PAGED, heads=14, kv_heads=2, head_dim=40, window=70, sinks=True),
    "ungrouped ": replace(PAGED, heads=2, kv_heads=2, head_dim=6, block_size=4, window=1),
    "wide ": replace(PAGED, heads=100, kv_heads=1, head_dim=20, block_size=128, sinks=True),
}
SPECS = {
    "RMSNorm": (NORM, NormSpec(dtype=torch.float32, size=576, eps=1e-6, residual=True)),
    "LayerNorm": (NORM, NormSpec(dtype=torch.float32, size=97, eps=1e-5, centered=True)),
    "rope": (ROPE, PLAIN),
    "YaRN": (ROPE, replace(PLAIN, frequencies=YARN, kv_heads=2, cache_block=16)),
    "MRoPE": (
        ROPE,
        replace(
            PLAIN, head_dim=70, rotary_dim=44, sections=(8, 7, 7), norm_eps=1e-6, cache_block=4
        ),
    ),
    "interleaved MRoPE": (ROPE, replace(PLAIN, sections=(12, 10, 10), interleaved=True)),
    "sampling": (SAMPLING, SamplingSpec(dtype=torch.float32, vocab_size=1003)),
    **{f"{name}prefill": (ATTENTION, spec) for name, spec in SHAPES.items()},
    **{f"{name}decode": (ATTENTION, replace(spec, decode=True)) for name, spec in SHAPES.items()},
}


@torch.inference_mode()
def check_kernel(op, spec, tokens):
    (kernel,) = (
        kernel for kernel in CATALOG.kernels if kernel.op is op and kernel.provider == "numba"
    )
    assert kernel.objection(spec, CPU.platform) is None
    check(kernel, spec, CPU, Expected(op, spec, tokens, CPU), in_graph=True)


def draw(provider, logits, rows):
    """Returns a token for each row of (temperature, top_k, top_p, min_p, draw)."""
    temperature, top_k, *rest = (
        column.clone() for column in torch.tensor(rows, dtype=torch.float32).T
    )
    sampling = bind(
        SAMPLING, SamplingSpec(dtype=logits.dtype, vocab_size=logits.shape[-1]), provider, CPU
    )
    settings = RowSettings(temperature, top_k.int(), *rest)
    return sampling(logits.expand(len(rows), -1).contiguous(), settings).tolist()


@pytest.mark.parametrize("dtype", [*DTYPES[:2], exhaustive(DTYPES[2])], ids=str)
@pytest.mark.parametrize("name", SPECS)
def test_each_passes_the_trial_s_check(name, dtype):
    op, spec = SPECS[name]
    for tokens in (1, 9 if "decode" in name else 131):
        check_kernel(op, replace(spec, dtype=dtype), tokens)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_rope_is_exact_at_far_positions_in_any_layout(dtype):
    spec = SPECS["interleaved MRoPE"][1]
    positions = torch.randint(1 << 24, (9, 3), dtype=dtype).T
    for view in (positions, positions[1], positions[0].expand(3, -1)):
        actual, expected = torch.randn(9, 6, 64).repeat(2, 1, 1, 1)
        for provider, heads in (("numba", actual), ("reference", expected)):
            bind(ROPE, spec, provider, CPU)(heads[:, :5], heads[:, 5:], view)
        torch.testing.assert_close(actual, expected, rtol=0, atol=2e-6)


@pytest.mark.parametrize("decode", [False, True])
def test_a_sink_takes_its_share_of_the_softmax_however_large(decode):
    spec = replace(PAGED, heads=4, kv_heads=2, sinks=True, decode=decode)
    q, keys, values, pages, out, sinks = sample_batch(spec, [1 if decode else 4], [4], CPU.torch)
    sinks.copy_(torch.tensor([1, 4, 0, 1]).log() + torch.tensor([0, 0, 0, 200]))
    bind(ATTENTION, spec, "numba", CPU)(q.zero_(), keys, values.fill_(1), pages, out, sinks)
    assert out[-1, :, 0].tolist() == pytest.approx([0.8, 0.5, 1, 0], abs=1e-6)


@pytest.mark.parametrize("threads", [4, 6, 99])
def test_decode_gives_the_same_however_many_threads_share_a_group(monkeypatch, threads):
    spec = SPECS["sliding decode"][1]
    q, keys, values, pages, actual, sinks = sample_batch(spec, [1], [150], CPU.torch)
    attention = bind(ATTENTION, spec, "numba", CPU)
    expected = actual.clone()
    for count, out in ((1, expected), (threads, actual)):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=count: count)
        monkeypatch.setattr(team, "size", lambda: 2)
        attention(q, keys, values, pages, out, sinks)
    assert torch.equal(actual, expected)


def test_a_chunk_of_a_prompt_reads_no_key_outside_its_window():
    spec = replace(PAGED, window=37)
    q, keys, values, pages, actual = sample_batch(spec, [70], [200], CPU.torch)
    unseen = torch.cat([torch.arange(200 - 70 - 36), torch.arange(200, 208)])
    for cache in (keys, values):
        cache[pages.block_table[0, unseen // 16], :, unseen % 16] = torch.nan
    expected = actual.clone()
    for provider, out in (("numba", actual), ("reference", expected)):
        bind(ATTENTION, spec, provider, CPU)(q, keys, values, pages, out)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("vocab_size", [1, 700, 49152])
def test_sampling_draws_the_reference_s_tokens(dtype, vocab_size):
    filters = itertools.product([0, 0.6, 1.7], [0, 20, 300], [1.0, 0.8], [0.0, 0.05])
    rows = [(*settings, torch.rand(()).item()) for settings in filters]
    logits = (5 * torch.randn(len(rows), vocab_size) - 20).to(dtype)
    assert draw("numba", logits, rows) == draw("reference", logits, rows)


def test_sampling_at_the_ends_of_its_settings():
    logits = torch.tensor([-torch.inf, 0, 1, -torch.inf, 1, -0.0, -torch.inf])
    rows = [
        (*filters, uniform)
        for filters in [(1, 0, 1, 0), (1e30, 3, 1, 0), (1, 6, 1e-30, 0), (1, 0, 1, 1)]
        for uniform in (0, 1 - 2**-24)
    ]
    assert draw("numba", logits, [*rows, (0, 0, 1, 0, 0.9)]) == [1, 5, 1, 5, 2, 4, 2, 4, 2]


@pytest.mark.parametrize("logits", [[0, torch.nan, 1], [0, torch.inf, 1], [-torch.inf] * 3])
def test_broken_logits_give_no_token(logits):
    rows = [(0, 0, 1, 0, 0.5), (1, 2, 0.9, 0.1, 0.5)]
    assert draw("numba", torch.tensor(logits), rows) == [NO_TOKEN] * 2
