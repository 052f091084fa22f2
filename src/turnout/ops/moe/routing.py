"""Launches the Triton kernels that route tokens to their experts, and sum what comes back."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from turnout.ops.launch import Next, ceil_div, next_power_of_two, options
from turnout.ops.moe.spec import ExpertsSpec
from turnout.platforms.platform import Platform

# Up to this many logits, every expert's program finds the top k itself, which saves a launch.
_MAX_FUSED_LOGITS = 4096
_MAX_NARROW_TOKENS = 160  # that `combine_kernel` takes in narrow tiles
_TOP_K_LOGITS = 1024  # of one program of `top_k_kernel`
_ROUTED_PAIRS = 8192  # that `route_kernel` takes at a time


class RoutedPairs(NamedTuple):
    """Where a call's pairs go. A strategy that is not grouped has none of these."""

    weights: torch.Tensor | None = None  # float32 [pairs]
    lists: torch.Tensor | None = None  # int32 [experts, tokens]: each expert's pairs, in order
    counts: torch.Tensor | None = None  # int32 [experts]: the lengths of those lists


def routing_constants(spec: ExpertsSpec) -> Any:
    """Returns the kernels' `Routing`."""
    from turnout.ops.moe.routing_code import Routing

    return Routing(spec.experts, spec.top_k, spec.num_logits, spec.renormalize)


def make_router(
    spec: ExpertsSpec, platform: Platform, limit: int
) -> Callable[[torch.Tensor], RoutedPairs]:
    """Returns a function that routes the logits of about `limit` tokens."""
    from turnout.ops.moe.routing_code import route_kernel, top_k_kernel

    routing = routing_constants(spec)
    padded_experts = next_power_of_two(spec.experts)
    padded_top_k = next_power_of_two(spec.top_k)
    top_k_span = max(_TOP_K_LOGITS // padded_experts, 1)
    top_k_options = options(platform, Next.AT_ONCE)

    span = next_power_of_two(limit)
    is_fused = span * padded_experts <= _MAX_FUSED_LOGITS
    if not is_fused:
        span = min(span, max(_ROUTED_PAIRS // padded_top_k, 1))
    values = span * (padded_experts if is_fused else padded_top_k)
    route_options = options(platform, Next.AT_ONCE, warps=min(max(values // 512, 1), 8))

    def route(logits: torch.Tensor) -> RoutedPairs:
        tokens = logits.shape[0]
        weights = logits.new_empty(tokens * spec.top_k, dtype=torch.float32)
        lists = logits.new_empty(spec.experts, tokens, dtype=torch.int32)
        counts = logits.new_empty(spec.experts, dtype=torch.int32)
        ids = None
        if not is_fused:
            ids = logits.new_empty(tokens * spec.top_k, dtype=torch.int32)
            top_k_kernel[(ceil_div(tokens, top_k_span),)](
                logits, ids, weights, tokens, routing, top_k_span, **top_k_options
            )
        route_kernel[(spec.experts,)](
            logits, ids, weights, lists, counts, tokens, routing, span, **route_options
        )
        return RoutedPairs(weights, lists, counts)

    return route


def make_combiner(
    spec: ExpertsSpec, platform: Platform, limit: int, splits: int = 1
) -> Callable[..., torch.Tensor]:
    """Returns a function that sums the experts' outputs for about `limit` tokens."""
    from turnout.ops.moe.routing_code import combine_kernel

    tile = 256 if limit <= _MAX_NARROW_TOKENS else 1024
    constants = (routing_constants(spec), spec.hidden, splits, tile)
    launch_options = options(platform, Next.AT_ONCE, warps=1 if tile == 256 else 2)

    def combine(
        parts: torch.Tensor,
        logits: torch.Tensor,
        shared: torch.Tensor | None,
        weights: torch.Tensor | None,
        pair_rows: torch.Tensor | None = None,
    ) -> torch.Tensor:
        tokens = logits.shape[0]
        out = logits.new_empty(tokens, spec.hidden)
        grid = (tokens * ceil_div(spec.hidden, tile),)
        combine_kernel[grid](
            parts, pair_rows, weights, logits, shared, out, *constants, **launch_options
        )
        return out

    return combine
