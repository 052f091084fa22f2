"""Selects among candidates: first the weight layout, then a kernel for each range of tokens."""

import itertools
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from turnout.dispatch.candidates import Candidates
from turnout.dispatch.kernel import ANY_COUNT, Kernel
from turnout.dispatch.layout import Layout
from turnout.dispatch.verdict import Timing, Verdict, Verdicts

# The smallest relative gain that overturns a priority. Timings of a CUDA graph repeat far better
# than those that include the host.
_GRAPH_MARGIN = 0.02
_EAGER_MARGIN = 0.2
# With dependent launch, a kernel's start can overlap a small op before it. A benchmark of one op
# does not show that, so a rival must gain this much, or this fraction of its time if that is less.
_OVERLAP_US = 2.0
_OVERLAP_FRACTION = 0.2

# The layouts that the weights cannot be held in, each with the reason. None is the checkpoint's.
RefusedLayouts = Mapping[Layout | None, str]


class Rejection(NamedTuple):
    """Why a provider's kernel was not chosen."""

    provider: str
    reason: str


@dataclass(frozen=True)
class Choice:
    """The kernel that runs for one spec and range of token counts, and why."""

    spec: Any
    roles: tuple[str, ...]
    in_decode_graph: bool
    tokens: range
    kernel: Kernel
    reason: str
    rejected: tuple[Rejection, ...]
    error: float | None = None  # the largest that the trial saw, if it checked the kernel
    timings: Mapping[int, Timing] = field(default_factory=dict)  # by token count
    slower: tuple[str, ...] = ()  # the rejected providers that were clearly slower


def select_kernels(
    candidates: Candidates, verdicts: Verdicts, refused_layouts: RefusedLayouts
) -> list[Choice]:
    """Returns choices that between them cover every token count, in ascending order.

    It raises ValueError if a kernel that is forced or pinned cannot run.
    """
    selector = _Selector(candidates, verdicts, refused_layouts)
    choices = [selector.select(tokens) for tokens in candidates.ranges]
    by_winner = itertools.groupby(choices, key=lambda choice: choice.kernel)
    return [_merge(list(neighbours)) for _, neighbours in by_winner]


def unusable_kernels(
    candidates: Candidates, verdicts: Verdicts, refused_layouts: RefusedLayouts
) -> dict[Kernel, str]:
    """Returns the kernels that cannot run at any token count, each with the reason.

    The reference is the last resort, so a failed trial does not rule it out.
    """
    reasons = {}
    for kernel in candidates.kernels:
        verdict = verdicts.get((kernel.name, candidates.spec))
        if kernel in candidates.excluded:
            reasons[kernel] = candidates.excluded[kernel].reason
        elif verdict and verdict.failure and not kernel.is_reference:
            reasons[kernel] = verdict.describe(kernel, candidates.platform)
        elif kernel.layout in refused_layouts:
            reasons[kernel] = refused_layouts[kernel.layout]
    return reasons


def _merge(neighbours: list[Choice]) -> Choice:
    """Joins adjacent choices of one kernel into one, which keeps the reasons of the first."""
    timings: dict[int, Timing] = {}
    for choice in neighbours:
        timings.update(choice.timings)
    tokens = range(neighbours[0].tokens.start, neighbours[-1].tokens.stop)
    return replace(neighbours[0], tokens=tokens, timings=timings)


def _format_tokens(tokens: range) -> str:
    if tokens.stop == ANY_COUNT.stop:
        return f"{tokens.start} or more tokens"
    if len(tokens) == 1:
        return "1 token" if tokens.start == 1 else f"{tokens.start} tokens"
    return f"{tokens.start} to {tokens.stop - 1} tokens"


class _UserChoice(NamedTuple):
    """A kernel that the user pinned, forced or preferred."""

    kernel: Kernel
    win_reason: str
    loss_reason: str  # for each of the others


class _Selector:
    """Selects kernels for one spec. Making it settles the layout."""

    def __init__(
        self, candidates: Candidates, verdicts: Verdicts, refused_layouts: RefusedLayouts
    ) -> None:
        self._candidates = candidates
        self._platform = candidates.platform
        self._verdicts = {
            kernel: verdicts.get((kernel.name, candidates.spec), Verdict())
            for kernel in candidates.kernels
        }
        self._margin = _GRAPH_MARGIN if self._platform.graphs else _EAGER_MARGIN
        self._unusable = unusable_kernels(candidates, verdicts, refused_layouts)
        self._require_user_choices_usable()
        self._in_other_layouts = self._select_layout()

    def select(self, tokens: range) -> Choice:
        """Returns the choice for one of the candidates' ranges."""
        candidates = self._candidates
        count = candidates.timed_at(tokens)
        reasons = self._unusable | self._in_other_layouts
        for kernel in candidates.kernels:
            if tokens.start not in kernel.tokens:
                reasons.setdefault(kernel, f"handles {_format_tokens(kernel.tokens)}")

        # A kernel's priority holds only at the token counts where it claims to be the fastest.
        usable = [kernel for kernel in candidates.kernels if kernel not in reasons]
        usable.sort(key=lambda kernel: tokens.start not in self._claimed_tokens(kernel))

        user_choice = self._user_choice(usable, tokens)
        winner = user_choice.kernel if user_choice else self._first_unbeaten(usable, count)
        rivals = [kernel for kernel in usable if kernel is not winner]
        slower = []
        if user_choice:
            win_reason = user_choice.win_reason
            reasons |= dict.fromkeys(rivals, user_choice.loss_reason)
        else:
            win_reason = self._win_reason(winner, rivals, count)
            reasons |= {rival: self._loss_reason(rival, winner, tokens) for rival in rivals}
            slower = [rival.provider for rival in rivals if self._beats(winner, rival, count)]

        losers = [kernel for kernel in candidates.kernels if kernel is not winner]
        timing = self._timing(winner, count) if count in tokens and not candidates.pinned else None
        return Choice(
            spec=candidates.spec,
            roles=candidates.roles,
            in_decode_graph=candidates.in_decode_graph,
            tokens=tokens,
            kernel=winner,
            reason=win_reason,
            rejected=tuple(Rejection(kernel.provider, reasons[kernel]) for kernel in losers),
            error=max(self._verdicts[winner].errors.values(), default=None),
            timings={count: timing} if timing else {},
            slower=tuple(slower),
        )

    # What the user asked for

    def _require_user_choices_usable(self) -> None:
        candidates = self._candidates
        for kernel, reason in self._unusable.items():
            if kernel.provider == candidates.forced:
                raise ValueError(
                    f"kernels: {candidates.op.name}={kernel.provider} is not possible "
                    f"({', '.join(candidates.roles)}): it {reason}"
                )
            if kernel in candidates.pinned.values():
                raise ValueError(
                    f"the plan does not fit: for {candidates.title} it has {kernel.provider}, "
                    f"which {reason}"
                )

    def _user_choice(self, usable: list[Kernel], tokens: range) -> _UserChoice | None:
        """Returns the kernel that is pinned, else forced, else preferred, if there is one."""
        candidates = self._candidates
        pinned = candidates.pinned.get(tokens)
        if pinned:
            loss_reason = f"the plan file pins {pinned.provider}"
            return _UserChoice(pinned, "pinned by the plan file", loss_reason)
        kernel = candidates.requested_kernel(usable)
        if kernel is None:
            return None
        if kernel.provider == candidates.forced:
            loss_reason = f"the kernels setting forces {kernel.provider}"
            return _UserChoice(kernel, "forced by the kernels setting", loss_reason)
        loss_reason = f"the kernels setting prefers {kernel.provider}"
        return _UserChoice(kernel, "preferred by the kernels setting", loss_reason)

    # Comparing timings

    def _first_unbeaten(self, kernels: list[Kernel], count: int) -> Kernel:
        """Returns the first of the kernels that no other clearly beats at a token count."""
        return next(
            kernel
            for kernel in kernels
            if not any(self._beats(rival, kernel, count) for rival in kernels)
        )

    def _beats(self, rival: Kernel, kernel: Kernel, count: int) -> bool:
        """Returns whether `rival` is faster than `kernel` by more than the noise."""
        rival_timing = self._timing(rival, count)
        timing = self._timing(kernel, count)
        # No gain in one op pays for running the whole step without a CUDA graph.
        if not rival_timing or not timing or self._would_lose_graphs(rival, instead_of=kernel):
            return False
        margin = self._margin if rival.capturable and kernel.capturable else _EAGER_MARGIN
        spread = min(rival_timing.spread + timing.spread, 1)
        min_gain_us = rival_timing.median_us * max(margin, spread)
        if self._platform.dependent_launch:
            overlap_us = min(_OVERLAP_US, rival_timing.median_us * _OVERLAP_FRACTION)
            min_gain_us = max(min_gain_us, overlap_us)
        return rival_timing.median_us + min_gain_us < timing.median_us

    def _would_lose_graphs(self, kernel: Kernel, instead_of: Kernel) -> bool:
        runs_in_graph = self._candidates.in_decode_graph and self._platform.graphs
        return runs_in_graph and instead_of.capturable and not kernel.capturable

    def _timing(self, kernel: Kernel, count: int) -> Timing | None:
        return self._verdicts[kernel].timings.get(count)

    def _claimed_tokens(self, kernel: Kernel) -> range:
        return kernel.fastest(self._candidates.spec, self._platform)

    # Explaining the result

    def _win_reason(self, winner: Kernel, rivals: list[Kernel], count: int) -> str:
        if not rivals and not self._in_other_layouts:
            return "no other kernel is left"
        if not self._timing(winner, count):
            return "highest priority of those left"
        if not rivals:
            return "no other layout of the weights is clearly faster"
        if all(self._beats(winner, rival, count) for rival in rivals):
            return "fastest"
        return "no rival is clearly faster"

    def _loss_reason(self, loser: Kernel, winner: Kernel, tokens: range) -> str:
        count = self._candidates.timed_at(tokens)
        loser_timing = self._timing(loser, count)
        winner_timing = self._timing(winner, count)
        if loser_timing and winner_timing:
            times = (
                f"{loser_timing.median_us:,.1f} µs against {winner_timing.median_us:,.1f} "
                f"at {_format_tokens(range(count, count + 1))}"
            )
            if self._beats(winner, loser, count):
                return f"is slower: {times}"
            if self._would_lose_graphs(loser, instead_of=winner):
                return f"cannot run in a graph: {times}"
            return f"is not clearly faster: {times}"

        claimed = self._claimed_tokens(loser)
        if not claimed:
            return "is not known to be faster here"
        if tokens.start not in claimed:
            return f"is known to be faster only at {_format_tokens(claimed)}"
        return f"{winner.provider} has a higher priority"

    # The layout

    def _select_layout(self) -> dict[Kernel, str]:
        """Selects the layout, and returns the kernels that read another, each with a reason.

        Weights are held once. The layout is that of the kernel that the user asked for, or else
        that of the first kernel whose layout is within the margin of the fastest.
        """
        usable = [kernel for kernel in self._candidates.kernels if kernel not in self._unusable]
        layouts = {kernel.layout for kernel in usable}
        times = {layout: self._layout_time(layout, usable) for layout in layouts}

        user_choice = self._user_choice(usable, self._candidates.ranges[0])
        if user_choice:
            winner = user_choice.kernel
            untimed_reason = user_choice.loss_reason
        else:
            best_time = min(filter(None, times.values()), default=0.0)
            limit = best_time * (1 + self._margin)
            # A layout with no timings is not known to be slower.
            winner = next(kernel for kernel in usable if (times[kernel.layout] or 0.0) <= limit)
            untimed_reason = f"{winner.provider} has a higher priority"

        reasons = {}
        winner_time = times[winner.layout]
        for kernel in usable:
            if kernel.layout is winner.layout:
                continue
            time = times[kernel.layout]
            if time and winner_time and not user_choice:
                reasons[kernel] = (
                    f"reads a layout whose best kernels take {time / winner_time:.2f} times "
                    f"as long as {winner.provider}"
                )
            else:
                reasons[kernel] = f"{untimed_reason}, and holds the weights in another layout"
        return reasons

    def _layout_time(self, layout: Layout | None, usable: list[Kernel]) -> float | None:
        """Returns the geometric mean of a layout's best time at each token count.

        It returns None if any count has no timing.
        """
        kernels = [kernel for kernel in usable if kernel.layout is layout]
        times = []
        for count in set(map(self._candidates.timed_at, self._candidates.ranges)):
            timed = [kernel for kernel in kernels if self._timing(kernel, count)]
            if not timed:
                return None
            best = self._first_unbeaten(timed, count)
            times.append(self._verdicts[best].timings[count].median_us)
        return statistics.geometric_mean(times)
