"""Device code for `sampling`. A program takes one row.

A token's gap is how far its logit is below the highest. Each filter keeps the tokens up to some gap, so it is a
search for one number. Gaps are never negative, so their bits sort as integers do and can be bisected exactly.
The searches run over a short list of candidates, which is gathered first.
"""

import triton
import triton.language as tl


@triton.jit
def _bits(gap: tl.tensor) -> tl.tensor:
    return gap.to(tl.int32, bitcast=True)


@triton.jit
def _weights(gaps: tl.tensor, index: tl.tensor, count: tl.tensor, limit: tl.tensor, cooling: tl.tensor) -> tl.tensor:
    """Unnormalised probabilities, zero past the gap whose bits are `limit`. With no cooling, each token weighs 1."""
    gap = tl.load(gaps + index, index < count, 0.0)
    return tl.where((index < count) & (_bits(gap) <= limit), tl.exp(-gap * cooling), 0.0)


@triton.jit
def _mass(gaps: tl.tensor, count: tl.tensor, limit: tl.tensor, cooling: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    mass = tl.zeros([TILE], tl.float32)
    for start in range(0, count, TILE):
        mass += _weights(gaps, start + tl.arange(0, TILE), count, limit, cooling)
    return tl.sum(mass)


@triton.jit
def _narrow(
    gaps: tl.tensor, count: tl.tensor, limit: tl.tensor, cooling: tl.tensor, wanted: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """The least limit that keeps the `wanted` mass, or `limit` if there is not that much."""
    low = limit * 0
    while low < limit:
        middle = low + (limit - low) // 2
        if _mass(gaps, count, middle, cooling, TILE) >= wanted:
            limit = middle
        else:
            low = middle + 1
    return limit


@triton.jit
def _pick(
    gaps: tl.tensor, count: tl.tensor, limit: tl.tensor, cooling: tl.tensor, draw: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """The candidate that the draw falls on, or `count` if rounding carries it past the last."""
    left = draw * _mass(gaps, count, limit, cooling, TILE)
    start, picked = count * 0, count
    while (start < count) & (picked == count):
        index = start + tl.arange(0, TILE)
        weights = _weights(gaps, index, count, limit, cooling)
        mass = tl.sum(weights)
        if mass > left:
            picked = tl.min(tl.where((weights > 0) & (tl.cumsum(weights) > left), index, count))
        left -= mass
        start += TILE
    return picked


@triton.jit
def sampling_kernel(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    draws: tl.tensor,
    gaps: tl.tensor,
    ids: tl.tensor,
    tokens: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    logits, gaps, ids = logits + row * VOCAB, gaps + row * VOCAB, ids + row * VOCAB
    lane_best, lane_token = tl.full([TILE], -float("inf"), tl.float32), tl.zeros([TILE], tl.int32)
    for start in tl.range(0, VOCAB, TILE, loop_unroll_factor=4):
        logit = tl.load(logits + start + lane, start + lane < VOCAB, -float("inf")).to(tl.float32)
        better = logit > lane_best
        lane_best, lane_token = tl.where(better, logit, lane_best), tl.where(better, start + lane, lane_token)
    best = tl.max(lane_best)
    token = tl.min(tl.where(lane_best == best, lane_token, VOCAB))

    temperature = tl.load(temperatures + row)
    if (temperature > 0) & (tl.abs(best) < float("inf")):
        top_k, top_p, cooling = tl.load(top_ks + row), tl.load(top_ps + row), 1 / temperature
        limit = _bits(tl.abs(temperature * tl.log(tl.maximum(tl.load(min_ps + row), 1e-37))))
        if (top_k > 0) & (top_k < TILE):
            # A gap that takes in the best of k lanes takes in at least k tokens. It need not be the least such gap.
            lane_gap, low = _bits(tl.abs(best - lane_best)), limit * 0
            while limit - low > 1 << 18:
                middle = low + (limit - low) // 2
                if tl.sum((lane_gap <= middle).to(tl.int32)) >= top_k:
                    limit = middle
                else:
                    low = middle

        count = limit * 0
        for start in range(0, VOCAB, TILE):
            logit = tl.load(logits + start + lane, start + lane < VOCAB, -float("inf")).to(tl.float32)
            gap = tl.abs(best - logit)
            kept = (_bits(gap) <= limit).to(tl.int32)
            found = tl.sum(kept)
            if found > 0:
                place = count + tl.cumsum(kept) - 1
                tl.store(gaps + place, gap, kept > 0)
                tl.store(ids + place, start + lane, kept > 0)
            count += found
        tl.debug_barrier()  # other threads of this program read the candidates

        if (top_k > 0) & (top_k < count):
            limit = _narrow(gaps, count, limit, cooling * 0, top_k.to(tl.float32), TILE)
        if top_p < 1:
            wanted = top_p * _mass(gaps, count, limit, cooling, TILE)
            limit = _narrow(gaps, count, limit, cooling, wanted, TILE)
        picked = _pick(gaps, count, limit, cooling, tl.load(draws + row), TILE)
        if picked < count:
            token = tl.load(ids + picked)
    tl.store(tokens + row, token)
