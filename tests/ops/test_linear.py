"""The linear op: its kernels against the reference, and which of them the plan takes."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from tests.support.described import H100, card
from tests.support.kernels import (
    CATALOG,
    DEVICE,
    DTYPES,
    assert_matches_reference,
    bind,
    device_for,
)
from turnout.dispatch.candidates import OpUse
from turnout.dispatch.overrides import read_overrides
from turnout.dispatch.plan import make_plan
from turnout.ops.linear.op import LINEAR, LinearSpec
from turnout.platforms.presets import PRESETS

EXTRAS = [
    {},
    dict(bias=True, activation="gelu_tanh"),
    dict(bias=True, activation="gelu", residual=True),
]


def check(provider, tokens, dtype=torch.bfloat16, **fields):
    spec = LinearSpec(dtype=dtype, **fields)
    assert_matches_reference(
        LINEAR, spec, provider, LINEAR.sample(spec, tokens, device_for(provider).torch)
    )


@pytest.mark.parametrize("provider", ["torch", "triton", "numba"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("extras", EXTRAS, ids=["plain", "tanh", "everything"])
@pytest.mark.parametrize("tokens", [1, 7])
def test_bias_activation_and_residual(provider, dtype, extras, tokens):
    check(provider, tokens, dtype, outputs=131, inputs=96, **extras)


@pytest.mark.parametrize("provider", ["torch", "triton", "numba"])
@pytest.mark.parametrize("weight_dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("tokens", [1, 7])
def test_16_bit_weights_with_float32_activations(provider, weight_dtype, tokens):
    check(
        provider,
        tokens,
        torch.float32,
        weight_dtype=weight_dtype,
        outputs=131,
        inputs=97,
        bias=True,
    )


@pytest.mark.parametrize(
    ("outputs", "inputs", "tokens"),
    [
        (5, 4100, 1), (5, 2880, 3), (129, 1031, 1), (129, 8200, 1), (130, 1, 1), (130, 513, 2),
        (130, 256, 16), (130, 70, 17), (2561, 130, 9), (2561, 128, 33), (4097, 40, 64),
    ],
)  # fmt: skip
def test_every_kind_of_triton_tile_with_ragged_edges(outputs, inputs, tokens):
    check("triton", tokens, outputs=outputs, inputs=inputs, bias=True, residual=True)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 16, 31, 64])
@pytest.mark.parametrize(
    ("outputs", "inputs"), [(5120, 2880), (2560, 9728), (32, 2880), (201088, 2880)]
)
def test_at_the_sizes_of_real_layers(outputs, inputs, tokens):
    check("triton", tokens, outputs=outputs, inputs=inputs, bias=True)


@pytest.mark.parametrize("provider", ["reference", "torch", "triton", "numba"])
def test_no_tokens(provider):
    spec = LinearSpec(dtype=torch.bfloat16, outputs=131, inputs=96)
    arguments = LINEAR.sample(spec, 0, device_for(provider).torch)
    assert bind(LINEAR, spec, provider)(*arguments).shape == (0, 131)


def test_the_residual_is_added_after_the_activation():
    spec = LinearSpec(
        dtype=torch.float32, outputs=5, inputs=8, bias=True, activation="gelu", residual=True
    )
    x, weight, bias, residual = LINEAR.sample(spec, 3, DEVICE.torch)
    actual = bind(LINEAR, spec, "reference")(x, weight, bias, residual)
    torch.testing.assert_close(actual, functional.gelu(x @ weight.T + bias) + residual)


@pytest.mark.parametrize("provider", ["reference", "torch", "torch_triton", "triton", "numba"])
@pytest.mark.parametrize(
    ("size", "tokens", "dtype", "fields"),
    [
        (3, 1, DTYPES[0], dict(bias=True)),
        (33, 3, DTYPES[2], {}),
        (131, 1, DTYPES[1], dict(bias=True, residual=True)),
        (131, 7, DTYPES[0], dict(bias=True, residual=True, weight_dtype=torch.bfloat16)),
        (131, 7, DTYPES[2], dict(bias=True)),
        (1283, 17, DTYPES[1], dict(bias=True)),
    ],
    ids=str,
)
def test_swiglu_is_that_of_two_plain_layers(provider, size, tokens, dtype, fields):
    if provider == "torch_triton":  # which leaves a layer with a residual to the others
        fields = dict(fields, residual=False)
    spec = LinearSpec(dtype=dtype, outputs=2 * size, inputs=97, activation="swiglu", **fields)
    x, weight, bias, residual = LINEAR.sample(spec, tokens, device_for(provider).torch)
    if spec.bias:
        bias[0] = -100  # whose exponential overflows float32

    def plain(dtype):
        biases = bias.to(dtype).chunk(2) if spec.bias else (None, None)
        gate, up = map(functional.linear, [x.to(dtype)] * 2, weight.to(dtype).chunk(2), biases)
        return functional.silu(gate) * up + (residual.to(dtype) if spec.residual else 0)

    actual = bind(LINEAR, spec, provider)(x, weight, bias, residual)
    exact = plain(torch.float64)
    bound = 3 * (plain(dtype) - exact).abs().max() + 1e-5 * exact.abs().max()
    assert actual.dtype == dtype
    torch.testing.assert_close(actual.double(), exact, rtol=0, atol=bound.item())


def planned(platform, outputs, inputs, setting="", dtype=torch.bfloat16, **fields):
    """Returns the plan's provider from each token count on, and why Triton lost the last range."""
    use = OpUse(LINEAR, LinearSpec(dtype=dtype, outputs=outputs, inputs=inputs, **fields), "test")
    choices = make_plan([use], platform, CATALOG, read_overrides(setting, CATALOG)).choices
    providers = {choice.tokens.start: choice.kernel.provider for choice in choices}
    return providers, dict(choices[-1].rejected)["triton"]


def test_the_plan_takes_triton_only_where_it_is_known_to_win():
    hopper = replace(H100, dependent_launch=False)  # with it, Gluon takes 2 to 64 tokens
    providers, reason = planned(hopper, 5120, 2880)
    assert providers == {1: "triton", 33: "torch"}
    assert reason == "is known to be faster only at 1 to 32 tokens"
    for shape in [(3584, 3584), (24576, 4096)]:
        providers, _ = planned(hopper, *shape)
        assert providers == {1: "triton", 17: "torch"}
    providers, reason = planned(hopper, 512, 8192)
    assert providers == {1: "triton", 2: "torch"}
    assert reason == "is known to be faster only at 1 token"

    ada = card("sm_89", 24)
    assert planned(ada, 5120, 2880) == ({1: "torch"}, "is not known to be faster here")
    providers, reason = planned(ada, 512, 8192, "triton")
    assert providers == {1: "triton", 65: "torch"}
    assert reason == "handles 1 to 64 tokens"

    widening = dict(dtype=torch.float32, weight_dtype=torch.bfloat16)
    providers, _ = planned(card("sm_75", 16), 5120, 2880, **widening)
    assert providers[1] == "triton"


def test_the_plan_takes_gluon_on_hopper_alone_and_never_leaves_swiglu_to_pytorch():
    def gated(preset, outputs):
        return planned(PRESETS[preset], outputs, 2560, activation="swiglu")[0]

    assert planned(PRESETS["h100"], 6144, 2560)[0] == {1: "triton", 2: "gluon_hopper", 65: "torch"}
    assert gated("h100", 19456) == {
        1: "triton",
        2: "gluon_hopper",
        65: "torch_triton",
        1537: "gluon_hopper_prefill",
    }
    assert gated("h100", 2032) == {1: "triton", 17: "torch_triton"}
    assert gated("b200", 19456) == gated("mi300x", 19456) == {1: "torch_triton"}
