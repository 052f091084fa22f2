"""The ops with 8-bit activations: the references against plain formulas, and the kernels."""

from dataclasses import replace

import pytest
import torch

from tests.support.kernels import DEVICE, bind, run_trial_check
from turnout.ops.norm.op import NORM, NormSpec
from turnout.ops.quantize.format import FP8_GROUPS, ActivationFormat, dequantize_activations
from turnout.ops.quantize.op import QUANTIZE, QuantizeSpec
from turnout.ops.quantized_linear.format import dequantize
from turnout.ops.w8a8_linear.op import W8A8_LINEAR, W8A8LinearSpec

FP8 = ActivationFormat("fp8")
INT8 = ActivationFormat("int8")
FORMATS = [FP8, FP8_GROUPS, INT8, ActivationFormat("int8", 32)]


def assert_passes_the_trial(op, spec, provider, tokens):
    """Runs the trial's check, which compares codes by the values that they stand for."""
    _, expected, _ = run_trial_check(op, spec, provider, tokens)
    assert all(tensor.float().isfinite().all() for tensor in expected.exact)


def linear_spec(outputs, inputs, weight_type="fp8", dtype=torch.bfloat16, **others):
    return W8A8LinearSpec(
        dtype=dtype, outputs=outputs, inputs=inputs, weight_type=weight_type, **others
    )


@pytest.mark.parametrize("provider", ["reference", "triton"])
@pytest.mark.parametrize(
    ("code_type", "values", "codes"),
    [
        ("fp8", [-896, 2, 35, 37, 2**-8, 0], [-448, 1, 18, 18, 2**-9, 0]),
        ("int8", [254, -254, 2.5, 3.5, -3.5, 0], [127, -127, 1, 2, -2, 0]),
    ],
)
def test_values_round_to_the_nearest_code(provider, code_type, values, codes):
    spec = QuantizeSpec(dtype=torch.float16, size=6, output_format=ActivationFormat(code_type))
    x = torch.tensor([values], dtype=spec.dtype, device=DEVICE.torch)
    quantized = bind(QUANTIZE, spec, provider)(x)
    assert quantized.codes.float().tolist() == [codes]
    assert quantized.scales.item() == pytest.approx(2.0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter
@pytest.mark.parametrize("provider", ["reference", "triton"])
@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_zeros_stay_zeros_and_nan_stays_in_its_row(provider, form):
    spec = QuantizeSpec(dtype=torch.bfloat16, size=200, output_format=form)
    (x,) = QUANTIZE.sample(spec, 3, DEVICE.torch)
    x[0] = 0
    x[1, 7] = torch.nan
    values = dequantize_activations(bind(QUANTIZE, spec, provider)(x), form)
    assert not values[0].any()
    assert values[1, 7].isnan()
    torch.testing.assert_close(values[2], x[2].float(), rtol=1 / 16, atol=0.02)


@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_quantize(form):
    spec = QuantizeSpec(dtype=torch.bfloat16, size=2100, output_format=form)
    assert_passes_the_trial(QUANTIZE, spec, "triton", 7)


@pytest.mark.parametrize("form", FORMATS, ids=str)
@pytest.mark.parametrize(("size", "centered"), [(576, False), (40, True)])
def test_a_norm_quantizes_its_result(form, size, centered):
    spec = NormSpec(dtype=torch.float16, size=size, eps=1e-6, centered=centered)
    spec = replace(spec, residual=not centered, output_format=form)
    assert_passes_the_trial(NORM, spec, "triton", 7)


@pytest.mark.parametrize("groups", [dict(group_size=32), dict(input_group_size=32)])
def test_the_reference_multiplies_the_dequantized_operands(groups):
    spec = linear_spec(48, 80, dtype=torch.float32, bias=True, residual=True, **groups)
    codes, scales, weight, bias, residual = W8A8_LINEAR.sample(spec, 5, DEVICE.torch)
    x = codes.float() * scales[torch.arange(80) // 32].T
    expected = x @ dequantize(weight, "fp8", spec.group_size).T + bias + residual
    actual = bind(W8A8_LINEAR, spec, "reference")(codes, scales, weight, bias, residual)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("spec", "tokens"),
    [
        (linear_spec(72, 200, bias=True, activation="gelu", residual=True), 67),
        (linear_spec(140, 160, dtype=torch.float16, activation="swiglu", output_format=FP8), 67),
        (linear_spec(140, 300, group_size=128, activation="swiglu", output_format=FP8_GROUPS), 67),
        (linear_spec(130, 72, group_size=32, scale_dtype=torch.bfloat16, bias=True), 1100),
        (linear_spec(140, 200, "int8", bias=True, activation="swiglu", output_format=INT8), 67),
        (linear_spec(72, 100, "int8", group_size=64, residual=True), 513),
        (linear_spec(72, 300, input_group_size=128, bias=True, residual=True), 67),
        (linear_spec(280, 40, activation="swiglu", output_format=FP8_GROUPS), 513),
        (linear_spec(140, 40, activation="gelu", bias=True, output_format=FP8_GROUPS), 513),
    ],
)
def test_the_triton_product_with_ragged_edges(spec, tokens):
    assert_passes_the_trial(W8A8_LINEAR, spec, "triton", tokens)


def test_activations_cannot_have_other_groups_than_their_weight():
    with pytest.raises(ValueError, match="only for a weight that has no groups"):
        linear_spec(256, 256, group_size=64, input_group_size=128)


BLOCKS = dict(group_size=128, block_scales=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "spec",
    [
        linear_spec(4352, 1040, bias=True, activation="gelu", residual=True),
        linear_spec(2880, 144, dtype=torch.float16, activation="swiglu", output_format=FP8),
        linear_spec(4352, 1040, **BLOCKS, scale_dtype=torch.float16, bias=True),
        linear_spec(1152, 400, **BLOCKS, activation="swiglu", output_format=FP8_GROUPS),
        linear_spec(8448, 656, **BLOCKS, activation="swiglu", output_format=FP8_GROUPS),
        linear_spec(1280, 256, **BLOCKS, activation="gelu_tanh", output_format=FP8_GROUPS),
        linear_spec(4352, 1040, "int8", bias=True, activation="swiglu", residual=True),
        linear_spec(4352, 1040, input_group_size=128, bias=True, residual=True),
        linear_spec(8448, 656, bias=True, activation="swiglu", output_format=FP8_GROUPS),
    ],
)
def test_the_hopper_product_in_every_kind_of_tile_with_ragged_edges(spec):
    for tokens in (65, 453, 900, 2177):
        assert_passes_the_trial(W8A8_LINEAR, spec, "gluon_hopper", tokens)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "spec",
    [
        linear_spec(256, 400, bias=True, output_format=FP8),
        linear_spec(256, 400, **BLOCKS, scale_dtype=torch.bfloat16, output_format=INT8),
        linear_spec(17152, 400, **BLOCKS, activation="swiglu", output_format=FP8_GROUPS),
        linear_spec(17152, 400, activation="swiglu", output_format=FP8_GROUPS),
        linear_spec(256, 400, input_group_size=128, output_format=FP8_GROUPS),
        linear_spec(256, 400, "int8", output_format=INT8),
    ],
)
def test_on_hopper_a_tokens_result_does_not_depend_on_its_place_in_a_tile(spec):
    """The last tile overlaps the one before, so two programs write some tokens' results."""
    product = bind(W8A8_LINEAR, spec, "gluon_hopper")
    codes, scales, *others = W8A8_LINEAR.sample(spec, 131, DEVICE.torch)
    whole = product(codes, scales, *others)
    part = product(codes[66:].clone(), scales[:, 66:].clone(), *others)
    assert torch.equal(whole.codes[66:].float(), part.codes.float())
    assert torch.equal(whole.scales[:, 66:], part.scales)


@pytest.mark.gpu
def test_the_hopper_product_refuses_too_few_tokens():
    spec = linear_spec(256, 256)
    with pytest.raises(ValueError, match="codes must have at least 65 rows, not 9"):
        bind(W8A8_LINEAR, spec, "gluon_hopper")(*W8A8_LINEAR.sample(spec, 9, DEVICE.torch))


@pytest.mark.gpu
def test_the_pytorch_product():
    spec = linear_spec(2080, 1040, bias=True, activation="swiglu", output_format=FP8)
    assert_passes_the_trial(W8A8_LINEAR, spec, "torch_triton", 131)
