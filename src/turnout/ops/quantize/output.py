"""The `out` argument that a step's decodes and prefills share, plain or quantized to 8 bits.

The decodes get a view of its first tokens, so the groups of its scales may have any stride.
"""

import torch
from torch.nn.functional import pad

from turnout.ops.launch import check_tensor
from turnout.ops.quantize.format import (
    ActivationFormat,
    Activations,
    QuantizedActivations,
    empty_activations,
    quantize_activations,
)
from turnout.ops.quantized_linear.format import CODE_DTYPES


def check_output(
    out: Activations, form: ActivationFormat | None, dtype: torch.dtype, *shape: int
) -> None:
    """Raises ValueError for an `out` that a kernel would write wrongly.

    `dtype` and `shape` describe it as it is without quantization.
    """
    if form is None and isinstance(out, torch.Tensor):
        check_tensor("out", out, dtype, *shape, contiguous_dims=len(shape))
    elif form is not None and isinstance(out, QuantizedActivations):
        tokens = shape[0]
        size = torch.Size(shape[1:]).numel()
        code_dtype = CODE_DTYPES[form.code_type]
        check_tensor("out.codes", out.codes, code_dtype, tokens, size, contiguous_dims=2)
        check_tensor("out.scales", out.scales, torch.float32, form.groups(size), tokens)
    else:
        raise ValueError("out must be quantized exactly where the spec asks for it")


def full_output(
    shape: tuple[int, ...],
    value: float,
    form: ActivationFormat | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Activations:
    """Returns an `out` in which every value, or every code and scale, is `value`."""
    if form is None:
        return torch.full(shape, value, dtype=dtype, device=device)
    out = empty_activations(form, shape[0], torch.Size(shape[1:]).numel(), device)
    out.codes.fill_(value)
    out.scales.fill_(value)
    return out


def first_tokens(out: Activations, count: int) -> Activations:
    """Returns a view of the first tokens of an `out`."""
    if isinstance(out, QuantizedActivations):
        return QuantizedActivations(out.codes[:count], out.scales[:, :count])
    return out[:count]


def unpack_output(out: Activations) -> tuple[torch.Tensor, torch.Tensor | None, int | None]:
    """Returns `out` as kernels take it: its values or codes, its scales and their stride."""
    if isinstance(out, QuantizedActivations):
        return out.codes.view(torch.uint8), out.scales, out.scales.stride(0)
    return out, None, None


def write_output(
    out: Activations,
    values: torch.Tensor,
    form: ActivationFormat | None,
    seq_lens: torch.Tensor,
    cu_seqlens: torch.Tensor,
) -> None:
    """Writes `values` into `out` in PyTorch. Rows of padding stay as they are."""
    rows = torch.arange(len(values), dtype=torch.int32, device=values.device)
    sequence = torch.searchsorted(cu_seqlens[1:], rows, right=True)
    is_token = pad(seq_lens, (0, 1))[sequence] > 0  # rows may follow the last sequence
    if isinstance(out, torch.Tensor):
        out_rows = out.flatten(1)
        out_rows.copy_(torch.where(is_token[:, None], values.flatten(1), out_rows))
        return
    assert form is not None
    quantized = quantize_activations(values.flatten(1), form)
    out_codes = out.codes.view(torch.uint8)
    new_codes = quantized.codes.view(torch.uint8)
    out_codes.copy_(torch.where(is_token[:, None], new_codes, out_codes))
    out.scales.copy_(torch.where(is_token, quantized.scales, out.scales))
