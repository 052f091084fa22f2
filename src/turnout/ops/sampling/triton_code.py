"""Device code for `sampling`. A program takes one row.

A token's gap is how far its logit is below the highest. Each filter keeps the tokens up to some
gap, its limit, so it is a search for one number. Gaps are never negative, so their bits sort as
integers do and can be bisected exactly. The searches run over a list of candidates, which a rough
first search keeps short.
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
def _weights(gap: tl.tensor, limit: tl.tensor, inv_temperature: tl.tensor) -> tl.tensor:
    """Returns unnormalised probabilities, which are zero past the gap whose bits are `limit`.

    With an `inv_temperature` of 0, each token weighs 1.
    """
    kept = _bits(gap) <= limit
    return tl.where(kept, tl.exp(-tl.where(kept, gap, 0.0) * inv_temperature), 0.0)


@triton.jit
def _mass(
    gaps: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    inv_temperature: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Returns the total weight of the candidates within the limit."""
    mass = tl.zeros([TILE], tl.float32)
    for tile in tl.range(tl.cdiv(count, TILE), loop_unroll_factor=4):
        mass += _weights(tl.load(gaps + tile * TILE + tl.arange(0, TILE)), limit, inv_temperature)
    return tl.sum(mass)


@triton.jit
def _narrow(
    gaps: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    inv_temperature: tl.tensor,
    target: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Returns the lowest limit that keeps the `target` mass, or `limit` if there is less."""
    low = limit * 0
    while low < limit:
        middle = low + (limit - low) // 2
        if _mass(gaps, count, middle, inv_temperature, TILE) >= target:
            limit = middle
        else:
            low = middle + 1
    return limit


@triton.jit
def _narrow_roughly(
    some_gaps: tl.tensor, limit: tl.tensor, inv_temperature: tl.tensor, target: tl.tensor
) -> tl.tensor:
    """Returns a limit that keeps the `target` mass of some tokens, and so at least that of all."""
    low = limit * 0
    while limit - low > 1 << 18:  # to within about 3%
        middle = low + (limit - low) // 2
        if tl.sum(_weights(some_gaps, middle, inv_temperature)) >= target:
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
    """Lists the tokens within the limit, in order and padded to tiles. Returns their number."""
    count = limit * 0
    lane = tl.arange(0, TILE)
    for start in range(0, VOCAB, TILE):
        gap = tl.abs(best - _logits(logits, start + lane, VOCAB))
        kept = (_bits(gap) <= limit).to(tl.int32)
        num_kept = tl.sum(kept)
        if num_kept > 0:
            index = count + lane
            if num_kept < TILE:
                index = count + tl.cumsum(kept) - 1
            tl.store(gaps + index, gap, kept > 0)
            tl.store(ids + index, start + lane, kept > 0)
        count += num_kept
    tl.store(gaps + count + lane, float("inf"), count + lane < tl.cdiv(count, TILE) * TILE)
    tl.debug_barrier()  # other threads of this program read the list
    return count


@triton.jit
def _pick(
    gaps: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    inv_temperature: tl.tensor,
    draw: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Returns the candidate that the draw falls on, or `count` if rounding carries it past them."""
    remaining = draw * _mass(gaps, count, limit, inv_temperature, TILE)
    tile = count * 0
    picked = count
    while (tile * TILE < count) & (picked == count):
        index = tile * TILE + tl.arange(0, TILE)
        weights = _weights(tl.load(gaps + index), limit, inv_temperature)
        mass = tl.sum(weights)
        if mass > remaining:
            picked = tl.min(
                tl.where((weights > 0) & (tl.cumsum(weights) > remaining), index, count)
            )
        remaining -= mass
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
    PADDED_VOCAB: tl.constexpr,  # for one row's candidates
    TILE: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Samples one row's token."""
    wait(NEXT)
    row = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, TILE)
    logits = logits + row * VOCAB
    gaps = gaps + row * PADDED_VOCAB
    ids = ids + row * PADDED_VOCAB
    lane_best = tl.full([TILE], -float("inf"), tl.float32)
    lane_token = tl.zeros([TILE], tl.int32)
    for start in tl.range(0, VOCAB, TILE, loop_unroll_factor=4):
        logit = _logits(logits, start + lane, VOCAB)
        # NaN would lose every comparison, and go unseen.
        logit = tl.where(logit == logit, logit, float("inf"))
        better = logit > lane_best
        lane_best = tl.where(better, logit, lane_best)
        lane_token = tl.where(better, start + lane, lane_token)
    best = tl.max(lane_best)
    token = tl.where(
        tl.abs(best) < float("inf"),
        tl.min(tl.where(lane_best == best, lane_token, VOCAB)),
        _NO_TOKEN,
    )

    temperature = tl.load(temperatures + row)
    if (temperature > 0) & (token != _NO_TOKEN):
        top_k = tl.load(top_ks + row).to(tl.float32)
        top_p = tl.load(top_ps + row)
        inv_temperature = 1 / temperature
        limit = _bits(tl.abs(temperature * tl.log(tl.maximum(tl.load(min_ps + row), 1e-37))))
        lane_gap = tl.abs(best - lane_best)
        nucleus = top_p
        if top_k > 0:
            limit = _narrow_roughly(lane_gap, limit, inv_temperature * 0, top_k)
            count = _gather(logits, best, limit, gaps, ids, VOCAB, TILE)
            limit = _narrow(gaps, count, limit, inv_temperature * 0, top_k, TILE)
            nucleus *= _mass(gaps, count, limit, inv_temperature, TILE)
        else:
            if top_p < 1:
                mass = tl.zeros([TILE], tl.float32)
                for start in tl.range(0, VOCAB, TILE, loop_unroll_factor=4):
                    mass += _weights(
                        tl.abs(best - _logits(logits, start + lane, VOCAB)), limit, inv_temperature
                    )
                nucleus *= tl.sum(mass)
                limit = _narrow_roughly(lane_gap, limit, inv_temperature, nucleus)
            count = _gather(logits, best, limit, gaps, ids, VOCAB, TILE)
        if top_p < 1:
            limit = _narrow(gaps, count, limit, inv_temperature, nucleus, TILE)
        picked = _pick(gaps, count, limit, inv_temperature, tl.load(draws + row), TILE)
        if picked < count:
            token = tl.load(ids + picked)
    tl.store(tokens + row, token)
