"""Device code that gathers each expert's activations into consecutive rows."""

import triton
import triton.language as tl

from turnout.ops.chain_code import wait
from turnout.ops.moe.routing_code import count_tiles, find_tile


@triton.jit(do_not_specialize=["tokens"])
def gather_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    out_codes: tl.tensor,
    out_scales: tl.tensor,
    pair_rows: tl.tensor,
    tile_experts: tl.tensor,
    num_tiles: tl.tensor,
    tokens: tl.tensor,
    SIZE: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Copies one group of the activations of one tile of pairs.

    The first group's programs also store each pair's row and each tile's expert. Rows of padding
    are left unwritten, and nothing reads their results.
    """
    group = tl.program_id(0)
    tile = tl.program_id(1)
    wait(NEXT)
    expert, start, count = find_tile(counts, tile, EXPERTS, WIDTH)
    place = tl.arange(0, WIDTH)
    is_pair = place < count
    pair = tl.load(lists + expert.to(tl.int64) * tokens + start + place, is_pair, 0)
    token = (pair // TOP_K).to(tl.int64)
    row = tile.to(tl.int64) * WIDTH + place

    column = group * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    values = tl.load(codes + token[:, None] * SIZE + column, is_pair[:, None])
    group_scales = tl.load(scales + group * tokens + token, is_pair)
    tl.store(out_codes + row[:, None] * SIZE + column, values, is_pair[:, None])
    tl.store(out_scales + group * (tl.num_programs(1) * WIDTH) + row, group_scales, is_pair)

    if group == 0:
        tl.store(pair_rows + pair, row, is_pair)
        tl.store(tile_experts + tile, expert)
        if tile == 0:
            tl.store(num_tiles, count_tiles(counts, EXPERTS, WIDTH))
