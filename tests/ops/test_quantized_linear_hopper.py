"""The Hopper kernel of `quantized_linear`. Its layout and its tiles are tested on any device."""

import itertools

import pytest
import torch

from tests.support.kernels import CATALOG, assert_matches_reference, bind, copied, device_for
from tests.support.weight_formats import FORMATS
from turnout.dispatch.layout import apply_layout
from turnout.ops.quantized_linear import hopper, triton
from turnout.ops.quantized_linear.format import dequantize
from turnout.ops.quantized_linear.hopper_layout import INTERLEAVED
from turnout.ops.quantized_linear.hopper_tiles import choose_tiles, count_tiles
from turnout.ops.quantized_linear.op import QUANTIZED_LINEAR, QuantizedLinearSpec, sample_weight
from turnout.platforms.presets import PRESETS, preset_platform

PROVIDER = "gluon_hopper"
TOKENS = [1, 3, 7, 17, 64, 65, 200, 500, 2200]  # Between them these take every kind of tile.


def make_spec(name, dtype=torch.bfloat16, **fields):
    return QuantizedLinearSpec(dtype=dtype, **(FORMATS[name] | fields))


def sample(spec, tokens):
    return QUANTIZED_LINEAR.sample(spec, tokens, device_for(PROVIDER).torch)


def check(spec, *token_counts):
    for tokens in token_counts:
        assert_matches_reference(QUANTIZED_LINEAR, spec, PROVIDER, sample(spec, tokens))


def test_the_layout_gives_each_word_four_pairs_of_one_thread():
    spec = make_spec("w4a16", outputs=3, inputs=64)
    weight = sample_weight(spec, torch.device("cpu"))
    nibbles = torch.stack([weight.codes & 15, weight.codes >> 4], dim=-1).view(-1, 16, 2)
    (arranged,) = INTERLEAVED.arrange(spec, weight)
    assert arranged.codes.data_ptr() == weight.codes.data_ptr()
    words = arranged.codes.view(torch.int32).view(-1, 4)
    for word, shift, half in itertools.product(range(4), range(4), range(2)):
        code = words[:, word] >> (4 * shift + 16 * half) & 15
        assert code.tolist() == nibbles[:, 4 * shift + word, half].tolist()


@pytest.mark.parametrize(
    ("name", "dtype", "takes"),
    [
        *((name, torch.bfloat16, True) for name in FORMATS),
        ("awq", torch.float16, True),
        ("w4a16", torch.float16, False),  # Its bfloat16 scales may be out of float16's range.
        ("fp8", torch.float16, False),
    ],
    ids=str,
)
def test_the_formats_that_it_takes(name, dtype, takes):
    platform = preset_platform("h100", ["triton==3.6.0"])
    spec = make_spec(name, dtype, outputs=4096, inputs=4096)
    candidates = CATALOG.candidates(QUANTIZED_LINEAR, spec, platform)
    (kernel,) = (kernel for kernel in candidates if kernel.provider == PROVIDER)
    assert (kernel.objection(spec, platform) is None) == takes


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("inputs", [32, 96, 576, 2880, 3584, 4096, 18944])
def test_parts_hold_whole_groups(name, inputs):
    spec = make_spec(name, outputs=2048, inputs=inputs)
    parts = choose_tiles(spec, PRESETS["h100"], 4).parts
    assert inputs % (32 * parts) == 0
    if parts > 1 and (spec.group_size or spec.zero_points):
        assert inputs // parts % (spec.group_size or inputs) == 0


@pytest.mark.parametrize("outputs", [32, 576, 4096, 4224, 4256, 8448, 8480, 151936])
def test_splits_take_one_wave_and_variants_reach_every_tile(outputs):
    platform = PRESETS["h100"]
    spec = make_spec("w4a16", outputs=outputs, inputs=4096)
    first_counts = set(hopper.INT4.variants(spec, platform))
    previous = None
    for tokens in range(1, 2200):
        tiles = choose_tiles(spec, platform, tokens)
        assert tiles == previous or tokens in first_counts
        if tiles.splits > 1:
            assert count_tiles(spec, tiles, tokens) <= platform.processors * tiles.programs
        previous = tiles


@pytest.mark.parametrize(("name", "dtype"), [("w4a16", torch.bfloat16), ("awq", torch.float16)])
def test_the_vector_kernel_reads_the_layout(name, dtype):
    device = device_for("triton")
    spec = make_spec(name, dtype, outputs=32, inputs=160)
    x, weight, _, _ = QUANTIZED_LINEAR.sample(spec, 1, device.torch)
    expected = x.float() @ dequantize(weight, "int4", spec.group_size).T
    tiles = triton.choose_tiles(spec, device.platform, tokens=1)
    function = triton.launcher(spec, tiles, device.platform, interleaved=True)
    actual = function(x, *INTERLEAVED.arrange(spec, weight), None, None)
    torch.testing.assert_close(actual, expected.to(dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [3, 64])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_with_ragged_edges(name, tokens):
    check(make_spec(name, outputs=32 * 7, inputs=2336, bias=True), tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize(
    "spec",
    [
        make_spec("block_fp8", outputs=4096, inputs=4096, bias=True, residual=True),
        make_spec("awq", torch.float16, outputs=32 * 1101, inputs=1024, activation="swiglu"),
    ],
    ids=["few tiles", "several waves"],
)
def test_every_kind_of_tile(spec, tokens):
    check(spec, tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 2200])
def test_fewer_inputs_than_a_step(tokens):
    check(make_spec("nvfp4", outputs=96, inputs=32, activation="gelu_tanh", bias=True), tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8", "awq", "nvfp4"])
def test_parts_with_swiglu_and_bias(name):
    check(make_spec(name, outputs=160, inputs=1280, activation="swiglu", bias=True), 2, 3, 4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8", "int8", "w4a16", "nvfp4"])
def test_every_code_is_read_exactly(name):
    spec = make_spec(name, outputs=32, inputs=64)
    weight_type = spec.weight_type
    _, weight, _, _ = sample(spec, 0)
    codes = torch.randperm(weight.codes.numel()).to(torch.uint8)
    if weight_type == "fp8":
        codes[codes & 127 == 127] = 0  # NaN
    weight.codes.view(torch.uint8).view(-1).copy_(codes)
    weight.scales.fill_(1)
    if weight_type == "fp4":
        weight.global_scales.fill_(1)
    identity = torch.eye(spec.inputs, dtype=spec.dtype, device=weight.codes.device)
    actual = bind(QUANTIZED_LINEAR, spec, PROVIDER)(identity, weight)
    assert torch.equal(actual.float().T, dequantize(weight, weight_type, spec.group_size))


@pytest.mark.gpu
@pytest.mark.parametrize("factor", [0.0, -1.0, 2.0**-40, 2.0**30])
def test_scales_of_any_sign_and_size(factor):
    spec = make_spec("block_fp8", outputs=32 * 7, inputs=2336, bias=True)
    x, weight, bias, residual = sample(spec, 3)
    weight.scales.mul_(factor)
    assert_matches_reference(QUANTIZED_LINEAR, spec, PROVIDER, (x, weight, bias * factor, residual))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 64])
def test_results_repeat_exactly_and_ignore_other_tokens(tokens):
    spec = make_spec("w4a16", outputs=4096, inputs=12288)
    x, weight, _, _ = apply_layout(INTERLEAVED, QUANTIZED_LINEAR, spec, sample(spec, tokens))
    function = hopper.INT4.bind(spec, device_for(PROVIDER))
    expected = function(x, weight)
    poisoned = copied(x)
    poisoned[1:] = torch.nan
    for _ in range(20):
        assert torch.equal(function(x, weight), expected)
        assert torch.equal(function(poisoned, weight)[0], expected[0])


@pytest.mark.gpu
def test_no_tokens():
    spec = make_spec("fp8", outputs=32, inputs=4096)
    assert bind(QUANTIZED_LINEAR, spec, PROVIDER)(*sample(spec, 0)).shape == (0, 32)
