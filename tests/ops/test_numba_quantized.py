"""The CPU kernel of `quantized_linear`: every code, scale, group size and inner loop."""

from dataclasses import replace

import pytest
import torch

from tests.ops.test_numba import before_a_forbidden_page
from tests.ops.test_numba_ops import check_kernel
from tests.support.cases import exhaustive
from tests.support.kernels import CPU
from tests.support.processes import run_python
from turnout.ops.quantized_linear.format import WEIGHT_TYPES, QuantizedWeight, dequantize
from turnout.ops.quantized_linear.numba import KERNEL
from turnout.ops.quantized_linear.op import (
    QUANTIZED_LINEAR,
    SCALE_DTYPES,
    QuantizedLinearSpec,
    empty_weight,
)

GROUP_SIZES = {"fp8": 128, "int8": 128, "int4": 32, "fp4": 16}
# These reach each tile, each remainder of widened tiles, panels, and one or many of AMX's squares.
TOKENS = (0, 1, 2, 3, 4, 5, 6, 7, 17, 47, 49, 65)


def make_spec(weight_type, outputs=131, inputs=300, **changes):
    fields = dict(dtype=torch.float32, group_size=GROUP_SIZES[weight_type], bias=True) | changes
    return QuantizedLinearSpec(weight_type=weight_type, outputs=outputs, inputs=inputs, **fields)


def check_exactly(spec, token_counts=TOKENS):
    """Requires the exact result, rounded once: small whole numbers sum exactly in any order."""
    torch.manual_seed(0)
    _, weight, bias, _ = QUANTIZED_LINEAR.sample(spec, 1, CPU.torch)
    bias.random_(-8, 9)
    if spec.weight_type == "fp8":
        weight.codes.copy_(torch.randint(-8, 9, weight.codes.shape))
    for scales in (weight.scales, weight.global_scales):
        if scales is not None:
            scales.copy_(2 ** torch.randint(3, scales.shape))
    signs = torch.randint(-1, 2, weight.scales.shape)  # padding has scales of 0
    weight.scales.copy_(weight.scales.float() * signs)
    values = dequantize(weight, spec.weight_type, spec.group_size).double()
    function = KERNEL.bind(spec, CPU)
    for tokens in token_counts:
        x = torch.randint(-2, 3, (tokens, spec.inputs), dtype=spec.dtype)
        expected = (x.double() @ values.T + bias).to(spec.dtype)
        torch.testing.assert_close(function(x, weight, bias), expected, rtol=0, atol=0)


def check_every_code(weight_type):
    """Checks each code in every column of a block, and in the columns after the last block."""
    spec = make_spec(weight_type, 256, 34, bias=False)
    weight = empty_weight(spec, CPU.torch)
    codes = weight.codes.view(torch.uint8)
    codes.copy_((torch.arange(256)[:, None] + 7 * torch.arange(spec.row_bytes)) % 256)
    if weight_type == "fp8":
        codes[codes & 127 == 127] = 0  # NaN
    weight.scales.fill_(1)
    if weight.global_scales is not None:
        weight.global_scales.fill_(1)
    function = KERNEL.bind(spec, CPU)
    for tokens in (1, 34):  # which widen the codes in different ways
        actual = torch.cat([function(x, weight) for x in torch.eye(34).split(tokens)])
        assert torch.equal(actual.T, dequantize(weight, weight_type, spec.group_size))


def check_bounds():
    """Checks that the kernel reads nothing past its tensors. Such a read kills the process."""
    for spec in (
        make_spec("int8", 1, 32),
        make_spec("fp4", 50, 34, scale_dtype=torch.float8_e4m3fn),
        make_spec("int4", 17, 64, group_size=64, zero_points=True, dtype=torch.bfloat16),
    ):
        function = KERNEL.bind(spec, CPU)
        for tokens in (1, 5, 49):
            x, weight, bias, _ = QUANTIZED_LINEAR.sample(spec, tokens, CPU.torch)
            guarded = [None if part is None else before_a_forbidden_page(part) for part in weight]
            actual = function(before_a_forbidden_page(x), QuantizedWeight(*guarded), bias)
            assert torch.equal(actual, function(x, weight, bias))


def check_instruction_set():
    """Checks every weight type in a fresh process, since Numba chooses its target once."""
    for weight_type in WEIGHT_TYPES:
        check_every_code(weight_type)
        for scale_dtype in SCALE_DTYPES:
            check_exactly(make_spec(weight_type, inputs=1110, scale_dtype=scale_dtype))
    for zero_points in (False, True):
        check_exactly(make_spec("int4", inputs=1216, group_size=128, zero_points=zero_points))


@pytest.mark.parametrize("weight_type", WEIGHT_TYPES)
def test_every_code_widens_exactly(weight_type):
    check_every_code(weight_type)


@pytest.mark.parametrize("weight_type", WEIGHT_TYPES)
@pytest.mark.parametrize(
    ("outputs", "inputs"), [(1, 2), (7, 32), (9, 62), (48, 224), (49, 1110), (131, 2100)]
)
def test_it_takes_every_remainder(weight_type, outputs, inputs):
    check_exactly(make_spec(weight_type, outputs, inputs))


@pytest.mark.parametrize("scale_dtype", SCALE_DTYPES, ids=str)
@pytest.mark.parametrize("weight_type", WEIGHT_TYPES)
def test_it_reads_scales_of_every_dtype(weight_type, scale_dtype):
    check_exactly(make_spec(weight_type, scale_dtype=scale_dtype), (1, 49))


@pytest.mark.parametrize(
    ("weight_type", "group_size", "inputs"),
    [
        ("int8", None, 1111),
        ("int8", 32, 1111),
        ("int8", 96, 1111),
        ("int4", None, 1216),
        ("int4", 64, 1216),
        ("int4", 128, 1216),
        ("int4", 128, 1110),
        ("int4", 40, 1110),
        exhaustive("int4", 48, 1110),
        exhaustive("fp8", 16, 1111),
        exhaustive("int8", 5, 1111),
    ],
)
def test_it_takes_any_group_size(weight_type, group_size, inputs):
    spec = make_spec(weight_type, inputs=inputs, group_size=group_size)
    check_exactly(replace(spec, zero_points=weight_type == "int4"))


def test_symmetric_int4_shares_a_scale_between_blocks():
    check_exactly(make_spec("int4", inputs=1216, group_size=64))


@pytest.mark.parametrize(
    ("weight_type", "group_size", "inputs", "dtype"),
    [
        ("int4", 64, 1216, torch.bfloat16),
        ("int8", 128, 1110, torch.bfloat16),
        exhaustive("int4", 32, 1110, torch.bfloat16),
        exhaustive("fp8", 128, 1110, torch.bfloat16),
        exhaustive("fp4", 16, 1110, torch.bfloat16),
        exhaustive("int8", 128, 1110, torch.float16),
    ],
    ids=str,
)
def test_it_takes_16_bit_activations(weight_type, group_size, inputs, dtype):
    spec = make_spec(weight_type, inputs=inputs, group_size=group_size, dtype=dtype)
    spec = replace(spec, zero_points=weight_type == "int4")
    check_exactly(spec, (*TOKENS, 600))
    check_kernel(QUANTIZED_LINEAR, replace(spec, outputs=262, activation="swiglu"), 19)


@pytest.mark.parametrize("weight_type", WEIGHT_TYPES)
def test_it_fuses_the_gate_and_the_residual_and_replays_from_a_graph(weight_type):
    spec = make_spec(weight_type, 262, activation="swiglu", residual=True)
    assert KERNEL.implemented_spec(spec) == spec
    for tokens in (1, 6, 51, 300):
        check_kernel(QUANTIZED_LINEAR, spec, tokens)


def test_it_reads_nothing_past_its_tensors():
    done = run_python("-c", f"from {__name__} import check_bounds; check_bounds()")
    assert done.returncode == 0, done.stderr


def test_scales_that_would_be_misread_are_refused():
    spec = make_spec("int4")
    x, weight, bias, _ = QUANTIZED_LINEAR.sample(spec, 2, CPU.torch)
    with pytest.raises(ValueError, match="scales must be"):
        KERNEL.bind(spec, CPU)(x, weight._replace(scales=weight.scales[1:]), bias)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "features"), [("generic", ""), ("haswell", "+avx2,+fma,+f16c")])
def test_other_instruction_sets_give_the_same_results(name, features):
    if features and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("needs AVX2")
    code = f"from {__name__} import check_instruction_set; check_instruction_set()"
    done = run_python("-c", code, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)
    assert done.returncode == 0, done.stderr
