"""Device code for `rope`. A program takes one token and one tile of the heads of either q or k."""

from typing import NamedTuple

import triton
import triton.language as tl

from turnout.ops.chain_code import wait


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
    cache_block: int
    tile: int  # heads
    pairs: int  # this and the next two are padded to powers of two
    rest: int  # of a head, past its rotary part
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
def _rotate(
    rows: tl.tensor,
    mask: tl.tensor,
    weight: tl.tensor,
    source: tl.tuple,
    write: tl.tuple,
    SECTIONS: tl.constexpr,
    S: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Rotates the heads at `rows`, after a norm if there is a `weight`. `write` caches them."""
    pair = tl.arange(0, S.pairs)[None, :]
    rest = S.rotary_dim + tl.arange(0, S.rest)[None, :]
    is_pair = pair < S.rotary_dim // 2
    is_rest = rest < S.head_dim
    if S.adjacent:
        first = 2 * pair
        second = 2 * pair + 1
    else:
        first = pair
        second = pair + S.rotary_dim // 2
    angle = _angles(source, pair, SECTIONS, S)
    if weight is not None:
        x_weight = tl.load(weight + first, is_pair, 0.0).to(tl.float32)
        y_weight = tl.load(weight + second, is_pair, 0.0).to(tl.float32)
    if NEXT:
        cos = tl.cos(angle) * S.amplitude
        sin = tl.sin(angle) * S.amplitude
    wait(NEXT)
    if write is not None:
        v, key_slots, value_slots, write_mask = write
        dim = tl.arange(0, S.width)[None, :]
        values = tl.load(v + dim, mask & (dim < S.head_dim))
    x = tl.load(rows + first, mask & is_pair, 0.0).to(tl.float32)
    y = tl.load(rows + second, mask & is_pair, 0.0).to(tl.float32)
    if S.rotary_dim < S.head_dim:
        z = tl.load(rows + rest, mask & is_rest, 0.0).to(tl.float32)
    if not NEXT:  # with nothing to wait for, all the loads should be in flight first
        cos = tl.cos(angle) * S.amplitude
        sin = tl.sin(angle) * S.amplitude

    if weight is not None:
        squares = tl.sum(x * x + y * y, 1, keep_dims=True)
        if S.rotary_dim < S.head_dim:
            squares += tl.sum(z * z, 1, keep_dims=True)
        scale = tl.rsqrt(squares / S.head_dim + S.norm_eps)
        x = x * scale * x_weight
        y = y * scale * y_weight
        if S.rotary_dim < S.head_dim:
            z *= scale * tl.load(weight + rest, is_rest, 0.0).to(tl.float32)
            tl.store(rows + rest, z, mask & is_rest)
    x, y = x * cos - y * sin, y * cos + x * sin
    tl.store(rows + first, x, mask & is_pair)
    tl.store(rows + second, y, mask & is_pair)
    if write is not None:
        tl.store(value_slots + dim, values, write_mask & (dim < S.head_dim))
        tl.store(key_slots + first, x, write_mask & is_pair)
        tl.store(key_slots + second, y, write_mask & is_pair)
        if S.rotary_dim < S.head_dim:
            tl.store(key_slots + rest, z, write_mask & is_rest)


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
    """Rotates one tile of one token's heads."""
    Q_TILES: tl.constexpr = (S.heads + S.tile - 1) // S.tile
    TILES: tl.constexpr = Q_TILES + (S.kv_heads + S.tile - 1) // S.tile
    token = (tl.program_id(0) // TILES).to(tl.int64)
    tile = tl.program_id(0) % TILES
    source = (positions + token * position_stride, axis_stride, frequencies)
    head = (tile * S.tile + tl.arange(0, S.tile)[:, None]).to(tl.int64)
    if tile < Q_TILES:
        q_rows = q + token * q_stride + head * q_head_stride
        _rotate(q_rows, head < S.heads, q_weight, source, None, SECTIONS, S, NEXT)
    else:
        kv_head = head - Q_TILES * S.tile
        rows = k + token * k_stride + kv_head * k_head_stride
        mask = kv_head < S.kv_heads
        if slot_mapping is None:
            _rotate(rows, mask, k_weight, source, None, SECTIONS, S, NEXT)
        else:
            slot = tl.load(slot_mapping + token).to(tl.int64)
            head_block = slot // S.cache_block * S.kv_heads + kv_head
            offset = (head_block * S.cache_block + slot % S.cache_block) * S.head_dim
            write_mask = kv_head < tl.where(slot >= 0, S.kv_heads, 0)
            v_rows = v + token * v_stride + kv_head * v_head_stride
            write = (v_rows, key_cache + offset, value_cache + offset, write_mask)
            _rotate(rows, mask, k_weight, source, write, SECTIONS, S, NEXT)
