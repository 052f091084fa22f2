"""Launches the Triton kernels of the experts: route, gate and up, down, combine.

No launch depends on what the routing was, so a CUDA graph can hold them. A pair is a token and one
of its chosen experts.
"""

import bisect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from turnout.dispatch.op import Function
from turnout.ops.launch import Next, ceil_div, next_power_of_two, options
from turnout.ops.mxfp4_moe.format import GROUP, Projection
from turnout.ops.mxfp4_moe.op import MoeSpec, check_arguments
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


class Strategy(NamedTuple):
    """The tiles of both projections, for one range of token counts.

    A provider's first strategy has no `load`, and serves one token. Its last also serves any count
    beyond its load.
    """

    gate_up: Tiles
    down: Tiles
    load: float = 0  # the most pairs for the average expert that it serves


# With no tensor cores to feed, the best on an H100 gives each thread one row and a few tokens.
WITHOUT_TENSOR_CORES = (
    Strategy(Tiles(32, 1, 2, 1, 2), Tiles(32, 1, 2, 1, 2, splits=2)),
    Strategy(Tiles(128, 4, 1, 4, 2), Tiles(128, 4, 1, 4, 2), load=4),
)


def max_token_counts(spec: MoeSpec, strategies: Sequence[Strategy]) -> list[int]:
    """Returns the largest token count that each strategy is meant for.

    The counts rise strictly, so that every strategy is reached.
    """
    counts = [1]
    for strategy in strategies[1:]:
        count = int(strategy.load * spec.experts / spec.top_k)
        counts.append(max(count, counts[-1] + 1))
    return counts


def grouped_moe(
    spec: MoeSpec, platform: Platform, product: Any, strategies: Sequence[Strategy]
) -> Function:
    """Returns the op, which picks a strategy by its token count.

    `product` is the device function that reads the provider's layout.
    """
    limits = max_token_counts(spec, strategies)
    launchers = [
        _launcher(spec, platform, product, strategy, limit)
        for strategy, limit in zip(strategies, limits, strict=True)
    ]

    def moe(
        x: torch.Tensor, logits: torch.Tensor, gate_up: Projection, down: Projection
    ) -> torch.Tensor:
        check_arguments(spec, x, logits, gate_up, down)
        if not x.shape[0]:
            return torch.empty_like(x)
        index = bisect.bisect_left(limits, x.shape[0], hi=len(launchers) - 1)
        return launchers[index](x, logits, gate_up, down)

    return moe


def _launcher(
    spec: MoeSpec, platform: Platform, product: Any, strategy: Strategy, limit: int
) -> Callable[..., torch.Tensor]:
    """Returns a function that runs the experts with one strategy, meant for `limit` tokens."""
    from turnout.ops.mxfp4_moe.routing_code import combine_kernel, route_kernel

    experts = spec.experts
    top_k = spec.top_k
    splits = strategy.down.splits
    project_up = _projector(spec, platform, product, "gate_up", strategy.gate_up)
    project_down = _projector(spec, platform, product, "down", strategy.down)
    padded_experts = next_power_of_two(experts)
    # The tokens that are routed at a time.
    span = min(next_power_of_two(limit), max(16384 // padded_experts, 1))
    route_warps = min(max(span * padded_experts // 512, 1), 16)
    route_options = options(platform, Next.AT_ONCE, warps=route_warps)
    tile = 256 if limit <= 16 else 1024
    combine_options = options(platform, Next.AT_ONCE, warps=1 if tile == 256 else 2)
    # Unweighted outputs could overflow float16, and parts that cancel would lose precision in
    # bfloat16.
    parts_dtype = spec.dtype if spec.dtype == torch.bfloat16 and splits == 1 else torch.float32

    def run(
        x: torch.Tensor, logits: torch.Tensor, gate_up: Projection, down: Projection
    ) -> torch.Tensor:
        tokens = x.shape[0]
        lists = counts = None
        if strategy.load:
            lists = x.new_empty(experts, tokens, dtype=torch.int32)
            counts = x.new_empty(experts, dtype=torch.int32)
            route_kernel[(experts,)](
                logits, lists, counts, tokens, experts, top_k, span, **route_options
            )
        inner = x.new_empty(tokens * top_k, spec.inner)
        out = torch.empty_like(x)
        parts = x.new_empty(tokens * top_k, splits, spec.hidden, dtype=parts_dtype)
        project_up(tokens, x, *gate_up, inner, logits, lists, counts)
        project_down(tokens, inner, *down, parts, logits, lists, counts)
        combine_kernel[(tokens * ceil_div(spec.hidden, tile),)](
            parts, logits, out, experts, top_k, spec.hidden, splits, tile, **combine_options
        )
        return out

    return run


def _projector(
    spec: MoeSpec, platform: Platform, product: Any, name: str, tiles: Tiles
) -> Callable[..., None]:
    """Returns a function that launches the projection called `name`, "gate_up" or "down"."""
    from turnout.ops.mxfp4_moe.grouped_code import Shape, experts_kernel

    outputs, inputs = spec.shapes[name]
    shape = Shape(
        experts=spec.experts,
        top_k=spec.top_k,
        outputs=outputs,
        groups=inputs // GROUP,
        steps=ceil_div(inputs // GROUP, tiles.step * tiles.splits),
        gated=name == "gate_up",
        limit=spec.limit,
        alpha=spec.alpha,
        **{field: value for field, value in tiles._asdict().items() if field in Shape._fields},
    )
    # The next kernel never starts before gate_up has waited, because later kernels read the routing
    # before they wait.
    start_next = Next.AT_ONCE if name == "down" and tiles.width == 1 else Next.LATE
    launch_options = options(platform, start_next, tiles.warps, num_stages=tiles.stages)

    def project(tokens: int, *tensors: torch.Tensor | None) -> None:
        pairs = tokens * spec.top_k
        # No routing needs more tiles than this.
        max_tiles = min(pairs, (pairs + spec.experts * (tiles.width - 1)) // tiles.width)
        grid = (max_tiles * ceil_div(outputs, tiles.rows), tiles.splits)
        experts_kernel[grid](*tensors, tokens, product, shape, **launch_options)

    return project
