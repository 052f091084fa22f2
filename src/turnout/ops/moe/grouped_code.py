"""Device code for one projection of every expert, whatever the format of its weights.

A program takes a tile of outputs for a tile of one expert's pairs. Weights are the left operand of
each product, so that few tokens waste little of a tensor core, and Hopper can take them straight
from registers. A format's `product` reads them:

    product(weights, first_row, x, is_pair, S, P, NEXT)

`weights` are one expert's, `x` [1, width] points to each pair's inputs, and `P` has the product's
own constants. It waits for the kernel before, and returns float32 [rows, width] in the order of
`tile_rows`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from turnout.ops.chain_code import nearly_done, wait
from turnout.ops.linear.triton_code import swiglu
from turnout.ops.moe.routing_code import find_tile, route_pair


class Shape(NamedTuple):
    """The compile-time constants of the kernel."""

    outputs: int
    inputs: int
    row_size: int  # of a row of `weight`, in its elements
    groups: int  # the scales of a row
    # True for gate_up, which reads a row for each token and applies the activation. False for down,
    # which reads a row for each pair.
    gated: bool
    activation: str
    limit: float
    alpha: float
    halves: bool  # The gates are the first half of the weight's rows.
    rows: int  # outputs in a tile
    width: int  # pairs in a tile
    halvings: int  # how often a list's last tile may be halved
    step: int  # inputs at a time
    steps: int  # of a split
    splits: int  # programs that share the inputs, each writing a partial sum
    starts_next: bool  # gate_up lets down start at once, which then fetches its first weights


class Weights(NamedTuple):
    """Pointers to one expert's tensors. Those that its format lacks are None."""

    weight: tl.tensor
    scales: tl.tensor
    zero_points: tl.tensor
    global_scales: tl.tensor
    bias: tl.tensor


@triton.jit(do_not_specialize=["tokens"])
def experts_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    global_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    logits: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    product: tl.constexpr,
    R: tl.constexpr,
    S: tl.constexpr,
    P: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Computes one tile of a projection.

    Without `lists` a tile is one pair, and each of its programs finds the token's top k again. For
    a few tokens, that is faster than a launch. down then applies the pair's weight too.
    """
    if S.gated:  # otherwise the kernel before has waited for the routing
        wait(NEXT)
        if S.starts_next:
            nearly_done(NEXT)
    ROW_TILES: tl.constexpr = (S.outputs + S.rows - 1) // S.rows
    first_row = tl.program_id(0) % ROW_TILES * S.rows
    tile = tl.program_id(0) // ROW_TILES
    if lists is None:
        expert, pair_weight = route_pair(logits, tile, R)
    else:
        expert, start, count = find_tile(counts, tile, R.experts, S.width)

    rows_before = expert.to(tl.int64) * S.outputs
    weights = Weights(
        weight + rows_before * S.row_size,
        None if scales is None else scales + rows_before * S.groups,
        None if zero_points is None else zero_points + rows_before * S.groups,
        None if global_scales is None else global_scales + rows_before,
        None if bias is None else bias + rows_before,
    )
    if lists is None:
        column = tl.arange(0, S.width)
        _project(
            x, weights, out, first_row, column + tile, column == 0,
            pair_weight, product, R, S, P, NEXT,
        )  # fmt: skip
    else:
        lists += expert.to(tl.int64) * tokens + start
        for halvings in tl.static_range(S.halvings + 1):
            if _fits(count, halvings, S):
                column = tl.arange(0, S.width >> halvings)
                pair = tl.load(lists + column, column < count, 0)
                _project(
                    x, weights, out, first_row, pair, column < count,
                    1.0, product, R, S, P, NEXT,
                )  # fmt: skip


@triton.jit
def _fits(count: tl.tensor, HALVINGS: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Returns whether this is the smallest width that takes the tile's pairs."""
    WIDTH: tl.constexpr = S.width >> HALVINGS
    NARROWER: tl.constexpr = WIDTH // 2 if S.halvings > HALVINGS else 0
    num_pairs = tl.minimum(count, S.width)
    return (count > NARROWER) & (num_pairs <= WIDTH)


@triton.jit
def _project(
    x: tl.tensor,
    weights: Weights,
    out: tl.tensor,
    first_row: tl.tensor,
    pair: tl.tensor,
    is_pair: tl.tensor,
    pair_weight: tl.tensor,
    product: tl.constexpr,
    R: tl.constexpr,
    S: tl.constexpr,
    P: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Multiplies a tile of one expert's weights by its pairs' inputs, and stores the result."""
    pair = pair.to(tl.int64)
    split = tl.program_id(1)
    if weights.bias is not None:
        place = first_row + tl.arange(0, S.rows)
        has_bias = place < tl.where(split == 0, S.outputs, 0)
        biases = tl.load(weights.bias + _weight_row(place, S), has_bias, 0.0)
    x += (pair // R.top_k if S.gated else pair) * S.inputs
    acc = product(weights, first_row, x[None, :], is_pair[None, :], S, P, 0 if S.gated else NEXT)
    if weights.bias is not None:
        acc += biases[:, None].to(tl.float32)
    acc = tl.trans(acc)
    nearly_done(NEXT)
    if S.gated:
        gate, up = tl.split(tl.reshape(acc, [acc.shape[0], S.rows // 2, 2]))
        unit = first_row // 2 + tl.arange(0, S.rows // 2)[None, :]
        address = out + pair[:, None] * (S.outputs // 2) + unit
        tl.store(address, _activate(gate, up, S), is_pair[:, None] & (unit < S.outputs // 2))
    else:
        row = first_row + tl.arange(0, S.rows)[None, :]
        address = out + (pair * S.splits + split)[:, None] * S.outputs + row
        tl.store(address, acc * pair_weight, is_pair[:, None] & (row < S.outputs))


@triton.jit
def _activate(gate: tl.tensor, up: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.activation == "swiglu_oai":
        gate = tl.minimum(gate, S.limit, tl.PropagateNan.ALL)
        up = tl.clamp(up, -S.limit, S.limit, tl.PropagateNan.ALL)
        inner = gate * tl.sigmoid(S.alpha * gate) * (up + 1)
    else:
        inner = swiglu(gate, up)
    return inner


@triton.jit
def _weight_row(place: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Returns the weight's row for a place in the order in which gate and up rows alternate."""
    return place // 2 + place % 2 * (S.outputs // 2) if S.halves else place


# For the products


@triton.jit
def tile_rows(first_row: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Returns a tile's rows of the weight, with each gate before its up projection.

    Spare rows wrap round, and are not stored.
    """
    row = first_row + tl.arange(0, S.rows)
    if S.outputs % S.rows:
        row %= S.outputs
    return _weight_row(row, S)


@triton.jit
def consecutive_rows(first_row: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Returns the rows of `tile_rows` in the weight's own order, so that scales are consecutive."""
    if S.halves:
        HALF: tl.constexpr = S.rows // 2
        place = tl.arange(0, S.rows)
        gate = first_row // 2 + place % HALF
        if S.outputs % S.rows:
            gate %= S.outputs // 2
        row = gate + place // HALF * (S.outputs // 2)
    else:
        row = tile_rows(first_row, S)
    return row


@triton.jit
def in_tile_order(acc: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Returns sums that are in the order of `consecutive_rows`, in the order of `tile_rows`."""
    if S.halves:
        paired = tl.permute(tl.reshape(acc, [2, S.rows // 2, acc.shape[1]]), [1, 0, 2])
        acc = tl.reshape(paired, acc.shape)
    return acc


@triton.jit
def first_input(S: tl.constexpr) -> tl.tensor:
    """Returns the first of the inputs that this program sums over."""
    return tl.program_id(1) * (S.steps * S.step) if S.splits > 1 else 0


@triton.jit
def within(first: tl.tensor, k: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Returns which inputs, counted from `first`, exist.

    Where the steps end exactly, the compiler sees that all do.
    """
    return (k < S.inputs - first) | (S.inputs % (S.step * S.splits) == 0)
