"""Device code for `sampling`. A program takes one row.

A token's gap is how far its logit is below the highest. Each filter keeps the tokens up to some gap, its limit, so
it is a search for one number. Gaps are never negative, so their bits sort as integers do and can be bisected
exactly. The searches run over a list of candidates, which a rough first search keeps short.
"""

import triton
import triton.language as tl

from turnout.ops.chain_code import wait
from turnout.ops.sampling.op import NO_TOKEN

_NO_TOKEN = tl.constexpr(NO_TOKEN)


@triton.jit
def _bits(gap: tl.tensor) -> tl.tensor:
    return gap.to(tl.int32, bitcast=True)


@triton.jit
def _logits(logits: tl.tensor, index: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.load(logits + index, index < VOCAB, -float("inf")).to(tl.float32)


@triton.jit
def _weights(gap: tl.tensor, limit: tl.tensor, cooling: tl.tensor) -> tl.tensor:
    """Unnormalised probabilities, zero past the gap whose bits are `limit`. With no cooling, each token weighs 1."""
    kept = _bits(gap) <= limit
    return tl.where(kept, tl.exp(-tl.where(kept, gap, 0.0) * cooling), 0.0)


@triton.jit
def _mass(
    gaps: tl.tensor, count: tl.tensor, limit: tl.tensor, cooling: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    mass = tl.zeros([TILE], tl.float32)
    for tile in tl.range(tl.cdiv(count, TILE), loop_unroll_factor=4):
        mass += _weights(tl.load(gaps + tile * TILE + tl.arange(0, TILE)), limit, cooling)
    return tl.sum(mass)


@triton.jit
def _narrow(
    gaps: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    cooling: tl.tensor,
    wanted: tl.tensor,
    TILE: tl.constexpr,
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
def _narrow_roughly(
    some_gaps: tl.tensor, limit: tl.tensor, cooling: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """A limit that keeps the wanted mass of some tokens keeps at least that much of them all."""
    low = limit * 0
    while limit - low > 1 << 18:  # to within about 3%
        middle = low + (limit - low) // 2
        if tl.sum(_weights(some_gaps, middle, cooling)) >= wanted:
            limit = middle
        else:
            low = middle
    return limit


@triton.jit
def _gather(
    logits: tl.tensor,
    best: tl.tensor,
    limit: tl.tensor,
    gaps: tl.tensor,
    ids: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """List the tokens within the limit, in order and padded to whole tiles, and return their number."""
    count, lane = limit * 0, tl.arange(0, TILE)
    for start in range(0, VOCAB, TILE):
        gap = tl.abs(best - _logits(logits, start + lane, VOCAB))
        kept = (_bits(gap) <= limit).to(tl.int32)
        found = tl.sum(kept)
        if found > 0:
            place = count + lane
            if found < TILE:
                place = count + tl.cumsum(kept) - 1
            tl.store(gaps + place, gap, kept > 0)
            tl.store(ids + place, start + lane, kept > 0)
        count += found
    tl.store(gaps + count + lane, float("inf"), count + lane < tl.cdiv(count, TILE) * TILE)
    tl.debug_barrier()  # other threads of this program read the list
    return count


@triton.jit
def _pick(
    gaps: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    cooling: tl.tensor,
    draw: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The candidate that the draw falls on, or `count` if rounding carries it past the last."""
    left = draw * _mass(gaps, count, limit, cooling, TILE)
    tile, picked = count * 0, count
    while (tile * TILE < count) & (picked == count):
        index = tile * TILE + tl.arange(0, TILE)
        weights = _weights(tl.load(gaps + index), limit, cooling)
        mass = tl.sum(weights)
        if mass > left:
            picked = tl.min(tl.where((weights > 0) & (tl.cumsum(weights) > left), index, count))
        left -= mass
        tile += 1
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
    ROOM: tl.constexpr,  # for one row's candidates
    TILE: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    wait(NEXT)
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    logits, gaps, ids = logits + row * VOCAB, gaps + row * ROOM, ids + row * ROOM
    lane_best, lane_token = tl.full([TILE], -float("inf"), tl.float32), tl.zeros([TILE], tl.int32)
    for start in tl.range(0, VOCAB, TILE, loop_unroll_factor=4):
        logit = _logits(logits, start + lane, VOCAB)
        logit = tl.where(
            logit == logit, logit, float("inf")
        )  # NaN would lose every comparison, and go unseen
        better = logit > lane_best
        lane_best, lane_token = (
            tl.where(better, logit, lane_best),
            tl.where(better, start + lane, lane_token),
        )
    best = tl.max(lane_best)
    token = tl.where(
        tl.abs(best) < float("inf"),
        tl.min(tl.where(lane_best == best, lane_token, VOCAB)),
        _NO_TOKEN,
    )

    temperature = tl.load(temperatures + row)
    if (temperature > 0) & (token != _NO_TOKEN):
        top_k, top_p, cooling = (
            tl.load(top_ks + row).to(tl.float32),
            tl.load(top_ps + row),
            1 / temperature,
        )
        limit = _bits(tl.abs(temperature * tl.log(tl.maximum(tl.load(min_ps + row), 1e-37))))
        lane_gap, nucleus = tl.abs(best - lane_best), top_p
        if top_k > 0:
            limit = _narrow_roughly(lane_gap, limit, cooling * 0, top_k)
            count = _gather(logits, best, limit, gaps, ids, VOCAB, TILE)
            limit = _narrow(gaps, count, limit, cooling * 0, top_k, TILE)
            nucleus *= _mass(gaps, count, limit, cooling, TILE)
        else:
            if top_p < 1:
                mass = tl.zeros([TILE], tl.float32)
                for start in tl.range(0, VOCAB, TILE, loop_unroll_factor=4):
                    mass += _weights(
                        tl.abs(best - _logits(logits, start + lane, VOCAB)), limit, cooling
                    )
                nucleus *= tl.sum(mass)
                limit = _narrow_roughly(lane_gap, limit, cooling, nucleus)
            count = _gather(logits, best, limit, gaps, ids, VOCAB, TILE)
        if top_p < 1:
            limit = _narrow(gaps, count, limit, cooling, nucleus, TILE)
        picked = _pick(gaps, count, limit, cooling, tl.load(draws + row), TILE)
        if picked < count:
            token = tl.load(ids + picked)
    tl.store(tokens + row, token)
