"""Device code that sends tokens to their experts and sums what comes back.

A pair is a token and one of its choices, numbered token * top_k + rank.
"""

import triton
import triton.language as tl

from turnout.ops.chain_code import wait

_LOWEST = tl.constexpr(-(1 << 31))  # below the key of any logit


@triton.jit
def _keys(logits: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Returns integers that sort as the logits do.

    NaN counts as infinity, so that every token has exactly top_k experts.
    """
    bits = tl.where(logits == logits, logits, float("inf")).to(tl.int32, bitcast=True)
    return tl.where(mask, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), _LOWEST)


@triton.jit
def rank_experts(logits: tl.tensor, EXPERTS: tl.constexpr, TOP_K: tl.constexpr) -> tl.tuple:
    """Returns every expert's number, logit and rank for one token. Unchosen ones rank TOP_K."""
    expert = tl.arange(0, triton.next_power_of_2(EXPERTS))
    logit = tl.load(logits + expert, expert < EXPERTS, 0.0).to(tl.float32)
    keys = _keys(logit, expert < EXPERTS)
    ranks = tl.zeros_like(expert) + TOP_K
    for rank in tl.static_range(TOP_K):
        best = expert == tl.min(tl.where(keys == tl.max(keys), expert, EXPERTS))
        keys = tl.where(best, _LOWEST, keys)
        ranks = tl.where(best, rank, ranks)
    return expert, logit, ranks


@triton.jit
def _rank_tokens(
    logits: tl.tensor, expert: tl.tensor, token: tl.tensor, tokens: tl.tensor, EXPERTS: tl.constexpr
) -> tl.tensor:
    """Returns the rank that each token gives one expert, and EXPERTS past the last token."""
    other = tl.arange(0, triton.next_power_of_2(EXPERTS))[None, :]
    mask = (token < tokens)[:, None] & (other < EXPERTS)
    logit = tl.load(logits + token.to(tl.int64)[:, None] * EXPERTS + other, mask, 0.0)
    keys = _keys(logit.to(tl.float32), other < EXPERTS)
    key = tl.sum(tl.where(other == expert, keys, 0), 1, keep_dims=True)
    ahead = keys + (other < expert) > key  # the lower number wins a tie
    return tl.where(token < tokens, tl.sum(ahead.to(tl.int32), 1), EXPERTS)


@triton.jit(do_not_specialize=["tokens"])
def route_kernel(
    logits: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SPAN: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Lists one expert's pairs in its row of `lists` [experts, tokens], with no atomics or sort."""
    wait(NEXT)
    expert = tl.program_id(0)
    count = 0
    for first in tl.range(0, tokens, SPAN, num_stages=2):
        token = first + tl.arange(0, SPAN)
        rank = _rank_tokens(logits, expert, token, tokens, EXPERTS)
        chosen = (rank < TOP_K).to(tl.int32)
        tl.store(
            lists + expert.to(tl.int64) * tokens + count + tl.cumsum(chosen) - 1,
            token * TOP_K + rank,
            chosen > 0,
        )
        count += tl.sum(chosen)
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
def _rows(parts: tl.tensor, column: tl.tensor, COUNT: tl.constexpr, SIZE: tl.constexpr) -> tl.tuple:
    """Loads these columns of COUNT rows of `parts`."""
    rows = ()
    for row in tl.static_range(COUNT):
        values = tl.load(parts + row * SIZE + column, column < SIZE, 0.0)
        rows += (values,)  # type: ignore[assignment]
    return rows


@triton.jit
def combine_kernel(
    parts: tl.tensor,
    logits: tl.tensor,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Sums parts [tokens, top_k, splits, size], weighted by the softmax of the chosen logits."""
    TILES: tl.constexpr = (SIZE + TILE - 1) // TILE
    token = (tl.program_id(0) // TILES).to(tl.int64)
    column = tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)
    parts += token * (TOP_K * SPLITS * SIZE)
    if not NEXT:  # the rows then arrive while the weights are worked out
        rows = _rows(parts, column, TOP_K * SPLITS, SIZE)
    _, logit, ranks = rank_experts(logits + token * EXPERTS, EXPERTS, TOP_K)
    weights = tl.where(ranks < TOP_K, tl.exp(logit - tl.sum(tl.where(ranks == 0, logit, 0.0))), 0.0)
    weights = weights / tl.sum(weights)
    rank_weights = ()
    for rank in tl.static_range(TOP_K):
        rank_weights += (tl.sum(tl.where(ranks == rank, weights, 0.0)),)  # type: ignore[assignment]
    wait(NEXT)
    if NEXT:
        rows = _rows(parts, column, TOP_K * SPLITS, SIZE)
    total = tl.zeros([TILE], tl.float32)
    for row in tl.static_range(TOP_K * SPLITS):
        total += rows[row].to(tl.float32) * rank_weights[row // SPLITS]
    tl.store(out + token * SIZE + column, total, column < SIZE)
