"""Device code for one projection of every expert. A program takes a tile of outputs for a tile of one expert's pairs.

Weights are the left operand of each product, so that few tokens waste little of a tensor core, and Hopper can take
them straight from registers. How they are read is the provider's `product`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from turnout.ops.chain_code import nearly_done, wait
from turnout.ops.mxfp4_moe.routing_code import find_tile, rank_experts


class Shape(NamedTuple):
    experts: int
    top_k: int
    outputs: int
    groups: int  # of 32 inputs
    gated: bool  # gate_up, which reads a row for each token and applies SwiGLU; else down, with a row for each pair
    limit: float
    alpha: float
    rows: int  # outputs in a tile
    width: int  # pairs in a tile
    halvings: int  # how often a list's last tile may be halved
    step: int  # groups at a time
    steps: int
    splits: int  # programs that share the inputs, each writing a partial sum


@triton.jit(do_not_specialize=["tokens"])
def experts_kernel(
    x: tl.tensor,
    blocks: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    logits: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    product: tl.constexpr,
    S: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Without lists, there is one token, and each program routes it for itself, which saves a launch."""
    if S.gated:  # otherwise the kernel before has waited for the routing
        wait(NEXT)
    ROW_TILES: tl.constexpr = (S.outputs + S.rows - 1) // S.rows
    first_row, tile = tl.program_id(0) % ROW_TILES * S.rows, tl.program_id(0) // ROW_TILES
    if lists is None:
        every, _, ranks = rank_experts(logits, S.experts, S.top_k)
        expert, column = tl.sum(tl.where(ranks == tile, every, 0)), tl.arange(0, S.width)
        _project(
            x,
            blocks,
            scales,
            bias,
            out,
            expert,
            first_row,
            column + tile,
            column == 0,
            product,
            S,
            NEXT,
        )
    else:
        expert, start, count = find_tile(counts, tile, S.experts, S.width)
        for halvings in tl.static_range(S.halvings + 1):
            if _fits(count, halvings, S):
                column = tl.arange(0, S.width >> halvings)
                pair = tl.load(
                    lists + expert.to(tl.int64) * tokens + start + column, column < count, 0
                )
                _project(
                    x,
                    blocks,
                    scales,
                    bias,
                    out,
                    expert,
                    first_row,
                    pair,
                    column < count,
                    product,
                    S,
                    NEXT,
                )


@triton.jit
def _fits(count: tl.tensor, HALVINGS: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Whether this is the least width that takes the tile's pairs."""
    more = count > (S.width >> (HALVINGS + 1) if S.halvings > HALVINGS else 0)
    return more & (tl.minimum(count, S.width) <= S.width >> HALVINGS)


@triton.jit
def _project(
    x: tl.tensor,
    blocks: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    expert: tl.tensor,
    first_row: tl.tensor,
    pair: tl.tensor,
    live: tl.tensor,
    product: tl.constexpr,
    S: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    first_output, pair = expert.to(tl.int64) * S.outputs, pair.to(tl.int64)
    row, split = first_row + tl.arange(0, S.rows), tl.program_id(1)
    offset = tl.load(bias + first_output + row, row < tl.where(split == 0, S.outputs, 0), 0.0)
    inputs = x + (pair // S.top_k if S.gated else pair) * (S.groups * 32)
    blocks, scales = blocks + first_output * (S.groups * 16), scales + first_output * S.groups
    if not S.gated:
        wait(NEXT)
    acc = tl.trans(
        product(blocks, scales, first_row, inputs[None, :], live[None, :], S)
        + offset[:, None].to(tl.float32)
    )
    nearly_done(NEXT)
    if S.gated:
        gate, up = tl.split(tl.reshape(acc, [acc.shape[0], S.rows // 2, 2]))
        gate = tl.minimum(gate, S.limit, tl.PropagateNan.ALL)
        up = tl.clamp(up, -S.limit, S.limit, tl.PropagateNan.ALL)
        row = first_row // 2 + tl.arange(0, S.rows // 2)[None, :]
        inner = gate * tl.sigmoid(S.alpha * gate) * (up + 1)
        tl.store(
            out + pair[:, None] * (S.outputs // 2) + row,
            inner,
            live[:, None] & (row < S.outputs // 2),
        )
    else:
        place = (pair * S.splits + split)[:, None] * S.outputs + row[None, :]
        tl.store(out + place, acc, live[:, None] & (row < S.outputs)[None, :])


@triton.jit
def first_group(S: tl.constexpr) -> tl.tensor:
    """Of those that this program sums over."""
    return tl.program_id(1) * (S.steps * S.step) if S.splits > 1 else 0


@triton.jit
def within(first: tl.tensor, group: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Which groups, counted from `first`, exist. Where the steps end exactly, the compiler sees that all do."""
    return (group < S.groups - first) | (S.groups % (S.step * S.splits) == 0)
