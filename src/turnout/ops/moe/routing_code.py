"""Device code that sends tokens to their experts and sums what comes back.

A pair is a token and one of its choices, numbered token * top_k + rank.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from turnout.ops.chain_code import wait
from turnout.ops.moe.spec import MAX_EXPERTS

_ID_MASK = tl.constexpr(MAX_EXPERTS - 1)  # As a float32, a 16-bit logit has zeros in these bits.
_ID_BITS = tl.constexpr(_ID_MASK.value.bit_length())


class Routing(NamedTuple):
    """The compile-time constants of the routing."""

    experts: int
    top_k: int
    num_logits: int  # of a token
    renormalize: bool


@triton.jit
def _keys(logits: tl.tensor, expert: tl.tensor) -> tl.tensor:
    """Returns distinct integers that sort as the logits do, with the lower expert winning a tie.

    NaN counts as infinity, so that every token has exactly top_k experts.
    """
    values = logits.to(tl.float32)
    bits = tl.where(values == values, values, float("inf")).to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    if logits.dtype.is_fp32():
        keys = keys.to(tl.int64) << _ID_BITS
    return keys + (_ID_MASK - expert)


@triton.jit
def _from_keys(keys: tl.tensor) -> tl.tuple:
    """Returns the experts and the float32 logits that some keys stand for."""
    id_bits = keys & _ID_MASK
    expert = _ID_MASK - id_bits.to(tl.int32)
    ordered = (keys >> _ID_BITS).to(tl.int32) if keys.dtype.is_int64() else keys - id_bits
    magnitude = tl.abs(ordered).to(tl.float32, bitcast=True)
    return expert, tl.where(ordered < 0, -magnitude, magnitude)


@triton.jit
def top_k(logits: tl.tensor, token: tl.tensor, tokens: tl.tensor, R: tl.constexpr) -> tl.tuple:
    """Returns some tokens' experts and their weights, as [tokens, top_k up to a power of two].

    `token` is a column of their numbers. Spare ranks, and numbers from `tokens` on, have expert -1.
    """
    TOP_K: tl.constexpr = R.top_k
    expert = tl.arange(0, triton.next_power_of_2(R.experts))[None, :]
    row = tl.minimum(token, tokens - 1).to(tl.int64)
    logit = tl.load(logits + row * R.num_logits + expert, expert < R.experts, -float("inf"))
    keys = _keys(logit, expert)
    LOWEST: tl.constexpr = -(1 << keys.dtype.primitive_bitwidth - 1)

    rank = tl.arange(0, triton.next_power_of_2(R.top_k))[None, :]
    chosen_keys = tl.zeros([token.shape[0], rank.shape[1]], keys.dtype)
    for turn in tl.static_range(TOP_K):
        best = tl.max(keys, 1, keep_dims=True)
        if turn == 0:
            _, highest = _from_keys(best)
        chosen_keys = tl.where(rank == turn, best, chosen_keys)
        keys = tl.where(keys == best, LOWEST, keys)

    chosen, chosen_logits = _from_keys(chosen_keys)
    weights = tl.where(rank < R.top_k, tl.exp(chosen_logits - highest), 0.0)
    competing = weights if R.renormalize else tl.exp(logit.to(tl.float32) - highest)
    weights /= tl.sum(competing, 1, keep_dims=True)
    return tl.where((token < tokens) & (rank < R.top_k), chosen, -1), weights


@triton.jit
def route_pair(logits: tl.tensor, pair: tl.tensor, R: tl.constexpr) -> tl.tuple:
    """Returns one pair's expert and its weight."""
    token = pair // R.top_k
    chosen, weights = top_k(logits, tl.full([1, 1], token, tl.int32), token + 1, R)
    is_pair = tl.arange(0, chosen.shape[1])[None, :] == pair % R.top_k
    return tl.sum(tl.where(is_pair, chosen, 0)), tl.sum(tl.where(is_pair, weights, 0.0))


@triton.jit(do_not_specialize=["tokens"])
def top_k_kernel(
    logits: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    tokens: tl.tensor,
    R: tl.constexpr,
    SPAN: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Stores the expert and the weight of each pair of SPAN tokens."""
    token = tl.program_id(0) * SPAN + tl.arange(0, SPAN)[:, None]
    wait(NEXT)
    chosen, weights = top_k(logits, token, tokens, R)
    pair = token * R.top_k + tl.arange(0, chosen.shape[1])[None, :]
    tl.store(topk_ids + pair, chosen, chosen >= 0)
    tl.store(topk_weights + pair, weights, chosen >= 0)


@triton.jit(do_not_specialize=["tokens"])
def route_kernel(
    logits: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    R: tl.constexpr,
    SPAN: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Lists one expert's pairs in its row of `lists` [experts, tokens], with no atomics or sort.

    Without `topk_ids`, each program does the work of `top_k_kernel` for itself, and stores its own
    pairs' weights. For a few tokens, that is faster than a launch.
    """
    wait(NEXT)
    expert = tl.program_id(0)
    lists += expert.to(tl.int64) * tokens
    rank = tl.arange(0, triton.next_power_of_2(R.top_k))[None, :]
    count = 0
    for first in tl.range(0, tokens, SPAN, num_stages=2):
        token = first + tl.arange(0, SPAN)[:, None]
        pair = token * R.top_k + rank
        if topk_ids is None:
            chosen, weights = top_k(logits, token, tokens, R)
            tl.store(topk_weights + pair, weights, chosen == expert)
        else:
            chosen = tl.load(topk_ids + pair, (token < tokens) & (rank < R.top_k), -1)
        own_pair = tl.max(tl.where(chosen == expert, pair, -1), 1)
        is_listed = (own_pair >= 0).to(tl.int32)
        tl.store(lists + count + tl.cumsum(is_listed) - 1, own_pair, own_pair >= 0)
        count += tl.sum(is_listed)
    tl.store(counts + expert, count)


@triton.jit
def find_tile(
    counts: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """Returns a tile's expert, its start in that expert's list, and the pairs from there on.

    Each list is cut into tiles of WIDTH. A tile beyond the last has no pairs.
    """
    expert_ids = tl.arange(0, triton.next_power_of_2(EXPERTS))
    count = tl.load(counts + expert_ids, expert_ids < EXPERTS, 0)
    tiles = tl.cdiv(count, WIDTH)
    start = (tile - tl.cumsum(tiles) + tiles) * WIDTH
    is_tile = (start >= 0) & (start < count)
    return (
        tl.sum(tl.where(is_tile, expert_ids, 0)),
        tl.sum(tl.where(is_tile, start, 0)),
        tl.sum(tl.where(is_tile, count - start, 0)),
    )


@triton.jit
def count_tiles(counts: tl.tensor, EXPERTS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Returns the number of tiles that have pairs."""
    expert_ids = tl.arange(0, triton.next_power_of_2(EXPERTS))
    return tl.sum(tl.cdiv(tl.load(counts + expert_ids, expert_ids < EXPERTS, 0), WIDTH))


@triton.jit
def combine_kernel(
    parts: tl.tensor,
    pair_rows: tl.tensor,
    topk_weights: tl.tensor,
    logits: tl.tensor,
    shared: tl.tensor,
    out: tl.tensor,
    R: tl.constexpr,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Sums each token's rows of `parts` [pairs, SPLITS, SIZE], and the shared expert's output.

    Without `topk_weights` the rows are weighted already. Without `pair_rows` they are in order.
    """
    TOP_K: tl.constexpr = R.top_k
    TILES: tl.constexpr = (SIZE + TILE - 1) // TILE
    token = (tl.program_id(0) // TILES).to(tl.int64)
    column = tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)
    inside = column < SIZE
    total = tl.zeros([TILE], tl.float32)
    wait(NEXT)
    if shared is not None:
        gate = tl.sigmoid(tl.load(logits + token * R.num_logits + R.experts).to(tl.float32))
        total += gate * tl.load(shared + token * SIZE + column, inside, 0.0).to(tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        row = pair if pair_rows is None else tl.load(pair_rows + pair).to(tl.int64)
        weight = 1.0 if topk_weights is None else tl.load(topk_weights + pair)
        for split in tl.static_range(SPLITS):
            part = tl.load(parts + (row * SPLITS + split) * SIZE + column, inside, 0.0)
            total += weight * part.to(tl.float32)
    tl.store(out + token * SIZE + column, total, inside)
