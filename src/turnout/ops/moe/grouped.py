"""Launches the Triton kernels of the experts: route, gate and up, down, combine.

No launch depends on what the routing was, so a CUDA graph can hold them. A pair is a token and one
of its chosen experts.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from turnout.dispatch.op import Function
from turnout.ops.launch import Next, ceil_div, options
from turnout.ops.moe.format import ExpertWeights
from turnout.ops.moe.routing import RoutedPairs, make_combiner, make_router, routing_constants
from turnout.ops.moe.spec import ExpertsSpec, ProjectionName, check_arguments
from turnout.platforms.platform import Platform


class Tiles(NamedTuple):
    """The tile sizes and launch settings of a projection. `grouped_code.Shape` explains them."""

    rows: int
    width: int
    step: int
    warps: int
    stages: int
    splits: int = 1
    halvings: int = 0
    starts_next: bool = False


class Strategy(NamedTuple):
    """The tiles of both projections, for one range of token counts.

    A provider's last strategy also serves any count beyond its load.
    """

    gate_up: Tiles
    down: Tiles
    load: float = 0  # the most pairs for the average expert that it serves; at least one token's
    # A tile takes pairs of one expert. Otherwise it takes one pair, which needs no routing kernel.
    grouped: bool = True


class Product(NamedTuple):
    """The device function that reads a format's weights, and its compile-time constants."""

    function: Any
    constants: Any = None


ChooseProduct = Callable[[ExpertsSpec, ProjectionName, Tiles, Platform], Product]


def max_token_counts(spec: ExpertsSpec, strategies: Sequence[Strategy]) -> list[int]:
    """Returns the largest token count that each strategy is meant for.

    The counts rise strictly, so that every strategy is reached.
    """
    counts: list[int] = []
    for strategy in strategies:
        count = int(strategy.load * spec.experts / spec.top_k)
        counts.append(max(count, counts[-1] + 1 if counts else 1))
    return counts


def grouped_moe(
    spec: ExpertsSpec,
    platform: Platform,
    choose_product: ChooseProduct,
    strategies: Sequence[Strategy],
) -> Function:
    """Returns the op, which picks a strategy by its token count."""
    limits = max_token_counts(spec, strategies)
    launchers = [
        launcher(spec, platform, choose_product, strategy, limit)
        for strategy, limit in zip(strategies, limits, strict=True)
    ]

    def moe(
        x: torch.Tensor,
        logits: torch.Tensor,
        gate_up: ExpertWeights,
        down: ExpertWeights,
        shared: torch.Tensor | None = None,
    ) -> torch.Tensor:
        check_arguments(spec, x, logits, gate_up, down, shared)
        if not x.shape[0]:
            return torch.empty_like(x)
        index = bisect.bisect_left(limits, x.shape[0], hi=len(launchers) - 1)
        return launchers[index](x, logits, gate_up, down, shared)

    return moe


def launcher(
    spec: ExpertsSpec,
    platform: Platform,
    choose_product: ChooseProduct,
    strategy: Strategy,
    limit: int,
) -> Callable[..., torch.Tensor]:
    """Returns a function that runs the experts with one strategy, meant for `limit` tokens."""
    splits = strategy.down.splits
    route = make_router(spec, platform, limit)
    project_up = _projector(spec, platform, choose_product, "gate_up", strategy.gate_up)
    project_down = _projector(spec, platform, choose_product, "down", strategy.down)
    combine = make_combiner(spec, platform, limit, splits)
    # Parts could overflow float16, and splits that cancel would lose precision in bfloat16.
    parts_dtype = spec.dtype if spec.dtype == torch.bfloat16 and splits == 1 else torch.float32

    def run(
        x: torch.Tensor,
        logits: torch.Tensor,
        gate_up: ExpertWeights,
        down: ExpertWeights,
        shared: torch.Tensor | None,
    ) -> torch.Tensor:
        tokens = x.shape[0]
        routed = route(logits) if strategy.grouped else RoutedPairs()
        inner = x.new_empty(tokens * spec.top_k, spec.inner)
        parts = x.new_empty(tokens * spec.top_k, splits, spec.hidden, dtype=parts_dtype)
        project_up(x, gate_up, inner, logits, routed)
        project_down(inner, down, parts, logits, routed)
        return combine(parts, logits, shared, routed.weights)

    return run


def max_tiles(spec: ExpertsSpec, tokens: int, width: int) -> int:
    """Returns the most tiles of pairs that any routing needs."""
    pairs = tokens * spec.top_k
    return min(pairs, (pairs + spec.experts * (width - 1)) // width)


def _projector(
    spec: ExpertsSpec,
    platform: Platform,
    choose_product: ChooseProduct,
    name: ProjectionName,
    tiles: Tiles,
) -> Callable[..., None]:
    """Returns a function that launches one projection."""
    from turnout.ops.moe.grouped_code import Shape, experts_kernel

    outputs, inputs = spec.shapes[name]
    tensors = spec.tensors[name]
    is_gated = name == "gate_up"
    num_scales = math.prod(tensors["scales"].shape[1:]) if "scales" in tensors else 0
    shape = Shape(
        outputs=outputs,
        inputs=inputs,
        row_size=tensors["weight"].shape[2],
        groups=num_scales // outputs,
        gated=is_gated,
        activation=spec.activation,
        limit=spec.limit or 0.0,
        alpha=spec.alpha or 0.0,
        halves=is_gated and not spec.interleaved,
        steps=ceil_div(inputs, tiles.step * tiles.splits),
        **{field: value for field, value in tiles._asdict().items() if field in Shape._fields},
    )
    product = choose_product(spec, name, tiles, platform)
    constants = (product.function, routing_constants(spec), shape, product.constants)
    # The next kernel never starts before gate_up has waited, because later kernels read the routing
    # before they wait.
    start_next = Next.AT_ONCE if name == "down" and tiles.width == 1 else Next.LATE
    launch_options = options(platform, start_next, tiles.warps, num_stages=tiles.stages)

    def project(
        x: torch.Tensor,
        weights: ExpertWeights,
        out: torch.Tensor,
        logits: torch.Tensor,
        routed: RoutedPairs,
    ) -> None:
        tokens = logits.shape[0]
        num_tiles = max_tiles(spec, tokens, 1 if routed.lists is None else tiles.width)
        grid = (num_tiles * ceil_div(outputs, tiles.rows), tiles.splits)
        tensors = (x, *map(_as_bytes, weights), out, logits, routed.lists, routed.counts)
        experts_kernel[grid](*tensors, tokens, *constants, **launch_options)

    return project


def _as_bytes(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """Returns an 8-bit tensor as uint8, because Triton has no FP8 on older GPUs."""
    if tensor is None or tensor.itemsize > 1:
        return tensor
    return tensor.view(torch.uint8)
