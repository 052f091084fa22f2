"""Device code for `linear` with few tokens, where reading the weights is most of the work."""

from typing import NamedTuple

import triton
import triton.language as tl

from turnout.ops.chain_code import nearly_done, wait
from turnout.ops.dot_code import dot


class Shape(NamedTuple):
    """The compile-time constants of the kernels."""

    outputs: int
    inputs: int
    activation: str
    rows: int  # outputs in a tile
    width: int  # tokens in a tile
    step: int  # inputs at a time
    # Steps that `matrix_kernel` sums side by side, so that a narrow tile has work for every warp.
    # `vector_kernel` fetches that many before it waits for the last kernel.
    parts: int


@triton.jit
def activate(acc: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Applies the GELU that the shape names, if any."""
    if S.activation == "gelu":
        acc *= 0.5 + 0.5 * tl.erf(acc * 0.5**0.5)
    elif S.activation == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2y)
        acc *= tl.sigmoid(1.5957691216057308 * (acc + 0.044715 * acc * acc * acc))
    return acc


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * tl.sigmoid(gate) * up


@triton.jit
def tile_rows(S: tl.constexpr) -> tl.tensor:
    """Returns this program's rows of the weight, with each gate before its up projection.

    Spare rows wrap round.
    """
    row = tl.program_id(0) * S.rows + tl.arange(0, S.rows)
    if S.outputs % S.rows:
        row %= S.outputs
    return (row // 2 + row % 2 * (S.outputs // 2) if S.activation == "swiglu" else row).to(tl.int64)


@triton.jit
def load_bias(bias: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Returns the bias of this program's rows, or 0 if there is none."""
    return 0.0 if bias is None else tl.load(bias + tile_rows(S)[None, :]).to(tl.float32)


@triton.jit
def finish(
    acc: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Applies the activation and the residual to `acc` [tokens, rows], and stores it."""
    PAIRED: tl.constexpr = 2 if S.activation == "swiglu" else 1
    if S.activation == "swiglu":
        gate, up = tl.split(tl.reshape(acc, [S.width, S.rows // 2, 2]))
        acc = swiglu(gate, up)
    column = tl.program_id(0) * (S.rows // PAIRED) + tl.arange(0, S.rows // PAIRED)[None, :]
    offset = token * (S.outputs // PAIRED) + column
    mask = (token < tokens) & (column < S.outputs // PAIRED)
    acc = activate(acc, S)
    if residual is not None:
        acc += tl.load(residual + offset, mask).to(tl.float32)
    tl.store(out + offset, acc, mask)


@triton.jit
def _load_step(
    start: tl.tensor, STEP: tl.constexpr, POLICY: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """Loads the inputs of step number STEP, from each row at `start`."""
    k = STEP * S.step + tl.arange(0, S.step)[None, :]
    return tl.load(
        start + k, (k < S.inputs) | (S.inputs // S.step > STEP), 0.0, eviction_policy=POLICY
    )


@triton.jit(do_not_specialize=["tokens"])
def vector_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    S: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Computes a few outputs of one token, with no tensor cores.

    The loop is unrolled, so that all its loads are in flight together.
    """
    token = tl.program_id(1)
    weight = weight + tile_rows(S)[:, None] * S.inputs
    EARLY: tl.constexpr = S.parts
    biases = load_bias(bias, S)
    prefetched = ()
    for step in tl.static_range(EARLY):
        prefetched += (_load_step(weight, step, "evict_first", S),)  # type: ignore[assignment]
    wait(NEXT)
    acc = tl.full([S.rows, S.step], 0, tl.float32)
    for step in tl.static_range((S.inputs + S.step - 1) // S.step):
        weights = prefetched[step] if step < EARLY else _load_step(weight, step, "evict_first", S)
        acc += weights.to(tl.float32) * _load_step(x + token * S.inputs, step, "", S).to(tl.float32)
    nearly_done(NEXT)
    finish(tl.sum(acc, 1)[None, :] + biases, residual, out, token, tokens, S)


@triton.jit(do_not_specialize=["tokens"])
def matrix_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    S: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Computes a tile of outputs for a tile of tokens.

    Weights are the left operand, whose tiles are the taller, so that few tokens waste little of a
    tensor core.
    """
    token = tl.program_id(1) * S.width + tl.arange(0, S.width)
    along = tl.arange(0, S.step)[None, :]
    down = tl.arange(0, S.step)[:, None]
    weight = weight + tile_rows(S)[:, None] * S.inputs
    inputs = x + token[None, :] * S.inputs
    mask = token[None, :] < tokens
    acc = tl.full([S.rows, S.width], 0, tl.float32)
    biases = load_bias(bias, S)
    if S.parts > 1:
        part = tl.arange(0, S.parts)[:, None, None] * S.step
        along = part + along[None]
        down = part + down[None]
        weight = weight[None]
        inputs = inputs[None]
        mask = mask[None]
        acc = tl.full([S.parts, S.rows, S.width], 0, tl.float32)
    EVEN_K: tl.constexpr = S.inputs % (S.step * S.parts) == 0
    wait(NEXT)
    for first in range(0, S.inputs, S.step * S.parts):
        weights = tl.load(weight + first + along, (first + along < S.inputs) | EVEN_K, 0.0)
        values = tl.load(inputs + first + down, mask & ((first + down < S.inputs) | EVEN_K), 0.0)
        acc = dot(weights.to(values.dtype), values, acc)
    nearly_done(NEXT)
    if S.parts > 1:
        acc = tl.sum(acc, 0)
    finish(tl.trans(acc) + biases, residual, out, token[:, None], tokens, S)


@triton.jit
def swiglu_kernel(
    gate_up: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr, NEXT: tl.constexpr
) -> None:
    """Applies SwiGLU to one tile of one token's results from some other product."""
    TILES: tl.constexpr = (SIZE + TILE - 1) // TILE
    token = (tl.program_id(0) // TILES).to(tl.int64)
    column = tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)
    wait(NEXT)
    gate = tl.load(gate_up + token * 2 * SIZE + column, column < SIZE, 0.0).to(tl.float32)
    up = tl.load(gate_up + token * 2 * SIZE + SIZE + column, column < SIZE, 0.0).to(tl.float32)
    tl.store(out + token * SIZE + column, swiglu(gate, up), column < SIZE)
