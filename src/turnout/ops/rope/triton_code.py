"""Device code for `rope`. A program takes one token and one tile of the heads of either q or k."""

import triton
import triton.language as tl


@triton.jit
def _position_of_pairs(
    positions: tl.tensor, axis_stride: tl.tensor, pair: tl.tensor, SECTIONS: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tl.tensor:
    """The axis comes from constants, not from a table, so that no load has to wait for another."""
    position = tl.load(positions) + tl.zeros_like(pair)
    start = 0
    for axis in tl.static_range(1, len(SECTIONS)):
        start += SECTIONS[axis - 1]
        if INTERLEAVED:
            on_axis = (pair % len(SECTIONS) == axis) & (pair < len(SECTIONS) * SECTIONS[axis])
        else:
            on_axis = pair >= start
        position = tl.where(on_axis, tl.load(positions + axis * axis_stride), position)
    return position


@triton.jit(do_not_specialize=["axis_stride", "position_stride"], do_not_specialize_on_alignment=["slot_mapping"])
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
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    AMPLITUDE: tl.constexpr,
    SECTIONS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ADJACENT: tl.constexpr,
    NORM_EPS: tl.constexpr,
    CACHE_BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    PAIRS: tl.constexpr,  # this and the next two are sizes padded to powers of two
    REST: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    Q_TILES: tl.constexpr = (HEADS + TILE - 1) // TILE
    TILES: tl.constexpr = Q_TILES + (KV_HEADS + TILE - 1) // TILE
    token, tile = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(0) % TILES
    is_key = tile >= Q_TILES
    head = (tl.where(is_key, tile - Q_TILES, tile) * TILE + tl.arange(0, TILE)[:, None]).to(tl.int64)
    live = head < tl.where(is_key, KV_HEADS, HEADS)
    base = k + token * k_stride if is_key else q + token * q_stride
    rows = base + head * tl.where(is_key, k_head_stride, q_head_stride)

    pair = tl.arange(0, PAIRS)[None, :]
    is_pair = pair < ROTARY_DIM // 2
    if ADJACENT:
        first, second = 2 * pair, 2 * pair + 1
    else:
        first, second = pair, pair + ROTARY_DIM // 2
    x = tl.load(rows + first, live & is_pair, 0.0).to(tl.float32)
    y = tl.load(rows + second, live & is_pair, 0.0).to(tl.float32)
    rest = ROTARY_DIM + tl.arange(0, REST)[None, :]
    is_rest = rest < HEAD_DIM
    if ROTARY_DIM < HEAD_DIM:
        z = tl.load(rows + rest, live & is_rest, 0.0).to(tl.float32)
    if CACHE_BLOCK is not None:  # loaded now, so that these loads are in flight beside the others
        slot = tl.load(slot_mapping + token).to(tl.int64)
        dim = tl.arange(0, WIDTH)[None, :]
        has_value = (head < tl.where(is_key, KV_HEADS, 0)) & (dim < HEAD_DIM)
        values = tl.load(v + token * v_stride + head * v_head_stride + dim, has_value)
    if NORM_EPS is not None:
        weight = k_weight if is_key else q_weight
        x_weight = tl.load(weight + first, is_pair, 0.0).to(tl.float32)
        y_weight = tl.load(weight + second, is_pair, 0.0).to(tl.float32)

    position = _position_of_pairs(positions + token * position_stride, axis_stride, pair, SECTIONS, INTERLEAVED)
    angle = position.to(tl.float32) * tl.load(frequencies + pair, is_pair, 0.0)
    cos, sin = tl.cos(angle) * AMPLITUDE, tl.sin(angle) * AMPLITUDE

    if NORM_EPS is not None:
        squares = tl.sum(x * x + y * y, 1, keep_dims=True)
        if ROTARY_DIM < HEAD_DIM:
            squares += tl.sum(z * z, 1, keep_dims=True)
        scale = tl.rsqrt(squares / HEAD_DIM + NORM_EPS)
        x, y = x * scale * x_weight, y * scale * y_weight
        if ROTARY_DIM < HEAD_DIM:
            z *= scale * tl.load(weight + rest, is_rest, 0.0).to(tl.float32)
            tl.store(rows + rest, z, live & is_rest)
    x, y = x * cos - y * sin, y * cos + x * sin
    tl.store(rows + first, x, live & is_pair)
    tl.store(rows + second, y, live & is_pair)

    if CACHE_BLOCK is not None:
        cached = head < tl.where(is_key & (slot >= 0), KV_HEADS, 0)
        place = ((slot // CACHE_BLOCK * KV_HEADS + head) * CACHE_BLOCK + slot % CACHE_BLOCK) * HEAD_DIM
        tl.store(key_cache + place + first, x, cached & is_pair)
        tl.store(key_cache + place + second, y, cached & is_pair)
        if ROTARY_DIM < HEAD_DIM:
            tl.store(key_cache + place + rest, z, cached & is_rest)
        tl.store(value_cache + place + dim, values, cached & (dim < HEAD_DIM))
