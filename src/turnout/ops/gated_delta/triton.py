"""Gated DeltaNet in Triton: one fused kernel for decode, and four for a chunked prefill."""

from functools import partial
from typing import Any, NamedTuple

import torch

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.gated_delta.op import (
    GATED_DELTA,
    GatedDeltaSpec,
    GatedDeltaState,
    GatedDeltaWeights,
    StateSequences,
    check_arguments,
)
from turnout.ops.launch import (
    FLOATS,
    Next,
    next_power_of_two,
    options,
    pipeline_stages,
    shrink_to_fit,
    triton_kernel,
)
from turnout.ops.quantize.format import FP8_GROUPS, Activations
from turnout.ops.quantize.output import unpack_output
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform

_MIN_WIDTH = 16  # of a matrix product
_MAX_CHUNK = 32


class Tiles(NamedTuple):
    """The tile sizes of a prefill."""

    chunk: int  # tokens
    columns: int  # of a head's state, in one program of the scan
    stages: int


def _width(size: int) -> int:
    return max(next_power_of_two(size), _MIN_WIDTH)


def _operand_dtype(spec: GatedDeltaSpec) -> torch.dtype:
    """Returns the dtype of a prefill's products, which is more precise than a 16-bit model's.

    Where keys repeat, rounding errors add up over a chunk to several times a single one.
    """
    return torch.float16 if spec.dtype == torch.bfloat16 else torch.float32


def _splits_operands(spec: GatedDeltaSpec, platform: Platform) -> bool:
    """Returns whether float32 operands go to tensor cores as two bfloat16 parts each."""
    return spec.dtype == torch.float16 and platform.kind in ("cuda", "rocm") and platform.bfloat16


def choose_tiles(spec: GatedDeltaSpec, platform: Platform) -> Tiles:
    """Returns the fastest tiles on an H100, shrunk to fit this device's shared memory."""
    # With fewer stages, two programs of a long scan can share a processor while others are idle.
    tiles = Tiles(chunk=_MAX_CHUNK, columns=64, stages=6)
    if _splits_operands(spec, platform):
        tiles = Tiles(chunk=16, columns=64, stages=3)
    elif _operand_dtype(spec) == torch.float32 or platform.arch == "sm_75":
        # Triton uses no tensor cores there, and large tiles then take long to compile.
        tiles = Tiles(chunk=16, columns=16, stages=2)
    columns = min(tiles.columns, _width(spec.value_dim))
    tiles = tiles._replace(columns=columns, stages=pipeline_stages(tiles.stages, platform))
    return shrink_to_fit(tiles, platform, partial(_shared_bytes, spec), _halve_chunk)


def _halve_chunk(tiles: Tiles) -> Tiles | None:
    return tiles._replace(chunk=tiles.chunk // 2) if tiles.chunk > _MIN_WIDTH else None


def _shared_bytes(spec: GatedDeltaSpec, tiles: Tiles) -> int:
    """Returns an upper bound of the scan's shared memory: its stages, and room for the state."""
    key_width = _width(spec.key_dim)
    stage = tiles.chunk * (2 * key_width + 2 * tiles.chunk + tiles.columns)
    return (tiles.stages * stage + key_width * tiles.columns) * _operand_dtype(spec).itemsize


def scratch_bytes_per_token(key_heads: int, value_heads: int, key_dim: int, value_dim: int) -> int:
    """Returns the most memory that a prefill allocates for each token, in any dtype."""
    value_head_size = _width(value_dim) + 2 * _MAX_CHUNK + 3  # V, then T and P, and the factors
    size = 2 * key_heads * _width(key_dim) + value_heads * value_head_size
    return size * torch.float32.itemsize


def _shape_for(spec: GatedDeltaSpec, platform: Platform) -> Any:
    """Returns the compile-time constants of the kernels, as a `triton_code.Shape`."""
    from turnout.ops.gated_delta.triton_code import Shape

    return Shape(
        key_heads=spec.key_heads,
        value_heads=spec.value_heads,
        key_dim=spec.key_dim,
        value_dim=spec.value_dim,
        key_width=_width(spec.key_dim),
        value_width=_width(spec.value_dim),
        channels=spec.channels,
        taps=spec.conv_kernel_size,
        taps_width=next_power_of_two(spec.conv_kernel_size),
        norm_eps=spec.norm_eps,
        query_scale=spec.key_dim**-0.5,
        split_operands=_splits_operands(spec, platform),
    )


def _build_decode(spec: GatedDeltaSpec, device: Device) -> Function:
    from turnout.ops.gated_delta.triton_decode_code import decode_kernel

    shape = _shape_for(spec, device.platform)
    # With more threads than a head has values, Triton repeats the convolution in every thread.
    warps = 2 if device.platform.kind == "rocm" else 4
    launch_options = options(device.platform, Next.AT_ONCE, warps)

    def decode(
        qkv: torch.Tensor,
        z: torch.Tensor,
        b: torch.Tensor,
        a: torch.Tensor,
        weights: GatedDeltaWeights,
        state: GatedDeltaState,
        seqs: StateSequences,
        out: Activations,
    ) -> None:
        num_seqs = check_arguments(spec, qkv, z, b, a, weights, state, seqs, out)
        decode_kernel[(num_seqs * spec.value_heads,)](
            qkv, z, b, a, *weights, *state, seqs.slots, seqs.seq_lens, *unpack_output(out),
            qkv.stride(0), z.stride(0), b.stride(0), a.stride(0),
            state.conv.stride(0), state.recurrent.stride(0), shape, **launch_options,
        )  # fmt: skip

    return decode


def _build_prefill(spec: GatedDeltaSpec, device: Device) -> Function:
    from turnout.ops.gated_delta import triton_prefill_code as code

    platform = device.platform
    shape = _shape_for(spec, device.platform)
    tiles = choose_tiles(spec, platform)
    dtype = _operand_dtype(spec)
    result_dtype = torch.bfloat16 if dtype == torch.float16 else dtype  # it needs no scale
    chunk_options = options(platform, Next.AT_ONCE, warps=2)
    scan_options = options(platform, Next.LATE)
    norm_options = options(platform, Next.AT_ONCE)
    conv_heads = 2 * spec.key_heads + spec.value_heads
    scan_programs = spec.value_heads * shape.value_width // tiles.columns

    def prefill(
        qkv: torch.Tensor,
        z: torch.Tensor,
        b: torch.Tensor,
        a: torch.Tensor,
        weights: GatedDeltaWeights,
        state: GatedDeltaState,
        seqs: StateSequences,
        out: Activations,
    ) -> None:
        num_seqs = check_arguments(spec, qkv, z, b, a, weights, state, seqs, out)
        tokens = qkv.shape[0]
        lengths = (seqs.seq_lens, seqs.cu_seqlens)
        chunks = tokens // tiles.chunk + num_seqs  # enough for any lengths, so a graph can hold it
        queries_and_keys = qkv.new_empty((2 * spec.key_heads, tokens, shape.key_width), dtype=dtype)
        values = qkv.new_empty((spec.value_heads, tokens, shape.value_width), dtype=dtype)
        triangles = qkv.new_empty((spec.value_heads, tokens, 2 * tiles.chunk), dtype=dtype)
        factors = qkv.new_empty((spec.value_heads, chunks, 3 * tiles.chunk), dtype=torch.float32)
        results = values.view(result_dtype)

        code.conv_kernel[(conv_heads, chunks)](
            qkv, weights.conv, state.conv, seqs.slots, *lengths, queries_and_keys, values,
            factors, qkv.stride(0), state.conv.stride(0), tokens, num_seqs,
            shape, tiles.chunk, **chunk_options,
        )  # fmt: skip
        code.solve_kernel[(spec.value_heads, chunks)](
            queries_and_keys, b, a, weights.a_log, weights.dt_bias, *lengths, triangles, factors,
            b.stride(0), a.stride(0), tokens, num_seqs, shape, tiles.chunk, **chunk_options,
        )  # fmt: skip
        code.scan_kernel[(scan_programs, num_seqs)](
            queries_and_keys, values, triangles, factors, results,
            state.recurrent, seqs.slots, *lengths, state.recurrent.stride(0), tokens, chunks,
            shape, tiles.chunk, tiles.columns, tiles.stages, **scan_options,
        )  # fmt: skip
        code.gated_norm_kernel[(spec.value_heads, chunks)](
            results, z, weights.norm, *lengths, *unpack_output(out), z.stride(0), tokens, num_seqs,
            shape, tiles.chunk, **norm_options,
        )  # fmt: skip

    return prefill


KERNEL = triton_kernel(
    op=GATED_DELTA,
    build=lambda spec, device: (_build_decode if spec.decode else _build_prefill)(spec, device),
    handles=dict(
        dtype=FLOATS,
        key_heads=ANY,
        value_heads=ANY,
        key_dim=range(1, 257),
        value_dim=range(1, 257),
        conv_kernel_size=range(1, 9),
        norm_eps=ANY,
        decode=ANY,
        output_format=(None, FP8_GROUPS),
    ),
    variants=lambda spec, platform: (2,),
)
