"""Paged attention: the reference, and the PyTorch and Triton kernels against it."""

import math
from dataclasses import replace

import pytest
import torch

from tests.support.cases import sampled
from tests.support.described import H100
from tests.support.kernels import CPU, DEVICE, DTYPES, assert_matches_reference, bind, tensor
from tests.support.memory import PeakBytes
from turnout.ops.attention import op as attention_op
from turnout.ops.attention import torch as attention_torch
from turnout.ops.attention import triton as attention_triton
from turnout.ops.attention.op import ATTENTION, AttentionSpec, PagedSequences, sample_batch

KERNELS = pytest.mark.parametrize("provider", ["torch", "triton"])
EVERY_PROVIDER = pytest.mark.parametrize("provider", ["reference", "torch", "triton"])
SPEC = AttentionSpec(dtype=torch.float32, heads=4, kv_heads=2, head_dim=32, block_size=16)
SHAPES = {
    "qwen3": dict(heads=8, kv_heads=2, head_dim=128),
    "seven to one": dict(heads=14, kv_heads=2, head_dim=96),
    "no groups": dict(heads=2, kv_heads=2, head_dim=6, block_size=4),
    "one kv head": dict(heads=20, kv_heads=1, head_dim=64, block_size=128),
    "wide heads": dict(heads=2, kv_heads=1, head_dim=256),
    "window": dict(window=37),
    "gpt-oss": dict(heads=16, kv_heads=2, head_dim=64, sinks=True),
    "gpt-oss sliding": dict(heads=16, kv_heads=2, head_dim=64, sinks=True, window=20),
}


def poisoned_batch(spec, query_lens, seq_lens):
    """Returns a batch in which every slot that no query may see holds NaN."""
    q, keys, values, sequences, *rest = sample_batch(spec, query_lens, seq_lens, DEVICE.torch)
    unseen = torch.ones(len(keys), spec.block_size, dtype=torch.bool, device=DEVICE.torch)
    for table, count, length in zip(sequences.block_table, query_lens, seq_lens, strict=True):
        oldest = max(length - count + 1 - (spec.window or length), 0)
        seen = torch.arange(oldest, length, device=DEVICE.torch)
        unseen[table[seen // spec.block_size], seen % spec.block_size] = False
    for cache in (keys, values):
        cache.transpose(1, 2)[unseen] = torch.nan
    return q, keys, values, sequences, *rest


def check(spec, provider, query_lens, seq_lens):
    arguments = poisoned_batch(spec, query_lens, seq_lens)
    assert_matches_reference(ATTENTION, spec, provider, arguments)
    assert arguments[4].isfinite().all()


@KERNELS
@pytest.mark.parametrize("dtype", sampled(DTYPES[:2], DTYPES[1]), ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_whole_prompts_chunks_and_single_tokens_in_one_batch(provider, dtype, shape):
    spec = replace(SPEC, dtype=dtype, **SHAPES[shape])
    check(spec, provider, query_lens=[67, 1, 9, 2, 16], seq_lens=[67, 40, 150, 2, 64])


@KERNELS
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_decode(provider, dtype, shape):
    spec = replace(SPEC, dtype=dtype, decode=True, **SHAPES[shape])
    check(spec, provider, query_lens=[1] * 4, seq_lens=[131, 1, 64, 17])


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("shape", ["qwen3", "gpt-oss"])
def test_torch_is_right_although_pytorch_misreads_the_mask_of_a_lone_last_query(
    monkeypatch, dtype, shape
):
    """The fault is in PyTorch's memory-efficient GPU kernel, and is imitated here."""
    attend = torch.nn.functional.scaled_dot_product_attention

    def faulty_attend(q, k, v, mask=None):
        num_queries = q.shape[2]
        if mask is not None and k.stride(1) == 0 and num_queries > 1 and num_queries % 32 == 1:
            mask = mask.expand(*mask.shape[:-2], num_queries, -1).clone()
            mask[..., -1, :] = mask[..., 0, :]
        return attend(q, k, v, mask)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", faulty_attend)
    check(replace(SPEC, dtype=dtype, **SHAPES[shape]), "torch", [33, 65, 257], [40, 65, 300])


@pytest.mark.gpu
@KERNELS
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_length_of_a_prompt_s_last_tile(provider, dtype, shape):
    counts = list(range(1, 131))
    seq_lens = counts + [count + 45 for count in counts]
    check(replace(SPEC, dtype=dtype, **SHAPES[shape]), provider, counts * 2, seq_lens)


@pytest.mark.parametrize("decode", [False, True])
def test_float16(decode):
    query_lens = [1, 1] if decode else [70, 3]
    check(replace(SPEC, dtype=torch.float16, decode=decode), "triton", query_lens, [131, 3])


@pytest.mark.parametrize("window", [None, 200])
@pytest.mark.parametrize("splits", [1, 2, 5, 64])
def test_decode_gives_the_same_in_any_number_of_parts(monkeypatch, splits, window):
    monkeypatch.setattr(attention_triton, "choose_splits", lambda *_: (splits, 64))
    check(replace(SPEC, decode=True, window=window), "triton", [1] * 3, [1150, 3, 128])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("query_lens", "seq_lens"),
    [
        ([1], [32001]),
        ([1] * 70, [9000, *range(1, 690, 10)]),
        ([1500, 700], [5000, 700]),
        ([3] * 200, [50] * 200),
    ],
    ids=["long decode", "large uneven decode", "long prefill", "many prefills"],
)
def test_at_the_sizes_of_qwen3(query_lens, seq_lens):
    spec = replace(
        SPEC, dtype=torch.bfloat16, heads=32, kv_heads=8, head_dim=128, decode=query_lens[0] == 1
    )
    check(spec, "triton", query_lens, seq_lens)


@EVERY_PROVIDER
@pytest.mark.parametrize(("window", "mean"), [(4, 7.5), (None, 4.5)])
@pytest.mark.parametrize("decode", [False, True])
def test_a_window_counts_the_query_itself(provider, window, mean, decode):
    spec = replace(SPEC, window=window, decode=decode)
    q, keys, values, sequences, out = poisoned_batch(spec, [1 if decode else 10], [10])
    values[1] = values[1] * 0 + torch.arange(16, device=DEVICE.torch)[:, None]
    bind(ATTENTION, spec, provider)(q.zero_(), keys, values, sequences, out)
    torch.testing.assert_close(out[-1], torch.full_like(out[-1], mean))


@EVERY_PROVIDER
@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize("sequences", [1, 2])
def test_a_sink_takes_its_share_of_the_softmax_and_adds_no_value(provider, decode, sequences):
    spec = replace(SPEC, sinks=True, decode=decode)
    queries = 1 if decode else 4
    q, keys, values, pages, out, sinks = sample_batch(
        spec, [queries] * sequences, [4] * sequences, DEVICE.torch
    )
    sinks.copy_(torch.tensor([0, math.log(4), -math.inf, 200]))
    bind(ATTENTION, spec, provider)(q.zero_(), keys, values.fill_(1), pages, out, sinks)
    assert out[-1, :, 0].tolist() == pytest.approx([0.8, 0.5, 1, 0], abs=1e-6)


@pytest.mark.parametrize("splits", [1, 2, 4, 5])
def test_a_sink_counts_once_in_any_number_of_parts(monkeypatch, splits):
    """A part has whole tiles of keys, so there are four tiles, and a fifth part stays empty."""
    monkeypatch.setattr(attention_triton, "choose_splits", lambda *_: (splits, 1))
    spec = replace(SPEC, sinks=True, decode=True)
    tile = attention_triton.choose_tiles(spec, DEVICE.platform).keys
    q, keys, values, pages, out, sinks = sample_batch(spec, [1], [4 * tile], DEVICE.torch)
    bind(ATTENTION, spec, "triton")(
        q.zero_(), keys, values.fill_(1), pages, out, sinks.fill_(math.log(tile))
    )
    torch.testing.assert_close(out, torch.full_like(out, 0.8))


@pytest.mark.parametrize("device", [CPU, DEVICE], ids=["cpu", "default"])
def test_sinks_do_not_make_torch_copy_the_keys_for_each_head(device):
    spec = replace(SPEC, heads=32, kv_heads=1, sinks=True)
    arguments = sample_batch(spec, [2], [4096], device.torch)
    with PeakBytes() as counted:
        bind(ATTENTION, spec, "torch", device)(*arguments)
    assert counted.peak < 16 * arguments[1].nbytes  # the copies would be 64 times


def test_a_kernel_that_has_not_heard_of_sinks_is_not_given_them():
    handles = {
        name: values for name, values in attention_triton.KERNEL.handles.items() if name != "sinks"
    }
    kernel = replace(attention_triton.KERNEL, handles=handles)
    assert kernel.objection(replace(SPEC, sinks=True), H100) == "does not handle sinks=True"


def test_the_reference_is_pytorch_s_causal_attention_even_in_pieces(monkeypatch):
    monkeypatch.setattr(attention_op, "_SCORES_AT_ONCE", 1000)
    q, keys, values, sequences, out = sample_batch(SPEC, [45], [45], DEVICE.torch)
    bind(ATTENTION, SPEC, "reference")(q, keys, values, sequences, out)
    k, v = (
        torch.cat(list(cache[sequences.block_table[0]]), dim=1)[:, :45] for cache in (keys, values)
    )
    dense = torch.nn.functional.scaled_dot_product_attention(
        q.transpose(0, 1), k, v, is_causal=True, enable_gqa=True
    )
    torch.testing.assert_close(out, dense.transpose(0, 1))


def test_padding_sequences_read_nothing():
    spec = replace(SPEC, decode=True)
    q, keys, values, sequences, out = poisoned_batch(spec, [1, 1], [20, 20])
    bind(ATTENTION, spec, "triton")(
        q, keys, values, sequences._replace(seq_lens=tensor([20, 0])), out
    )
    assert out[0].isfinite().all()
    assert not out[1].any()


@pytest.mark.parametrize(
    "provider", ["torch", "triton", pytest.param("gluon_hopper", marks=pytest.mark.gpu)]
)
def test_a_prefill_leaves_the_rows_of_padding_alone(provider):
    spec = replace(SPEC, dtype=torch.bfloat16, head_dim=64)
    *arguments, out = sample_batch(spec, [70, 5, 0, 3], [0, 9, 0, 0], DEVICE.torch)
    assert_matches_reference(ATTENTION, spec, provider, (*arguments, out.fill_(7)))
    assert (out == 7).flatten(1).all(1).tolist() == [True] * 70 + [False] * 5 + [True] * 3


@pytest.mark.parametrize("decode", [False, True])
def test_blocks_past_two_billion_values(decode):
    spec = replace(SPEC, dtype=torch.bfloat16, decode=decode)
    q, small, _, near, expected = sample_batch(spec, [1], [9], DEVICE.torch)
    large = q.new_empty((1 << 21) + 1, *small.shape[1:])
    out = torch.empty_like(expected)
    large[-1] = small[1]
    attention = bind(ATTENTION, spec, "triton")
    attention(q, small, small, near, expected)
    attention(q, large, large, PagedSequences(tensor([[1 << 21]]), *near[1:]), out)
    assert torch.equal(out, expected)


def test_torch_decodes_one_sequence_at_a_time_when_together_would_take_much_memory(monkeypatch):
    monkeypatch.setattr(attention_torch, "_GATHERED_AT_ONCE", 1000)
    check(replace(SPEC, decode=True, window=37), "torch", [1] * 3, [131, 1, 64])
