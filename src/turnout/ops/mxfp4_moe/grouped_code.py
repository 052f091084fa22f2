"""Device code for one projection of every expert.

A program takes a tile of outputs for a tile of one expert's pairs. Weights are the left operand of
each product, so that few tokens waste little of a tensor core, and Hopper can take them straight
from registers. The provider's `product` decides how they are read.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from turnout.ops.chain_code import nearly_done, wait
from turnout.ops.mxfp4_moe.routing_code import find_tile, rank_experts


class Shape(NamedTuple):
    """The compile-time constants of the kernel."""

    experts: int
    top_k: int
    outputs: int
    groups: int  # of 32 inputs
    # True for gate_up, which reads a row for each token and applies SwiGLU. False for down, which
    # reads a row for each pair.
    gated: bool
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
    """Computes one tile of a projection.

    Without `lists` there is one token, and each program routes it for itself, which saves a launch.
    """
    if S.gated:  # otherwise the kernel before has waited for the routing
        wait(NEXT)
    ROW_TILES: tl.constexpr = (S.outputs + S.rows - 1) // S.rows
    first_row = tl.program_id(0) % ROW_TILES * S.rows
    tile = tl.program_id(0) // ROW_TILES
    if lists is None:
        expert_ids, _, ranks = rank_experts(logits, S.experts, S.top_k)
        expert = tl.sum(tl.where(ranks == tile, expert_ids, 0))
        column = tl.arange(0, S.width)
        _project(
            x, blocks, scales, bias, out, expert, first_row, column + tile, column == 0,
            product, S, NEXT,
        )  # fmt: skip
    else:
        expert, start, count = find_tile(counts, tile, S.experts, S.width)
        for halvings in tl.static_range(S.halvings + 1):
            if _fits(count, halvings, S):
                column = tl.arange(0, S.width >> halvings)
                pair = tl.load(
                    lists + expert.to(tl.int64) * tokens + start + column, column < count, 0
                )
                _project(
                    x, blocks, scales, bias, out, expert, first_row, pair, column < count,
                    product, S, NEXT,
                )  # fmt: skip


@triton.jit
def _fits(count: tl.tensor, HALVINGS: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Returns whether this is the smallest width that takes the tile's pairs."""
    needs_width = count > (S.width >> (HALVINGS + 1) if S.halvings > HALVINGS else 0)
    return needs_width & (tl.minimum(count, S.width) <= S.width >> HALVINGS)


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
    mask: tl.tensor,
    product: tl.constexpr,
    S: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Multiplies a tile of one expert's weights by its pairs' inputs, and stores the result."""
    first_output = expert.to(tl.int64) * S.outputs
    pair = pair.to(tl.int64)
    row = first_row + tl.arange(0, S.rows)
    split = tl.program_id(1)
    biases = tl.load(bias + first_output + row, row < tl.where(split == 0, S.outputs, 0), 0.0)
    inputs = x + (pair // S.top_k if S.gated else pair) * (S.groups * 32)
    blocks = blocks + first_output * (S.groups * 16)
    scales = scales + first_output * S.groups
    if not S.gated:
        wait(NEXT)
    acc = tl.trans(
        product(blocks, scales, first_row, inputs[None, :], mask[None, :], S)
        + biases[:, None].to(tl.float32)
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
            mask[:, None] & (row < S.outputs // 2),
        )
    else:
        offset = (pair * S.splits + split)[:, None] * S.outputs + row[None, :]
        tl.store(out + offset, acc, mask[:, None] & (row < S.outputs)[None, :])


@triton.jit
def first_group(S: tl.constexpr) -> tl.tensor:
    """Returns the first group of inputs that this program sums over."""
    return tl.program_id(1) * (S.steps * S.step) if S.splits > 1 else 0


@triton.jit
def within(first: tl.tensor, group: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Returns which groups, counted from `first`, exist.

    Where the steps end exactly, the compiler sees that all do.
    """
    return (group < S.groups - first) | (S.groups % (S.step * S.splits) == 0)
