"""Device code for `activation`. A program takes one tile of one row."""

import triton
import triton.language as tl

from turnout.ops.chain_code import wait


@triton.jit
def activation_kernel(
    gate_up: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr, NEXT: tl.constexpr
) -> None:
    wait(NEXT)
    TILES: tl.constexpr = (SIZE + TILE - 1) // TILE
    token = (tl.program_id(0) // TILES).to(tl.int64)
    column = tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)
    live = column < SIZE
    gate = tl.load(gate_up + token * 2 * SIZE + column, live, 0.0).to(tl.float32)
    up = tl.load(gate_up + token * 2 * SIZE + SIZE + column, live, 0.0).to(tl.float32)
    tl.store(out + token * SIZE + column, gate * tl.sigmoid(gate) * up, live)
