"""The conversions to and from FP8 that Triton kernels share, against PyTorch's."""

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

from tests.support.kernels import DEVICE, DTYPES
from turnout.ops.fp8_code import round_to_fp8, widen_fp8

CODES = torch.tensor([code for code in range(256) if code & 127 != 127], dtype=torch.uint8)
VALUES = CODES.view(torch.float8_e4m3fn).float()


@triton.jit
def convert_kernel(source, target, size, TILE: tl.constexpr):
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)
    values = tl.load(source + index, index < size, 0)
    if values.dtype == tl.uint8:
        converted = widen_fp8(values, target.dtype.element_ty)
    else:
        converted = round_to_fp8(values)
    tl.store(target + index, converted, index < size)


def convert(source, dtype, tile=1024):
    target = torch.empty(len(source), dtype=dtype, device=DEVICE.torch)
    grid = (triton.cdiv(len(source), tile),)
    convert_kernel[grid](source.to(DEVICE.torch), target, len(source), tile)
    return target.cpu()


@pytest.mark.parametrize("tile", [128, 1024])  # a thread has one value, or several
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_code_is_widened_exactly(dtype, tile):
    actual = convert(CODES, dtype, tile).float()
    assert torch.equal(actual.view(torch.int32), VALUES.view(torch.int32))  # -0 too


@pytest.mark.parametrize("tile", [128, 1024])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rounding_is_to_the_nearest_even_code_and_saturates(dtype, tile):
    positive = VALUES[:127]
    ties = (positive[1:] + positive[:-1]) / 2
    extremes = torch.tensor([1e-45, 1e-30, 449, 464, 465, 480, 1e30, torch.inf])
    scattered = torch.empty(500).uniform_(-12, 10).exp2()
    beside_ties = [ties.nextafter(positive[1:]), ties.nextafter(positive[:-1])]
    magnitudes = torch.cat([positive, ties, *beside_ties, extremes, scattered])
    values = torch.cat([magnitudes, -magnitudes]).to(dtype)
    expected = values.float().clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    assert torch.equal(convert(values, torch.uint8, tile), expected)


def test_nan_stays_nan():
    codes = convert(torch.tensor([torch.nan, -torch.nan]), torch.uint8)
    assert codes.view(torch.float8_e4m3fn).float().isnan().all()
