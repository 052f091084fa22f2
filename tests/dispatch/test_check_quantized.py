"""The trial's check of an op that returns quantized values."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import pytest
import torch

from tests.support.kernels import DEVICE
from turnout.dispatch.kernel import reference_kernel
from turnout.dispatch.op import Cost, Op
from turnout.dispatch.trial.check import Expected, KernelFault, check
from turnout.ops.samples import with_outliers

FP8 = torch.float8_e4m3fn
LARGEST = {FP8: 448, torch.int8: 127}


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype
    code_dtype: torch.dtype


class Quantized(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor


def nearest(values, dtype):
    return (values if dtype == FP8 else values.round()).to(dtype)


def truncated(values, dtype):
    if dtype == FP8:
        values = (values.view(torch.int32) >> 20 << 20).view(torch.float32)
    return values.to(dtype)


def rounded_down(values, dtype):
    return torch.where(values > 0, truncated(values, dtype).float(), nearest(values, dtype).float())


def product_in(spec, dtype, rounding=nearest, headroom=1.0):
    """Returns a function that quantizes a product, which it first rounds to `dtype`."""

    def quantized_product(x, y):
        product = (x.float() * y.float()).to(dtype).float()
        scales = product.abs().amax(1) / LARGEST[spec.code_dtype] * headroom
        codes = rounding(product / scales[:, None], spec.code_dtype)
        return Quantized(codes.to(spec.code_dtype), scales)

    return quantized_product


def sample(spec, tokens, device):
    x = torch.randn(tokens, 256, dtype=spec.dtype, device=device)
    return x, torch.randn_like(x).to(FP8)


QUANTIZED_PRODUCT = Op(
    name="quantized_product",
    spec=Spec,
    reference=lambda spec, device: product_in(spec, spec.dtype),
    sample=sample,
    awkward=with_outliers(sample),
    cost=lambda spec, tokens: Cost(0),
    expand_scales=lambda spec, scales: scales[:, None],
)


@pytest.fixture(params=[FP8, torch.int8], ids=str)
def spec(request):
    return Spec(torch.bfloat16, request.param)


@torch.inference_mode()
def check_function(spec, function, tokens=35):
    kernel = replace(reference_kernel(QUANTIZED_PRODUCT), build=lambda spec, device: function)
    expected = Expected(QUANTIZED_PRODUCT, spec, tokens, DEVICE)
    return check(kernel, spec, DEVICE, expected, in_graph=DEVICE.torch.type == "cuda")


@pytest.mark.parametrize("tokens", [1, 2, 3, 35, 300])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_codes_may_differ_by_how_their_values_were_rounded(spec, dtype, tokens):
    assert check_function(spec, product_in(spec, dtype), tokens) < 2**-7


@pytest.mark.parametrize("rounding", [truncated, rounded_down])
def test_biased_rounding_is_found(spec, rounding):
    with pytest.raises(KernelFault, match="its rounding is biased"):
        check_function(spec, product_in(spec, torch.float32, rounding))


def test_a_scale_that_wastes_codes_is_found(spec):
    with pytest.raises(KernelFault, match=r"wrong numbers: an error of 0\.03"):
        check_function(spec, product_in(spec, torch.float32, headroom=1.03))


def unwritten_codes(codes, scales):
    partly = torch.empty_like(codes)
    partly[:, :-2] = codes[:, :-2]
    return Quantized(partly, scales)


def one_wrong_code(codes, scales):
    column = codes[-1].float().abs().argmax()
    codes[-1, column] = (codes[-1, column].float() * 0.8).to(codes.dtype)
    return Quantized(codes, scales)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (unwritten_codes, "wrong numbers"),
        (one_wrong_code, "wrong numbers: an error of"),
        (lambda codes, scales: Quantized(codes, torch.empty_like(scales)), "left unwritten"),
        (lambda codes, scales: Quantized(codes, scales * 1.03), "wrong numbers"),
        (lambda codes, scales: Quantized(codes, scales.roll(1)), "wrong numbers"),
        (lambda codes, scales: (codes, scales), "returns a tuple in place of a Quantized"),
        (lambda codes, scales: Quantized(codes.T.contiguous().T, scales), "not contiguous"),
    ],
)
def test_a_fault_is_named(spec, change, message):
    sound = product_in(spec, torch.float32)
    with pytest.raises(KernelFault, match=message):
        check_function(spec, lambda x, y: change(*sound(x, y)))
