"""The op of the experts: its reference against plain PyTorch, and its GPU kernels against that."""

import math
from dataclasses import replace

import pytest
import torch

from tests.support.kernels import (
    DEVICE,
    assert_matches_reference,
    bind,
    device_for,
    find_kernel,
    run_trial_check,
)
from tests.support.weight_formats import FORMATS
from turnout.ops.moe import routing
from turnout.ops.moe.op import MOE
from turnout.ops.moe.spec import ExpertsSpec

SPEC = ExpertsSpec(dtype=torch.bfloat16, experts=5, top_k=3, hidden=24, inner=10)
GPT_OSS = dict(bias=True, interleaved=True, activation="swiglu_oai", limit=7.0, alpha=1.702)
BLOCK_FP8 = dict(weight_type="fp8", group_size=128, block_scales=True)
QWEN3_30B = replace(SPEC, experts=128, top_k=8, hidden=2048, inner=768)
QWEN3_5_35B = replace(SPEC, experts=256, top_k=8, hidden=2048, inner=512, shared_expert=True)
pytestmark = pytest.mark.usefixtures("new_buffers_hold_nan")


def check(spec, tokens, provider="triton"):
    """Runs the trial's check, and then the comparison with the tests' tighter bound."""
    run_trial_check(MOE, spec, provider, tokens)
    torch.manual_seed(tokens)
    arguments = MOE.awkward(spec, tokens, device_for(provider).torch)
    assert_matches_reference(MOE, spec, provider, arguments)


def variant_counts(spec, provider="triton"):
    """Returns the first token count of each strategy."""
    device = device_for(provider)
    lasts = find_kernel(MOE, spec, provider, device).variants(spec, device.platform)
    return [1, *(last + 1 for last in lasts[:-1])]


@pytest.mark.parametrize("renormalize", [True, False])
def test_the_reference_is_a_weighted_sum_of_mlps_and_a_gated_shared_expert(renormalize):
    spec = replace(SPEC, dtype=torch.float32, renormalize=renormalize, shared_expert=True)
    x, logits, gate_up, down, shared = MOE.sample(spec, 7, DEVICE.torch)
    weights, chosen = logits[:, : spec.experts].softmax(1).topk(spec.top_k)
    if renormalize:
        weights /= weights.sum(1, keepdim=True)
    gate, up = torch.einsum("th,tkoh->tko", x, gate_up.weight[chosen]).chunk(2, dim=2)
    outputs = torch.einsum("tki,tkhi->tkh", gate * gate.sigmoid() * up, down.weight[chosen])
    shared_gate = logits[:, spec.experts, None].sigmoid()
    expected = (outputs * weights[..., None]).sum(1) + shared_gate * shared
    actual = bind(MOE, spec, "reference")(x, logits, gate_up, down, shared)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float16], ids=str)
def test_every_strategy(dtype):
    spec = replace(SPEC, dtype=dtype, shared_expert=True)
    for tokens in variant_counts(spec):
        check(spec, tokens)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_quantized_format(name, dtype):
    spec = replace(SPEC, dtype=dtype, experts=2, top_k=1, hidden=160, inner=32, **FORMATS[name])
    for tokens in (1, 5):
        check(spec, tokens)


@pytest.mark.parametrize("scale_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_hoppers_product_for_fp8_blocks(scale_dtype):
    sizes = dict(experts=2, top_k=1, hidden=256, inner=128)
    check(replace(SPEC, **sizes, **BLOCK_FP8, scale_dtype=scale_dtype), 5, "triton_hopper")


@pytest.mark.parametrize(
    "fields",
    [
        GPT_OSS,
        dict(bias=True, weight_type="mxfp4", hidden=96, inner=32),
        dict(renormalize=False),
        dict(dtype=torch.float32, weight_dtype=torch.bfloat16),
        dict(experts=1, top_k=1, hidden=22, inner=7),
    ],
    ids=str,
)
def test_activations_biases_routing_and_odd_sizes(fields):
    for tokens in (1, 5):
        check(replace(SPEC, **fields), tokens)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("experts", "top_k", "limit"), [(512, 10, 64), (7, 3, 8)])
def test_the_router_lists_each_experts_pairs_in_order(dtype, experts, top_k, limit):
    """The larger case takes a launch for the top k, and the smaller does not."""
    spec = replace(SPEC, dtype=dtype, experts=experts, top_k=top_k)
    torch.manual_seed(0)
    logits = torch.randn(11, experts, dtype=dtype, device=DEVICE.torch)
    logits[1].round_()
    logits[2] -= 10
    logits[3, :-1] = -math.inf
    logits[4] *= 1e-6  # subnormal in float16
    routed = routing.make_router(spec, device_for("triton").platform, limit)(logits)

    best, chosen = logits.float().add(0).sort(dim=1, descending=True, stable=True)
    torch.testing.assert_close(routed.weights, best[:, :top_k].softmax(1).flatten())
    for expert, (pairs, count) in enumerate(zip(routed.lists, routed.counts, strict=True)):
        (expected,) = torch.where(chosen[:, :top_k].flatten() == expert)
        assert pairs[:count].tolist() == expected.tolist()


@pytest.mark.parametrize("provider", ["reference", "triton"])
def test_no_tokens(provider):
    assert bind(MOE, SPEC, provider)(*MOE.sample(SPEC, 0, DEVICE.torch)).shape == (0, SPEC.hidden)


def test_a_tensor_that_a_kernel_would_misread_is_refused():
    x, logits, gate_up, down, _ = MOE.sample(SPEC, 3, DEVICE.torch)
    moe = bind(MOE, SPEC, "triton")
    with pytest.raises(ValueError, match=r"gate_up.weight must be torch.bfloat16 \[5, 20, 24\]"):
        moe(x, logits, down, down)
    with pytest.raises(ValueError, match="shared must be given exactly where the spec asks"):
        moe(x, logits, gate_up, down, x)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(top_k=6), "top_k must be from 1"),
        (dict(weight_type="mxfp4", hidden=32, inner=48), "multiples of 32"),
        (dict(limit=7.0), "limit and alpha belong to swiglu_oai"),
    ],
)
def test_a_spec_that_means_nothing_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        replace(SPEC, **fields)


@pytest.mark.gpu
@pytest.mark.parametrize("provider", ["triton", "triton_hopper"])
@pytest.mark.parametrize(
    "spec",
    [
        replace(QWEN3_30B, **BLOCK_FP8),
        replace(QWEN3_5_35B, **BLOCK_FP8, scale_dtype=torch.bfloat16),
        replace(QWEN3_30B, weight_type="fp8"),
        replace(QWEN3_30B, weight_type="int4", group_size=128, scale_dtype=torch.bfloat16),
        replace(QWEN3_5_35B, experts=512, top_k=10),
        replace(SPEC, experts=32, top_k=4, hidden=2880, inner=2880, **GPT_OSS),
    ],
    ids=["fp8 blocks", "shared", "fp8 rows", "int4", "512 experts", "gpt-oss"],
)
def test_at_the_sizes_of_published_models(provider, spec):
    for tokens in [*variant_counts(spec, provider), 4096]:
        run_trial_check(MOE, spec, provider, tokens)
