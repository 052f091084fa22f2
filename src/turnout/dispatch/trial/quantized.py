"""Compares a quantized output with the reference's.

A value near the middle of two codes may round to either, so a sound kernel's codes can differ from
the reference's by one step. They must not differ by more, nor lean to one side.
"""

from typing import NamedTuple

import torch

CODE_DTYPES = (torch.float8_e4m3fn, torch.int8)
_ALLOWED_BIAS = 0.05  # steps. Truncation has a bias of 0.5.
_STANDARD_ERRORS = 5  # that a bias may have by chance
_FP8_MIN_NORMAL = 2.0**-6
_FP8_STEPS_PER_OCTAVE = 8
_FLOAT32_EXPONENT_BITS = 0x7F800000


class Dequantized(NamedTuple):
    """The float32 values of a quantized tensor, and how far each is from the next larger one."""

    values: torch.Tensor
    steps: torch.Tensor


def dequantize(codes: torch.Tensor, scales: torch.Tensor) -> Dequantized:
    """Returns the values of FP8 or int8 codes, whose `scales` broadcast to their shape."""
    numbers = codes.float()
    steps = torch.ones_like(numbers)
    if codes.is_floating_point():
        # The bits are masked because on a GPU, each child would first have to compile `exp2`.
        bits = numbers.abs().clamp(min=_FP8_MIN_NORMAL).view(torch.int32)
        octaves = (bits & _FLOAT32_EXPONENT_BITS).view(torch.float32)
        steps = octaves / _FP8_STEPS_PER_OCTAVE
    return Dequantized(numbers * scales, steps * scales.abs())


def without_rounding(actual: Dequantized, exact: Dequantized) -> torch.Tensor:
    """Returns the actual values, each moved toward the exact one by up to a step."""
    steps = torch.maximum(actual.steps, exact.steps)
    return actual.values - (actual.values - exact.values).clamp(-steps, steps)


def rounding_bias(actual: Dequantized, exact: Dequantized) -> float | None:
    """Returns the mean error in steps, if it leans to one side by more than chance explains.

    Errors may lean up or down, as with `floor`, or to or from zero, as with truncation.
    """
    steps = torch.maximum(actual.steps, exact.steps)
    errors = (actual.values - exact.values) / steps
    counts = errors.isfinite() & (exact.values != 0)
    errors = errors.clamp(-1, 1).where(counts, 0)
    outward_errors = errors.where(exact.values > 0, -errors)
    totals = [counts.sum().float(), errors.norm(), errors.sum(), outward_errors.sum()]
    num_errors, norm, upward_sum, outward_sum = torch.stack(totals).tolist()
    allowed_sum = _ALLOWED_BIAS * num_errors + _STANDARD_ERRORS * norm
    worst_sum = max(abs(upward_sum), abs(outward_sum))
    return worst_sum / num_errors if worst_sum > allowed_sum else None
