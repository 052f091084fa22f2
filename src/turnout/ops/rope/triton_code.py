"""Device code for `rope`. A program takes one token and one tile of the heads of either q or k."""

from typing import NamedTuple

import triton
import triton.language as tl

from turnout.ops.attention.cache import MIN_SCALE
from turnout.ops.chain_code import wait
from turnout.ops.fp8_code import round_to_fp8
from turnout.ops.quantized_linear.format import FP8_MAX

_FP8_MAX = tl.constexpr(FP8_MAX)
_MIN_SCALE = tl.constexpr(MIN_SCALE)


class Shape(NamedTuple):
    """The compile-time constants of the kernel."""

    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int
    amplitude: float
    interleaved: bool
    adjacent: bool
    norm_eps: float
    norm_unit_offset: bool
    cache_block: int
    tile: int  # heads
    pairs: int  # this and the next two are padded to powers of two
    strip: int  # columns of a head that are read together, past its rotary part
    width: int  # of a head


@triton.jit
def _angles(
    source: tl.tuple, pair: tl.tensor, SECTIONS: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """Returns the angle of each pair, for one token.

    A pair's axis comes from constants, not from a table, so that no load has to wait for another.
    """
    positions, axis_stride, frequencies = source
    position = tl.load(positions) + tl.zeros_like(pair)
    start = 0
    for axis in tl.static_range(1, len(SECTIONS)):
        start += SECTIONS[axis - 1]
        if S.interleaved:
            on_axis = (pair % len(SECTIONS) == axis) & (pair < len(SECTIONS) * SECTIONS[axis])
        else:
            on_axis = pair >= start
        position = tl.where(on_axis, tl.load(positions + axis * axis_stride), position)
    return position.to(tl.float32) * tl.load(frequencies + pair, pair < S.rotary_dim // 2, 0.0)


@triton.jit
def _strips(S: tl.constexpr) -> tl.tuple:
    """Returns the columns of a head that are not rotated, in strips, each with its mask."""
    COUNT: tl.constexpr = (S.head_dim - S.rotary_dim + S.strip - 1) // S.strip
    strips: tl.tuple = ()
    for index in tl.static_range(COUNT):
        columns = S.rotary_dim + index * S.strip + tl.arange(0, S.strip)[None, :]
        strips += ((columns, columns < S.head_dim),)
    return strips


@triton.jit
def _norm_factors(weights: tl.tensor, mask: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Returns the factors for some of a norm's weights, in float32."""
    factors = tl.load(weights, mask, 0.0).to(tl.float32)
    if S.norm_unit_offset:
        factors += 1.0
    return factors


@triton.jit
def _store_heads(
    cache: tl.tuple, where: tl.tuple, parts: tl.tuple, dims: tl.tuple, S: tl.constexpr
) -> None:
    """Writes a tile of heads to a cache, and quantizes them if it has scales.

    The heads come in `parts`, each with its columns and their mask in `dims`. Masked values are 0.
    """
    data, scales, static_scales = cache
    kv_head, row, mask = where
    if static_scales is not None:
        scale = tl.load(static_scales + kv_head, mask, 1.0)
    elif scales is not None:
        largest = tl.zeros(row.shape, tl.float32)
        for index in tl.static_range(len(parts)):
            magnitudes = tl.abs(parts[index].to(tl.float32))
            largest = tl.maximum(largest, tl.max(magnitudes, 1, keep_dims=True))
        scale = tl.maximum(largest / _FP8_MAX, _MIN_SCALE)
    if scales is not None:
        tl.store(scales + row, scale, mask)
    for index in tl.static_range(len(parts)):
        values = parts[index]
        if scales is not None:
            values = round_to_fp8(values.to(tl.float32) / scale)
        tl.store(data + row * S.head_dim + dims[index][0], values, mask & dims[index][1])


@triton.jit
def _rotate(
    rows: tl.tensor,
    mask: tl.tensor,
    weight: tl.tensor,
    source: tl.tuple,
    write: tl.tuple,
    key_cache: tl.tuple,
    value_cache: tl.tuple,
    SECTIONS: tl.constexpr,
    S: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Rotates the heads at `rows`, after a norm if there is a `weight`. `write` caches them."""
    pair = tl.arange(0, S.pairs)[None, :]
    is_pair = pair < S.rotary_dim // 2
    if S.adjacent:
        first = 2 * pair
        second = 2 * pair + 1
    else:
        first = pair
        second = pair + S.rotary_dim // 2
    strips = _strips(S)
    angle = _angles(source, pair, SECTIONS, S)
    if weight is not None:
        x_weight = _norm_factors(weight + first, is_pair, S)
        y_weight = _norm_factors(weight + second, is_pair, S)
        rest_weights = [_norm_factors(weight + strip[0], strip[1], S) for strip in strips]
    if NEXT:
        cos = tl.cos(angle) * S.amplitude
        sin = tl.sin(angle) * S.amplitude
    wait(NEXT)
    if write is not None:
        v, where = write
        dim = tl.arange(0, S.width)[None, :]
        values = tl.load(v + dim, mask & (dim < S.head_dim), 0.0)
    x = tl.load(rows + first, mask & is_pair, 0.0).to(tl.float32)
    y = tl.load(rows + second, mask & is_pair, 0.0).to(tl.float32)
    rest: tl.tuple = ()
    for index in tl.static_range(len(strips)):
        columns, is_column = strips[index]
        rest += (tl.load(rows + columns, mask & is_column, 0.0).to(tl.float32),)
    if not NEXT:  # with nothing to wait for, all the loads should be in flight first
        cos = tl.cos(angle) * S.amplitude
        sin = tl.sin(angle) * S.amplitude

    if weight is not None:
        squares = tl.sum(x * x + y * y, 1, keep_dims=True)
        if len(rest) > 0:
            rest_squares = rest[0] * rest[0]
            for index in tl.static_range(1, len(rest)):
                rest_squares += rest[index] * rest[index]
            squares += tl.sum(rest_squares, 1, keep_dims=True)
        scale = tl.rsqrt(squares / S.head_dim + S.norm_eps)
        x = x * scale * x_weight
        y = y * scale * y_weight
        normed: tl.tuple = ()
        for index in tl.static_range(len(rest)):
            columns, is_column = strips[index]
            normed += (rest[index] * scale * rest_weights[index],)
            tl.store(rows + columns, normed[index], mask & is_column)
        rest = normed
    x, y = x * cos - y * sin, y * cos + x * sin
    tl.store(rows + first, x, mask & is_pair)
    tl.store(rows + second, y, mask & is_pair)
    if write is not None:
        _store_heads(value_cache, where, (values,), ((dim, dim < S.head_dim),), S)
        rotated = (x, y)
        rotated_dims = ((first, is_pair), (second, is_pair))
        _store_heads(key_cache, where, rotated + rest, rotated_dims + strips, S)


@triton.jit(
    do_not_specialize=["axis_stride", "position_stride"],
    do_not_specialize_on_alignment=["slot_mapping", "key_static_scales", "value_static_scales"],
)
def rope_kernel(
    q: tl.tensor,
    k: tl.tensor,
    positions: tl.tensor,
    frequencies: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    v: tl.tensor,
    key_data: tl.tensor,
    key_scales: tl.tensor,
    key_static_scales: tl.tensor,
    value_data: tl.tensor,
    value_scales: tl.tensor,
    value_static_scales: tl.tensor,
    slot_mapping: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_stride: tl.tensor,
    v_head_stride: tl.tensor,
    axis_stride: tl.tensor,
    position_stride: tl.tensor,
    SECTIONS: tl.constexpr,
    S: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Rotates one tile of one token's heads."""
    Q_TILES: tl.constexpr = (S.heads + S.tile - 1) // S.tile
    TILES: tl.constexpr = Q_TILES + (S.kv_heads + S.tile - 1) // S.tile
    token = (tl.program_id(0) // TILES).to(tl.int64)
    tile = tl.program_id(0) % TILES
    source = (positions + token * position_stride, axis_stride, frequencies)
    head = (tile * S.tile + tl.arange(0, S.tile)[:, None]).to(tl.int64)
    if tile < Q_TILES:
        q_rows = q + token * q_stride + head * q_head_stride
        _rotate(q_rows, head < S.heads, q_weight, source, None, None, None, SECTIONS, S, NEXT)
    else:
        kv_head = head - Q_TILES * S.tile
        rows = k + token * k_stride + kv_head * k_head_stride
        mask = kv_head < S.kv_heads
        if slot_mapping is None:
            _rotate(rows, mask, k_weight, source, None, None, None, SECTIONS, S, NEXT)
        else:
            slot = tl.load(slot_mapping + token).to(tl.int64)
            head_block = slot // S.cache_block * S.kv_heads + kv_head
            cache_row = head_block * S.cache_block + slot % S.cache_block
            write_mask = kv_head < tl.where(slot >= 0, S.kv_heads, 0)
            v_rows = v + token * v_stride + kv_head * v_head_stride
            key_cache = (key_data, key_scales, key_static_scales)
            value_cache = (value_data, value_scales, value_static_scales)
            write = (v_rows, (kv_head, cache_row, write_mask))
            _rotate(rows, mask, k_weight, source, write, key_cache, value_cache, SECTIONS, S, NEXT)
