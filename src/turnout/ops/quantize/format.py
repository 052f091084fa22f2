"""The form of 8-bit activations.

    x[t, k] = code[t, k] * scale[k // group_size, t]

Scales are dynamic: each maps its group's largest magnitude to the largest code. No scale is shared
between tokens, so a token's result does not depend on the others in its batch.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch.nn.functional import pad

from turnout.ops.launch import ceil_div, check_tensor
from turnout.ops.quantized_linear.format import CODE_DTYPES, FP8_MAX

ActivationType = Literal["fp8", "int8"]
ACTIVATION_TYPES: tuple[ActivationType, ...] = ("fp8", "int8")
GROUP_SIZES = (None, 32, 64, 128)  # those that the kernels take
MAX_CODES = {"fp8": FP8_MAX, "int8": 127.0}
MIN_MAGNITUDE = 1e-12  # stands in for a smaller one, so that a group of zeros has a scale


@dataclass(frozen=True)
class ActivationFormat:
    """How activations are quantized."""

    code_type: ActivationType
    group_size: int | None = None  # the values of a token that share a scale; None for all of them

    def groups(self, size: int) -> int:
        """Returns the number of scales of a token with `size` values. The last may have fewer."""
        return ceil_div(size, self.group_size) if self.group_size else 1


# Per-token-group FP8, which a product or attention can quantize to. A tile holds whole groups of
# these, but never a whole token.
FP8_GROUP_SIZE = 128
FP8_GROUPS = ActivationFormat("fp8", FP8_GROUP_SIZE)
ACTIVATION_FORMATS = tuple(
    ActivationFormat(code_type, group_size)
    for code_type in ACTIVATION_TYPES
    for group_size in GROUP_SIZES
)


class QuantizedActivations(NamedTuple):
    """The tensors of a batch of 8-bit activations. Only attention's scales may be strided."""

    codes: torch.Tensor  # [tokens, size], in E4M3 or int8
    scales: torch.Tensor  # float32 [groups, tokens]


# What a linear layer takes: [tokens, size] in the model's dtype, or the same quantized to 8 bits.
Activations = torch.Tensor | QuantizedActivations


def empty_activations(
    form: ActivationFormat, tokens: int, size: int, device: torch.device
) -> QuantizedActivations:
    """Allocates the tensors of a batch."""
    codes = torch.empty(tokens, size, dtype=CODE_DTYPES[form.code_type], device=device)
    scales = torch.empty(form.groups(size), tokens, dtype=torch.float32, device=device)
    return QuantizedActivations(codes, scales)


def check_activations(
    form: ActivationFormat, size: int, codes: torch.Tensor, scales: torch.Tensor
) -> None:
    """Raises ValueError for activations that a kernel would misread."""
    tokens = codes.shape[0]
    check_tensor("codes", codes, CODE_DTYPES[form.code_type], tokens, size, contiguous_dims=2)
    check_tensor("scales", scales, torch.float32, form.groups(size), tokens, contiguous_dims=2)


def quantize_activations(x: torch.Tensor, form: ActivationFormat) -> QuantizedActivations:
    """Rounds x [tokens, size] to the nearest codes, in plain PyTorch."""
    tokens, size = x.shape
    groups = form.groups(size)
    group_size = form.group_size or size
    grouped = pad(x.float(), (0, groups * group_size - size)).view(tokens, groups, group_size)

    max_code = MAX_CODES[form.code_type]
    scales = grouped.abs().amax(2).clamp(min=MIN_MAGNITUDE) / max_code
    values = (grouped / scales[:, :, None]).flatten(1)[:, :size].clamp(-max_code, max_code)
    if form.code_type == "int8":
        values = values.round()
    codes = values.to(CODE_DTYPES[form.code_type])
    return QuantizedActivations(codes.contiguous(), scales.T.contiguous())


def expand_scales(scales: torch.Tensor, form: ActivationFormat | None, size: int) -> torch.Tensor:
    """Returns the scales in a shape that broadcasts to their codes, [tokens, size]."""
    if form is None or form.group_size is None:
        return scales.T
    return scales.T.repeat_interleave(form.group_size, dim=1)[:, :size]


def dequantize_activations(x: QuantizedActivations, form: ActivationFormat) -> torch.Tensor:
    """Returns the activations as float32 [tokens, size]."""
    return x.codes.float() * expand_scales(x.scales, form, x.codes.shape[1])
