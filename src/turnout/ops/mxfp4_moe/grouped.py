"""Launches the Triton providers: route, gate and up, down, combine. No launch depends on what the routing was."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from turnout.dispatch.op import Function
from turnout.ops.launch import Next, ceil_div, options, power_of_two
from turnout.ops.mxfp4_moe.format import GROUP, Projection
from turnout.ops.mxfp4_moe.op import MoeSpec, check_arguments
from turnout.platforms.platform import Platform


class Tiles(NamedTuple):
    """grouped_code.Shape explains the fields that it shares."""

    rows: int
    width: int
    step: int
    warps: int
    stages: int
    splits: int = 1
    halvings: int = 0


class Strategy(NamedTuple):
    """The first of a provider's strategies has no `load`, and serves one token. The last serves any beyond its load."""

    gate_up: Tiles
    down: Tiles
    load: float = 0  # the most pairs for the average expert that it serves


# With no tensor cores to feed, the best on an H100 gives each thread one row and a few tokens.
WITHOUT_TENSOR_CORES = (
    Strategy(Tiles(32, 1, 2, 1, 2), Tiles(32, 1, 2, 1, 2, splits=2)),
    Strategy(Tiles(128, 4, 1, 4, 2), Tiles(128, 4, 1, 4, 2), load=4),
)


def most_tokens(spec: MoeSpec, strategies: Sequence[Strategy]) -> list[int]:
    """For each strategy, the last token count that it is meant for. They rise, so that each one is reached."""
    counts = (int(each.load * spec.experts / spec.top_k) for each in strategies[1:])
    return list(itertools.accumulate(counts, lambda last, count: max(last + 1, count), initial=1))


def grouped_moe(
    spec: MoeSpec, platform: Platform, product: Any, strategies: Sequence[Strategy]
) -> Function:
    """`product` is the device function that reads the provider's layout."""
    limits = most_tokens(spec, strategies)
    runs = [
        _launcher(spec, platform, product, each, limit)
        for each, limit in zip(strategies, limits, strict=True)
    ]

    def moe(
        x: torch.Tensor, logits: torch.Tensor, gate_up: Projection, down: Projection
    ) -> torch.Tensor:
        check_arguments(spec, x, logits, gate_up, down)
        if not x.shape[0]:
            return torch.empty_like(x)
        return runs[bisect.bisect_left(limits, x.shape[0], hi=len(runs) - 1)](
            x, logits, gate_up, down
        )

    return moe


def _launcher(
    spec: MoeSpec, platform: Platform, product: Any, strategy: Strategy, limit: int
) -> Callable[..., torch.Tensor]:
    from turnout.ops.mxfp4_moe.routing_code import combine_kernel, route_kernel

    experts, top_k, splits = spec.experts, spec.top_k, strategy.down.splits
    project_up = _projector(spec, platform, product, "gate_up", strategy.gate_up)
    project_down = _projector(spec, platform, product, "down", strategy.down)
    span = min(
        power_of_two(limit), max(16384 // power_of_two(experts), 1)
    )  # tokens that are routed at a time
    routing = options(
        platform, Next.AT_ONCE, warps=min(max(span * power_of_two(experts) // 512, 1), 16)
    )
    tile = 256 if limit <= 16 else 1024
    combining = options(platform, Next.AT_ONCE, warps=1 if tile == 256 else 2)
    # Unweighted outputs could overflow float16, and parts that cancel would lose precision in bfloat16.
    parts_dtype = spec.dtype if spec.dtype == torch.bfloat16 and splits == 1 else torch.float32

    def run(
        x: torch.Tensor, logits: torch.Tensor, gate_up: Projection, down: Projection
    ) -> torch.Tensor:
        tokens, lists, counts = x.shape[0], None, None
        if strategy.load:
            lists, counts = (
                x.new_empty(experts, tokens, dtype=torch.int32),
                x.new_empty(experts, dtype=torch.int32),
            )
            route_kernel[(experts,)](logits, lists, counts, tokens, experts, top_k, span, **routing)
        inner, out = x.new_empty(tokens * top_k, spec.inner), torch.empty_like(x)
        parts = x.new_empty(tokens * top_k, splits, spec.hidden, dtype=parts_dtype)
        project_up(tokens, x, *gate_up, inner, logits, lists, counts)
        project_down(tokens, inner, *down, parts, logits, lists, counts)
        combine_kernel[(tokens * ceil_div(spec.hidden, tile),)](
            parts, logits, out, experts, top_k, spec.hidden, splits, tile, **combining
        )
        return out

    return run


def _projector(
    spec: MoeSpec, platform: Platform, product: Any, name: str, tiles: Tiles
) -> Callable[..., None]:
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
    # Never before gate_up has waited, because the kernels that follow it read the routing before they wait.
    following = Next.AT_ONCE if name == "down" and tiles.width == 1 else Next.LATE
    launch = options(platform, following, tiles.warps, num_stages=tiles.stages)

    def project(tokens: int, *tensors: torch.Tensor | None) -> None:
        pairs = tokens * spec.top_k
        most_tiles = min(
            pairs, (pairs + spec.experts * (tiles.width - 1)) // tiles.width
        )  # on any routing
        grid = (most_tiles * ceil_div(outputs, tiles.rows), tiles.splits)
        experts_kernel[grid](*tensors, tokens, product, shape, **launch)

    return project
