"""The portable GPU kernels of `quantized_linear`, against the reference."""

from dataclasses import replace

import pytest
import torch

from tests.support.cases import exhaustive, sampled
from tests.support.kernels import DEVICE, DTYPES, bind, device_for
from tests.support.weight_formats import FORMATS
from turnout.dispatch.trial.check import Expected
from turnout.dispatch.trial.check import check as trial_check
from turnout.ops.quantized_linear import torch_triton, triton
from turnout.ops.quantized_linear.format import WEIGHT_TYPES, dequantize
from turnout.ops.quantized_linear.op import QUANTIZED_LINEAR, QuantizedLinearSpec
from turnout.platforms.presets import PRESETS

FLOAT32, BFLOAT16, FLOAT16 = DTYPES
# Between them these reach the vector kernel, narrow and wide tiles, and PyTorch's product.
PATHS = [("triton", 1), ("triton", 7), ("triton", 65), ("torch_triton", 65)]


def sample(spec, tokens):
    return QUANTIZED_LINEAR.sample(spec, tokens, device_for("triton").torch)


def assert_matches(function, spec, arguments):
    """Compares with the reference in float32, within three times its error at the spec's dtype."""
    x, weight, *others = arguments
    widened = [None if tensor is None else tensor.float() for tensor in others]
    reference = bind(QUANTIZED_LINEAR, replace(spec, dtype=FLOAT32), "reference")
    exact = reference(x.float(), weight, *widened)
    plain = bind(QUANTIZED_LINEAR, spec, "reference")(*arguments)
    actual = function(*arguments)
    assert actual.dtype == spec.dtype
    bound = 3 * (plain - exact).abs().max() + 1e-5 * exact.abs().max()
    torch.testing.assert_close(actual.float(), exact, rtol=0, atol=bound.item())


def check(provider, tokens, dtype=BFLOAT16, **fields):
    spec = QuantizedLinearSpec(dtype=dtype, **fields)
    assert_matches(bind(QUANTIZED_LINEAR, spec, provider), spec, sample(spec, tokens))


@pytest.mark.parametrize(("provider", "tokens"), PATHS)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        (name, dtype) if dtype == DTYPES[index % 3] else exhaustive(name, dtype)
        for index, name in enumerate(FORMATS)
        for dtype in DTYPES
    ],
    ids=str,
)
def test_every_format_with_a_short_last_group(name, dtype, provider, tokens):
    check(provider, tokens, dtype, outputs=19, inputs=160, bias=True, **FORMATS[name])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("weight_type", WEIGHT_TYPES)
def test_every_code_is_read_exactly(weight_type, dtype):
    spec = QuantizedLinearSpec(dtype=dtype, outputs=8, inputs=64, weight_type=weight_type)
    _, weight, _, _ = sample(spec, 0)
    codes = torch.arange(weight.codes.numel()).to(torch.uint8)
    if weight_type == "fp8":
        codes[codes & 127 == 127] = 0  # NaN
    weight.codes.view(torch.uint8).view(-1).copy_(codes)
    weight.scales.fill_(1)
    if weight_type == "fp4":
        weight.global_scales.fill_(1)
    identity = torch.eye(spec.inputs, dtype=dtype, device=DEVICE.torch)
    actual = bind(QUANTIZED_LINEAR, spec, "triton")(identity, weight)
    assert torch.equal(actual.float().T, dequantize(weight, weight_type, None))


@pytest.mark.parametrize("size", [2.0**-40, 1.0, 2.0**40])
def test_the_vector_kernel_reads_every_int4_code_exactly_in_every_place(size):
    spec = QuantizedLinearSpec(dtype=BFLOAT16, outputs=4, inputs=32, weight_type="int4")
    _, weight, _, _ = sample(spec, 0)
    # Each of a row's four words holds one code eight times.
    weight.codes.copy_(torch.arange(16).repeat_interleave(4).view(4, 16) * 0x11)
    weight.scales.fill_(1)
    tiles = triton.choose_tiles(spec, DEVICE.platform, tokens=1)
    assert tiles.width == 1
    x = torch.eye(spec.inputs, dtype=BFLOAT16, device=DEVICE.torch) * size
    actual = triton.launcher(spec, tiles, DEVICE.platform)(x, weight, None, None)
    assert torch.equal(actual.float().T, dequantize(weight, "int4", None) * size)


@pytest.mark.parametrize(("provider", "tokens"), PATHS)
@pytest.mark.parametrize(
    ("name", "group_size", "inputs"),
    [
        ("fp8", None, 97), ("block_fp8", 256, 544), ("block_fp8", 48, 144), ("block_fp8", 128, 64),
        ("int8", 7, 45), ("awq", 3, 70), ("awq", 96, 288), ("nvfp4", 16, 24), ("nvfp4", 32, 96),
    ],
)  # fmt: skip
def test_groups_and_rows_of_any_size(name, group_size, inputs, provider, tokens):
    fields = dict(FORMATS[name], group_size=group_size)
    # The bound comes from the reference's largest error, which a few results would understate.
    check(provider, tokens, outputs=43, inputs=inputs, **fields)


@pytest.mark.parametrize(("provider", "tokens"), PATHS)
@pytest.mark.parametrize(
    ("name", "fusions"),
    [
        ("fp8", dict(activation="swiglu", bias=True)),
        ("block_fp8", dict(activation="gelu", bias=True, residual=True)),
        ("int8", dict(activation="gelu_tanh")),
        ("awq", dict(activation="swiglu", residual=True)),
        ("nvfp4", dict(activation="swiglu")),
    ],
    ids=str,
)
def test_fusions(name, fusions, provider, tokens):
    outputs = 14 if tokens == 1 else 134  # more than a tile
    check(provider, tokens, outputs=outputs, inputs=160, **FORMATS[name], **fusions)


@pytest.mark.parametrize("preset", sampled(["t4", "rtx-3090", "h100", "mi300x"], "h100"))
@pytest.mark.parametrize("tokens", [1, 16, 17, 64])
@pytest.mark.parametrize("name", ["fp8", "block_fp8", "awq"])
def test_the_tiles_of_each_gpu_with_long_rows(name, tokens, preset):
    fields = dict(FORMATS[name], activation="swiglu", bias=True, residual=True)
    spec = QuantizedLinearSpec(dtype=FLOAT16, outputs=10, inputs=2336, **fields)
    function = triton.launcher(
        spec, triton.choose_tiles(spec, PRESETS[preset], tokens), DEVICE.platform
    )
    assert_matches(function, spec, sample(spec, tokens))


@pytest.mark.parametrize("name", FORMATS)
def test_splits_of_uneven_length(name):
    spec = QuantizedLinearSpec(dtype=FLOAT16, outputs=35, inputs=416, bias=True, **FORMATS[name])
    tiles = triton.Tiles(rows=32, width=16, step=64, warps=4, stages=2, splits=3)
    assert_matches(triton.launcher(spec, tiles, DEVICE.platform), spec, sample(spec, 3))


@pytest.mark.parametrize(("provider", "tokens"), PATHS)
@pytest.mark.parametrize("factor", [2.0**-21, 2.0**21])
@pytest.mark.parametrize(
    "name", sampled(["fp8", "block_fp8", "int8_by_32", "w4a16", "nvfp4"], "block_fp8", "nvfp4")
)
def test_weights_outside_the_range_of_float16(name, factor, provider, tokens):
    spec = QuantizedLinearSpec(dtype=FLOAT16, outputs=7, inputs=160, **FORMATS[name])
    x, weight, bias, residual = sample(spec, tokens)
    (weight.global_scales if name == "nvfp4" else weight.scales).mul_(factor)
    x *= factor**-0.5
    function = bind(QUANTIZED_LINEAR, spec, provider)
    assert_matches(function, spec, (x, weight, bias, residual))


@pytest.mark.parametrize(("provider", "tokens"), PATHS)
@pytest.mark.parametrize("name", ["block_fp8", "w4a16"])
def test_scales_that_are_zero_or_negative(name, provider, tokens):
    spec = QuantizedLinearSpec(dtype=FLOAT16, outputs=7, inputs=288, **FORMATS[name])
    arguments = sample(spec, tokens)
    scales = arguments[1].scales
    scales[:, 0] = 0
    scales[:, 1] *= -1
    scales[1, 2] = 0
    scales[1, 3] *= -1
    assert_matches(bind(QUANTIZED_LINEAR, spec, provider), spec, arguments)


@pytest.mark.parametrize(
    "kernel", [triton.KERNEL, torch_triton.KERNEL], ids=lambda kernel: kernel.name
)
@pytest.mark.parametrize("name", ["block_fp8", "awq"])
def test_rounded_weights_pass_the_trial_with_its_outliers(name, kernel):
    spec = QuantizedLinearSpec(
        dtype=BFLOAT16, outputs=70, inputs=160, activation="swiglu", **FORMATS[name]
    )
    device = device_for(kernel.provider)
    expected = Expected(QUANTIZED_LINEAR, spec, 65, device)
    assert trial_check(kernel, spec, device, expected, in_graph=False) > 0


def test_a_weight_of_several_chunks(monkeypatch):
    monkeypatch.setattr(torch_triton, "_CHUNK_VALUES", 256 * 32)
    check("torch_triton", 65, outputs=515, inputs=32, bias=True, **FORMATS["nvfp4"])


@pytest.mark.parametrize("provider", ["triton", "torch_triton"])
def test_a_weight_of_another_format_is_refused(provider):
    spec = QuantizedLinearSpec(dtype=BFLOAT16, outputs=8, inputs=256, **FORMATS["block_fp8"])
    arguments = sample(replace(spec, group_size=64), 65)
    with pytest.raises(ValueError, match=r"scales must be torch.float32 \[2, 8\]"):
        bind(QUANTIZED_LINEAR, spec, provider)(*arguments)


def test_no_tokens():
    spec = QuantizedLinearSpec(dtype=BFLOAT16, outputs=8, inputs=4096, weight_type="fp8")
    assert bind(QUANTIZED_LINEAR, spec, "triton")(*sample(spec, 0)).shape == (0, 8)


@pytest.mark.gpu
@pytest.mark.parametrize(("provider", "tokens"), [*PATHS, ("triton", 64)])
@pytest.mark.parametrize("name", ["block_fp8", "awq", "nvfp4"])
def test_at_the_size_of_a_real_layer(name, provider, tokens):
    check(provider, tokens, outputs=4096, inputs=12288, **FORMATS[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8", "block_fp8", "w4a16"])
def test_widened_weights_outlast_their_product_when_tensor_cores_are_busy(name):
    check("triton", 4096, outputs=6144, inputs=4096, **FORMATS[name])
