"""The Gluon kernels, which no interpreter can run."""

from dataclasses import replace

import pytest
import torch

from tests.ops.test_attention import SPEC, check, poisoned_batch
from tests.support.kernels import DEVICE, DTYPES, assert_matches_reference, bind, tensor
from turnout.ops.attention.op import ATTENTION, PagedSequences, sample_batch
from turnout.ops.linear.op import LINEAR, LinearSpec

pytestmark = pytest.mark.gpu
PROVIDER = "gluon_hopper"
HEADS = {
    "qwen3": dict(heads=8, kv_heads=2, head_dim=128),
    "seven to one": dict(heads=14, kv_heads=2, head_dim=128, block_size=48),
    "no groups": dict(heads=2, kv_heads=2, head_dim=64, block_size=256, dtype=torch.float16),
    "long window": dict(head_dim=128, window=600),
    "gpt-oss": dict(heads=16, kv_heads=2, head_dim=64, sinks=True),
    "gpt-oss sliding": dict(heads=16, kv_heads=2, head_dim=64, sinks=True, window=20),
    "qwen3.5": dict(heads=12, kv_heads=2, head_dim=256, output_gate=True),
    "one kv head": dict(heads=20, kv_heads=1, head_dim=256, window=300, block_size=32),
}
BATCHES = {
    "ragged": ([67, 1, 9, 2, 16], [67, 40, 150, 2, 64]),
    "every last tile": ([*range(1, 131)] * 2, [*range(1, 131), *range(46, 176)]),
    "many laps": ([3000, 700], [5000, 700]),
}


def attention_spec(heads):
    return replace(SPEC, **(dict(dtype=torch.bfloat16) | HEADS[heads]))


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("heads", HEADS)
def test_attention(heads, batch):
    check(attention_spec(heads), PROVIDER, *BATCHES[batch])


@pytest.mark.parametrize(
    "seq_lens", [[9001], [*range(1, 141), 5000]], ids=["many parts", "every last tile"]
)
@pytest.mark.parametrize("heads", HEADS)
def test_decode_attention(heads, seq_lens):
    check(replace(attention_spec(heads), decode=True), PROVIDER, [1] * len(seq_lens), seq_lens)


@pytest.mark.parametrize("decode", [False, True], ids=["prefill", "decode"])
def test_attention_reaches_blocks_past_two_billion_values(decode):
    spec = replace(attention_spec("qwen3"), decode=decode)
    q, small, _, near, expected = sample_batch(spec, [1 if decode else 9], [9], DEVICE.torch)
    large = q.new_empty((1 << 19) + 1, *small.shape[1:])
    out = torch.empty_like(expected)
    large[-1] = small[1]
    attention = bind(ATTENTION, spec, PROVIDER)
    attention(q, small, small, near, expected)
    attention(q, large, large, PagedSequences(tensor([[1 << 19]]), *near[1:]), out)
    assert torch.equal(out, expected)


def test_attention_refuses_rows_that_it_would_misread():
    spec = attention_spec("qwen3")
    q, *rest = poisoned_batch(spec, [9], [9])
    shifted = q.new_zeros(q.numel() + 1)[1:].view(q.shape)
    with pytest.raises(ValueError, match="every row of q must be aligned"):
        bind(ATTENTION, spec, PROVIDER)(shifted, *rest)


@pytest.mark.parametrize(
    ("outputs", "inputs", "dtype", "extras"),
    [
        (2064, 8, DTYPES[1], dict(bias=True, activation="gelu", residual=True)),
        (2880, 1000, DTYPES[2], dict(bias=True, activation="gelu_tanh")),
        (19472, 328, DTYPES[1], dict(bias=True, activation="swiglu", residual=True)),
        (40000, 2560, DTYPES[1], dict(activation="swiglu")),
    ],
)
def test_linear_in_every_kind_of_tile_with_ragged_edges(outputs, inputs, dtype, extras):
    spec = LinearSpec(dtype=dtype, outputs=outputs, inputs=inputs, **extras)
    for provider, counts in ((PROVIDER, (2, 17, 33, 64)), ("gluon_hopper_prefill", (1537, 2177))):
        for tokens in counts:
            assert_matches_reference(
                LINEAR, spec, provider, LINEAR.sample(spec, tokens, DEVICE.torch)
            )
    no_tokens = LINEAR.sample(spec, 0, DEVICE.torch)
    assert bind(LINEAR, spec, PROVIDER)(*no_tokens).shape == (0, spec.results)
