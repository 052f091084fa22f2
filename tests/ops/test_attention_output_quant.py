"""Attention that quantizes its output to FP8, for the product that follows."""

from dataclasses import replace

import pytest
import torch

from tests.support.kernels import bind, device_for, find_kernel, run_trial_check
from turnout.dispatch.trial.check import Expected, KernelFault, check
from turnout.ops.attention.cache import FP8
from turnout.ops.attention.op import (
    ATTENTION,
    AttentionSpec,
    filled_output,
    sample_batch,
)
from turnout.ops.quantize.format import FP8_GROUPS, ActivationFormat, dequantize_activations
from turnout.ops.quantize.output import first_tokens

HOPPER = pytest.param("gluon_hopper", marks=pytest.mark.gpu)
SPEC = AttentionSpec(
    dtype=torch.bfloat16, heads=4, kv_heads=2, head_dim=64, block_size=16, output_format=FP8_GROUPS
)
SHAPES = {
    "qwen2.5": dict(dtype=torch.float16, heads=7, kv_heads=1, head_dim=128),
    "gpt-oss": dict(heads=12, sinks=True, window=37, cache_dtype=FP8),
    "gated": dict(output_gate=True),
}


def assert_passes_the_trial(spec, provider, tokens):
    kernel, _, _ = run_trial_check(ATTENTION, spec, provider, tokens)
    assert (kernel.implemented_spec(spec) == spec) == (provider != "torch")


@pytest.mark.parametrize("provider", ["torch", "triton", HOPPER])
@pytest.mark.parametrize("decode", [False, True], ids=["prefill", "decode"])
@pytest.mark.parametrize("shape", SHAPES)
def test_attention_quantizes_its_output(provider, decode, shape):
    spec = replace(SPEC, decode=decode, **SHAPES[shape])
    assert_passes_the_trial(spec, provider, tokens=5 if decode else 23)


@pytest.mark.gpu
@pytest.mark.parametrize("provider", ["triton", "gluon_hopper"])
@pytest.mark.parametrize(("decode", "tokens"), [(True, 1), (True, 70), (False, 1500)])
@pytest.mark.parametrize("cache_dtype", [None, FP8], ids=["16 bits", "fp8"])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_at_the_sizes_of_llama(provider, decode, tokens, cache_dtype, head_dim):
    sizes = dict(heads=32, kv_heads=8, head_dim=head_dim, cache_dtype=cache_dtype)
    assert_passes_the_trial(replace(SPEC, decode=decode, **sizes), provider, tokens)


@pytest.mark.parametrize("provider", ["reference", "triton", HOPPER])
@pytest.mark.parametrize("max_splits", [1, 4, 64])
def test_decodes_and_a_prompt_share_one_output(provider, max_splits, monkeypatch):
    """As in a mixed step: decodes take the first rows, and the last row is a graph's padding."""
    for module in ("triton", "hopper_decode"):
        name = f"turnout.ops.attention.{module}.choose_splits"
        monkeypatch.setattr(name, lambda *_: (max_splits, 16))
    decode = replace(SPEC, decode=True)
    prefill = replace(decode, decode=False)
    device = device_for(provider).torch
    torch.manual_seed(0)
    decodes = sample_batch(decode, [1, 1], [200, 9], device)
    prompt = sample_batch(prefill, [2, 20, 1], [0, 30, 0], device)
    for q in (decodes[0], prompt[0]):
        q[:, 1] *= 8  # so that the two heads of a group differ in size

    def run(provider, output_format):
        out = filled_output(replace(prefill, output_format=output_format), 23, 0, device)
        for spec, arguments in ((decode, decodes), (prefill, prompt)):
            attention = bind(ATTENTION, replace(spec, output_format=output_format), provider)
            attention(*arguments[:4], first_tokens(out, len(arguments[0])))
        return out

    quantized = run(provider, FP8_GROUPS)
    expected = run(provider, None).flatten(1).float()
    largest = expected.unflatten(1, (-1, 128)).abs().amax(2)
    torch.testing.assert_close(quantized.scales.T * 448, largest, rtol=2**-7, atol=0)
    values = dequantize_activations(quantized, FP8_GROUPS)
    # FP8 has three bits of mantissa, and the expected values were rounded to bfloat16.
    torch.testing.assert_close(values, expected, rtol=2**-4 + 2**-7, atol=1e-5)
    assert largest[:-1].all()
    assert not values[-1].any()


def test_the_trial_rejects_a_decode_that_takes_the_scales_as_contiguous():
    spec = replace(SPEC, decode=True)
    device = device_for("reference")
    reference = bind(ATTENTION, spec, "reference")

    def attention(q, key_cache, value_cache, seqs, out):
        scales = out.scales.as_strided(out.scales.shape, (len(q), 1))
        reference(q, key_cache, value_cache, seqs, out._replace(scales=scales))

    kernel = replace(find_kernel(ATTENTION, spec, "torch", device), build=lambda *_: attention)
    kernel = replace(kernel, handles={**kernel.handles, "output_format": (FP8_GROUPS,)})
    with pytest.raises(KernelFault, match="wrong numbers"):
        check(kernel, spec, device, Expected(ATTENTION, spec, 5, device), in_graph=False)


@pytest.mark.parametrize(
    "fields",
    [dict(heads=6), dict(head_dim=96), dict(output_format=ActivationFormat("fp8"))],
    ids=["an odd group of heads", "heads that straddle groups", "a scale for each token"],
)
def test_a_format_that_no_tile_could_quantize_to_is_refused(fields):
    with pytest.raises(ValueError, match="cannot quantize its output to"):
        replace(SPEC, **fields)
