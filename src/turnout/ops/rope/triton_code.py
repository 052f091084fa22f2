"""Device code for `rope`. A program takes one token and one tile of the heads of either q or k."""

from typing import NamedTuple

import triton
import triton.language as tl

from turnout.ops.chain_code import wait


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int
    amplitude: float
    interleaved: bool
    adjacent: bool
    norm_eps: float
    cache_block: int
    tile: int  # heads
    pairs: int  # this and the next two are padded to powers of two
    rest: int  # of a head, past its rotary part
    width: int  # of a head


@triton.jit
def _angles(
    source: tl.tuple, pair: tl.tensor, SECTIONS: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """A pair's axis comes from constants, not from a table, so that no load has to wait for another."""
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
def _rotate(
    rows: tl.tensor,
    live: tl.tensor,
    weight: tl.tensor,
    source: tl.tuple,
    write: tl.tuple,
    SECTIONS: tl.constexpr,
    S: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Rotate the `live` heads at `rows`, after a norm if there is a `weight`. With `write`, also cache them."""
    pair, rest = tl.arange(0, S.pairs)[None, :], S.rotary_dim + tl.arange(0, S.rest)[None, :]
    is_pair, is_rest = pair < S.rotary_dim // 2, rest < S.head_dim
    if S.adjacent:
        first, second = 2 * pair, 2 * pair + 1
    else:
        first, second = pair, pair + S.rotary_dim // 2
    angle = _angles(source, pair, SECTIONS, S)
    if weight is not None:
        x_weight = tl.load(weight + first, is_pair, 0.0).to(tl.float32)
        y_weight = tl.load(weight + second, is_pair, 0.0).to(tl.float32)
    if NEXT:
        cos, sin = tl.cos(angle) * S.amplitude, tl.sin(angle) * S.amplitude
    wait(NEXT)
    if write is not None:
        v, copies, value_copies, copied = write
        dim = tl.arange(0, S.width)[None, :]
        values = tl.load(v + dim, live & (dim < S.head_dim))
    x = tl.load(rows + first, live & is_pair, 0.0).to(tl.float32)
    y = tl.load(rows + second, live & is_pair, 0.0).to(tl.float32)
    if S.rotary_dim < S.head_dim:
        z = tl.load(rows + rest, live & is_rest, 0.0).to(tl.float32)
    if not NEXT:  # with nothing to wait for, all the loads should be in flight first
        cos, sin = tl.cos(angle) * S.amplitude, tl.sin(angle) * S.amplitude

    if weight is not None:
        squares = tl.sum(x * x + y * y, 1, keep_dims=True)
        if S.rotary_dim < S.head_dim:
            squares += tl.sum(z * z, 1, keep_dims=True)
        scale = tl.rsqrt(squares / S.head_dim + S.norm_eps)
        x, y = x * scale * x_weight, y * scale * y_weight
        if S.rotary_dim < S.head_dim:
            z *= scale * tl.load(weight + rest, is_rest, 0.0).to(tl.float32)
            tl.store(rows + rest, z, live & is_rest)
    x, y = x * cos - y * sin, y * cos + x * sin
    tl.store(rows + first, x, live & is_pair)
    tl.store(rows + second, y, live & is_pair)
    if write is not None:
        tl.store(value_copies + dim, values, copied & (dim < S.head_dim))
        tl.store(copies + first, x, copied & is_pair)
        tl.store(copies + second, y, copied & is_pair)
        if S.rotary_dim < S.head_dim:
            tl.store(copies + rest, z, copied & is_rest)


@triton.jit(
    do_not_specialize=["axis_stride", "position_stride"],
    do_not_specialize_on_alignment=["slot_mapping"],
)
def rope_kernel(
    q: tl.tensor,
    k: tl.tensor,
    positions: tl.tensor,
    frequencies: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    v: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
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
    Q_TILES: tl.constexpr = (S.heads + S.tile - 1) // S.tile
    TILES: tl.constexpr = Q_TILES + (S.kv_heads + S.tile - 1) // S.tile
    token, tile = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(0) % TILES
    source = (positions + token * position_stride, axis_stride, frequencies)
    head = (tile * S.tile + tl.arange(0, S.tile)[:, None]).to(tl.int64)
    if tile < Q_TILES:
        _rotate(
            q + token * q_stride + head * q_head_stride,
            head < S.heads,
            q_weight,
            source,
            None,
            SECTIONS,
            S,
            NEXT,
        )
    else:
        kv_head = head - Q_TILES * S.tile
        rows, live = k + token * k_stride + kv_head * k_head_stride, kv_head < S.kv_heads
        if slot_mapping is None:
            _rotate(rows, live, k_weight, source, None, SECTIONS, S, NEXT)
        else:
            slot = tl.load(slot_mapping + token).to(tl.int64)
            place = (
                (slot // S.cache_block * S.kv_heads + kv_head) * S.cache_block
                + slot % S.cache_block
            ) * S.head_dim
            cached = kv_head < tl.where(slot >= 0, S.kv_heads, 0)
            write = (
                v + token * v_stride + kv_head * v_head_stride,
                key_cache + place,
                value_cache + place,
                cached,
            )
            _rotate(rows, live, k_weight, source, write, SECTIONS, S, NEXT)
