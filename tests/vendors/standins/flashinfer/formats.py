"""Where each value lies in FlashInfer's buffers, for its public helpers and for its kernels."""

import enum
import functools
import os

import torch

E2M1 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
# Where the SM90 interleave puts each bit of a word of eight weights.
SM90_BITS = (6, 7, 8, 15, 22, 23, 24, 31, 3, 4, 5, 12, 19, 20, 21, 28)
SM90_BITS += (0, 1, 2, 9, 16, 17, 18, 25, 13, 10, 11, 14, 29, 26, 27, 30)


class SfLayout(enum.IntEnum):
    layout_128x4 = 0
    layout_8x4 = 1
    layout_linear = 2


def require(condition, message):
    if not condition:
        raise RuntimeError(f"Check failed: {message}")


def require_tensor(name, tensor, dtype, *shape):
    found = tensor.dtype, tuple(tensor.shape), tensor.is_contiguous()
    require(
        found == (dtype, shape, True), f"{name} must be contiguous {dtype} {shape}, not {found}"
    )


def require_chip(*archs):
    require(os.environ["STAND_IN_ARCH"] in archs, f"no kernel for {os.environ['STAND_IN_ARCH']}")


def powers(scales):
    """Each E8M0 byte, for the 32 values that it scales."""
    return torch.exp2(scales.view(torch.uint8).double() - 127).float().repeat_interleave(32, dim=-1)


def from_mxfp4(packed, scales):
    codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)
    return E2M1.index_select(0, codes.flatten().int()).view(codes.shape) * powers(scales)


def to_mxfp8(values):
    """The scale is rounded up, so that no value of a block overflows."""
    largest = values.float().unflatten(-1, (-1, 32)).abs().amax(-1)
    scales = (torch.log2(largest.double() / 448).ceil() + 127).clamp(0, 254).to(torch.uint8)
    return (values.double() / powers(scales)).float().to(torch.float8_e4m3fn), scales


def shuffled_places(rows):
    """The new place of each row, for an epilogue tile of 128."""
    row = torch.arange(rows)
    return row // 32 * 32 + row % 4 * 8 + row % 32 // 4


def swizzled_places(rows, columns):
    """The offset of each scale in tiles of 128 rows by 4 columns, and the size of the whole."""
    row = torch.arange(rows)[:, None]
    column = torch.arange(columns)
    width = -(-columns // 4) * 4
    places = (
        row // 128 * 128 * width
        + column // 4 * 512
        + row % 32 * 16
        + row % 128 // 32 * 4
        + column % 4
    )
    return places, -(-rows // 128) * 128 * width


def unswizzled(scales, rows, columns):
    places, size = swizzled_places(rows, columns)
    require(scales.view(torch.uint8).numel() == size, "the scales must fill whole tiles")
    return scales.view(torch.uint8).flatten()[places]


def folded_places(rows, columns):
    """Returns each scale's offset for SM90, where 16 bytes hold 4 scales of 4 rows, 16 apart."""
    row = torch.arange(rows)[:, None]
    column = torch.arange(columns)
    return (
        row // 64 * 64 * columns
        + column // 4 * 256
        + row % 16 * 16
        + row % 64 // 16 * 4
        + column % 4
    )


@functools.cache
def sm90_sources(rows, columns):
    """Returns the source offset of each byte of the interleaved matrix, before its bits move."""
    row = torch.arange(rows)[:, None]
    column = torch.arange(columns)
    instruction = column % 32 // 16 * 2 + row % 16 // 8
    from_row = row // 16 * 16 + row % 8 + column % 2 * 8
    from_column = column // 32 * 32 + instruction * 8 + column % 16 // 4 + column % 4 // 2 * 4
    return from_row * columns + from_column


def moved_bits(packed, moves):
    words = packed.contiguous().view(torch.int32)
    return sum((words >> old & 1) << new for old, new in moves).view(torch.uint8)


def from_sm90(packed):
    plain = packed.new_zeros(packed.numel())
    plain[sm90_sources(*packed.shape)] = moved_bits(packed, zip(SM90_BITS, range(32), strict=True))
    return plain.view(packed.shape)


def interleave_moe_weights_for_sm90_mixed_gemm(weight, quant_type="fp4"):
    require_chip("sm_90")
    require(
        weight.ndim == 3 and weight.dtype == torch.uint8 and quant_type == "fp4",
        "3-D packed FP4 weights",
    )
    require(
        weight.shape[1] % 16 == 0 and weight.shape[2] % 32 == 0, "n divisible by 16, and K by 64"
    )
    return moved_bits(weight.flatten(1)[:, sm90_sources(*weight.shape[1:])], enumerate(SM90_BITS))


def interleave_moe_scales_for_sm90_mixed_gemm(scales, group_size=32):
    require(
        scales.ndim == 3 and scales.dtype == torch.uint8 and group_size == 32, "3-D E8M0 scales"
    )
    experts, rows, columns = scales.shape
    require(rows % 64 == 0 and columns % 4 == 0, "rows divisible by 64, and K by 128")
    folded = scales.new_zeros(experts, rows * columns)
    folded[:, folded_places(rows, columns)] = scales
    return folded.view(experts, rows // 64, columns // 4, 16, 16)


def block_scale_interleave(unswizzled_sf, *, out=None):
    require(
        unswizzled_sf.dtype == torch.uint8 and unswizzled_sf.is_contiguous() and out is None,
        "contiguous bytes",
    )
    places, size = swizzled_places(*unswizzled_sf.shape[-2:])
    swizzled = unswizzled_sf.new_zeros(*unswizzled_sf.shape[:-2], size)
    swizzled[..., places] = unswizzled_sf
    return swizzled.flatten()


def shuffle_matrix_a(input_tensor, epilogue_tile_m):
    require(
        input_tensor.ndim == 2 and len(input_tensor) % 32 == 0,
        "a matrix with a multiple of 32 rows",
    )
    require(epilogue_tile_m % 128 == 0, "the kernels read the order of a tile of 128")
    return input_tensor[shuffled_places(len(input_tensor)).argsort()]


def shuffle_matrix_sf_a(input_tensor, epilogue_tile_m, num_elts_per_sf=16):
    require(len(input_tensor) % 128 == 0, "a multiple of 128 rows")
    return block_scale_interleave(shuffle_matrix_a(input_tensor, epilogue_tile_m))


def mxfp8_quantize(
    input,
    is_sf_swizzled_layout=True,
    alignment=32,
    enable_pdl=None,
    backend="auto",
    sf_swizzle_layout=None,
    *,
    batch_invariant=False,
):
    require_chip("sm_100", "sm_103", "sm_120", "sm_121")
    require(
        input.dtype in (torch.bfloat16, torch.float16) and input.is_contiguous(),
        "contiguous 16-bit input",
    )
    require(input.shape[-1] % 32 == 0 and sf_swizzle_layout is None, "whole blocks")
    values, scales = to_mxfp8(torch.nn.functional.pad(input, (0, -input.shape[-1] % alignment)))
    return values, block_scale_interleave(scales) if is_sf_swizzled_layout else scales.flatten()
