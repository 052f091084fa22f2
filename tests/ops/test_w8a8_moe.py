"""The op of the experts with FP8 activations."""

from dataclasses import replace

import pytest
import torch

from tests.support.kernels import DEVICE, bind, run_trial_check
from turnout.ops.moe.op import MOE
from turnout.ops.quantize.format import FP8_GROUPS, quantize_activations
from turnout.ops.w8a8_moe.op import W8A8_MOE, W8A8ExpertsSpec, find_w8a8_spec

SPEC = W8A8ExpertsSpec(dtype=torch.bfloat16, experts=3, top_k=2, hidden=256, inner=256)
pytestmark = pytest.mark.usefixtures("new_buffers_hold_nan")


def test_the_reference_differs_from_16_bit_activations_only_by_their_rounding():
    spec = replace(SPEC, shared_expert=True)
    x, *operands = MOE.sample(spec.weight_only, 9, DEVICE.torch)
    expected = bind(MOE, spec.weight_only, "reference")(x, *operands).float()
    actual = bind(W8A8_MOE, spec, "reference")(*quantize_activations(x, FP8_GROUPS), *operands)
    assert 0.005 < (actual - expected).norm() / expected.norm() < 0.06


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # rows of padding hold anything
@pytest.mark.parametrize(
    "provider", ["triton", pytest.param("gluon_hopper", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(
    "fields", [dict(block_scales=True, shared_expert=True), dict(renormalize=False)], ids=str
)
def test_kernels_match_the_reference(provider, fields):
    """One expert gets more than a tile of pairs, and the launch has a spare tile."""
    run_trial_check(W8A8_MOE, replace(SPEC, **fields), provider, 150)


@pytest.mark.gpu
@pytest.mark.parametrize("provider", ["triton", "gluon_hopper"])
@pytest.mark.parametrize(
    "fields",
    [
        dict(experts=128, top_k=8, inner=768, block_scales=True, scale_dtype=torch.bfloat16),
        dict(experts=256, top_k=8, inner=512, block_scales=True, shared_expert=True),
        dict(experts=512, top_k=10, inner=384),
    ],
    ids=str,
)
def test_at_the_sizes_of_published_models(provider, fields):
    spec = replace(SPEC, hidden=2048, **fields)
    for tokens in (spec.tokens.start, 8192):
        run_trial_check(W8A8_MOE, spec, provider, tokens)


@pytest.mark.parametrize("block_scales", [True, False])
def test_both_ops_read_the_same_weights(block_scales):
    spec = replace(SPEC, block_scales=block_scales, renormalize=False, shared_expert=True)
    assert find_w8a8_spec(replace(spec.weight_only, shared_weight=False)) == spec


@pytest.mark.parametrize(
    "fields",
    [
        dict(weight_type="int8"),
        dict(group_size=32),
        dict(group_size=128),  # but not in blocks
        dict(inner=192),
        dict(bias=True),
        dict(interleaved=True),
        dict(dtype=torch.float16),
    ],
    ids=str,
)
def test_other_experts_keep_16_bit_activations(fields):
    assert find_w8a8_spec(replace(SPEC.weight_only, **fields)) is None
