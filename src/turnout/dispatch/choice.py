"""Decides a contest: first the layout of the weights, then a kernel for each range of token counts."""

import itertools
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from turnout.dispatch.candidates import Candidates
from turnout.dispatch.kernel import ANY_COUNT, REFERENCE, Kernel
from turnout.dispatch.layout import Layout
from turnout.dispatch.verdict import Timing, Verdict, Verdicts

# The least gain that overturns a priority. Times from graphs repeat far better than those that include the host.
_GRAPH_MARGIN, _HOST_MARGIN = 0.02, 0.2
# With dependent launch, this much of a kernel's start can overlap a small op before it, which no race of one op shows.
_OVERLAP_US = 2.0
Refused = Mapping[Layout | None, str]  # layouts that the weights cannot be held in, and why


class Rejection(NamedTuple):
    provider: str
    reason: str


@dataclass(frozen=True)
class Choice:
    spec: Any
    roles: tuple[str, ...]
    captured: bool
    tokens: range
    kernel: Kernel
    reason: str
    rejected: tuple[Rejection, ...]
    error: float | None = None  # the largest that the trial saw, if it checked the kernel
    timings: Mapping[int, Timing] = field(default_factory=dict)  # by token count


def decide(contest: Candidates, verdicts: Verdicts, refused: Refused) -> list[Choice]:
    judge = _Judge(contest, verdicts, refused)
    choices = []
    for _, alike in itertools.groupby(
        map(judge.choose, contest.ranges), key=lambda choice: choice.kernel
    ):
        run = list(
            alike
        )  # neighbours with one winner become one choice, with the reasons of the first
        timings = {count: timing for each in run for count, timing in each.timings.items()}
        choices.append(
            replace(run[0], tokens=range(run[0].tokens.start, run[-1].tokens.stop), timings=timings)
        )
    return choices


def objections(
    contest: Candidates, verdicts: Verdicts, refused: Refused
) -> dict[Kernel, str | None]:
    """Why each kernel is out at every token count. The reference is the last resort, so no failure sets it aside."""

    def found(kernel: Kernel) -> str | None:
        verdict = verdicts.get((kernel.name, contest.spec))
        if verdict and verdict.failure and kernel.provider != REFERENCE:
            return verdict.describe(kernel, contest.platform)
        return refused.get(kernel.layout)

    return {kernel: reason or found(kernel) for kernel, reason in contest.excluded.items()}


def describe(tokens: range) -> str:
    if tokens.stop == ANY_COUNT.stop:
        return f"{tokens.start} or more tokens"
    if len(tokens) == 1:
        return "1 token" if tokens.start == 1 else f"{tokens.start} tokens"
    return f"{tokens.start} to {tokens.stop - 1} tokens"


class _Judge:
    def __init__(self, contest: Candidates, verdicts: Verdicts, refused: Refused) -> None:
        self.contest = contest
        self.verdicts = {
            each: verdicts.get((each.name, contest.spec), Verdict()) for each in contest.excluded
        }
        self.margin = _GRAPH_MARGIN if contest.platform.graphs else _HOST_MARGIN
        self.out = objections(contest, verdicts, refused)
        for kernel, reason in self.out.items():
            if reason and kernel.provider == contest.forced:
                roles = ", ".join(contest.roles)
                raise ValueError(
                    f"kernels: {contest.op.name}={kernel.provider} is not possible ({roles}): it {reason}"
                )
            if reason and any(kernel is pinned for _, pinned in contest.pinned):
                raise ValueError(
                    f"the plan does not fit: for {contest.title} it has {kernel.provider}, which {reason}"
                )
        self.other_layouts = self._in_other_layouts()
        self.out |= self.other_layouts

    def choose(self, tokens: range) -> Choice:
        contest, count = self.contest, self.contest.timed_at(tokens)
        out = {
            kernel: reason
            or (None if tokens.start in kernel.tokens else f"handles {describe(kernel.tokens)}")
            for kernel, reason in self.out.items()
        }
        able = self._by_priority([kernel for kernel, reason in out.items() if not reason], tokens)
        if asked := self._asked_for(able, tokens):
            winner, won, lost = asked
            reasons = dict.fromkeys(able, lost)
        else:
            winner = self._quickest(able, count)
            reasons = {
                kernel: self._loss(kernel, winner, tokens)
                for kernel in able
                if kernel is not winner
            }
            won = self._win(winner, able, count)
        rejected = tuple(
            Rejection(each.provider, why or reasons[each])
            for each, why in out.items()
            if each is not winner
        )
        error = max(self.verdicts[winner].errors.values(), default=None)
        timing = self._timing(winner, count) if count in tokens and not contest.pinned else None
        timings = {count: timing} if timing else {}
        return Choice(
            contest.spec,
            contest.roles,
            contest.captured,
            tokens,
            winner,
            won,
            rejected,
            error,
            timings,
        )

    def _by_priority(self, kernels: list[Kernel], tokens: range) -> list[Kernel]:
        spec, platform = self.contest.spec, self.contest.platform
        return sorted(
            kernels, key=lambda kernel: tokens.start not in kernel.fastest(spec, platform)
        )

    def _asked_for(self, able: list[Kernel], tokens: range) -> tuple[Kernel, str, str] | None:
        """The kernel that the user chose, why it won, and why the others lost."""
        if pinned := dict(self.contest.pinned).get(tokens):
            return pinned, "pinned by the plan file", f"the plan file pins {pinned.provider}"
        for providers, verb in (
            ([self.contest.forced], "force"),
            (self.contest.preferred, "prefer"),
        ):
            for kernel in (
                each for each in self.out if each in able and each.provider in providers
            ):
                done = "forced" if verb == "force" else "preferred"
                return (
                    kernel,
                    f"{done} by the kernels setting",
                    f"the kernels setting {verb}s {kernel.provider}",
                )
        return None

    def _quickest(self, able: list[Kernel], count: int) -> Kernel:
        """The first that no other beats."""
        return next(
            kernel
            for kernel in able
            if not any(self._beats(rival, kernel, count) for rival in able)
        )

    def _timing(self, kernel: Kernel, count: int) -> Timing | None:
        return self.verdicts[kernel].timings.get(count)

    def _keeps_graphs(self, kernel: Kernel) -> bool:
        return kernel.capturable and self.contest.captured and self.contest.platform.graphs

    def _beats(self, rival: Kernel, kernel: Kernel, count: int) -> bool:
        ours, theirs = self._timing(rival, count), self._timing(kernel, count)
        # No gain in one op pays for running the whole step without a graph.
        if not ours or not theirs or self._keeps_graphs(kernel) > self._keeps_graphs(rival):
            return False
        margin = self.margin if rival.capturable and kernel.capturable else _HOST_MARGIN
        noise = ours.median_us * max(margin, min(ours.spread + theirs.spread, 1))
        overlap = (
            min(_OVERLAP_US, ours.median_us / 5) if self.contest.platform.dependent_launch else 0
        )
        return ours.median_us + max(noise, overlap) < theirs.median_us

    def _win(self, winner: Kernel, able: list[Kernel], count: int) -> str:
        rivals = [kernel for kernel in able if kernel is not winner]
        if not rivals and not self.other_layouts:
            return "no other kernel is left"
        if not self._timing(winner, count):
            return "highest priority of those left"
        if not rivals:
            return "no other layout of the weights is clearly faster"
        return (
            "fastest"
            if all(self._beats(winner, each, count) for each in rivals)
            else "no rival is clearly faster"
        )

    def _loss(self, kernel: Kernel, winner: Kernel, tokens: range) -> str:
        count = self.contest.timed_at(tokens)
        own, best = self._timing(kernel, count), self._timing(winner, count)
        if own and best:
            times = f"{own.median_us:,.1f} µs against {best.median_us:,.1f} at {describe(range(count, count + 1))}"
            if self._beats(winner, kernel, count):
                return f"is slower: {times}"
            blocks = self._keeps_graphs(winner) > self._keeps_graphs(kernel)
            return (
                f"cannot run in a graph: {times}" if blocks else f"is not clearly faster: {times}"
            )
        if tokens.start not in (
            fastest := kernel.fastest(self.contest.spec, self.contest.platform)
        ):
            return (
                f"is known to be faster only at {describe(fastest)}"
                if fastest
                else "is not known to be faster here"
            )
        return f"{winner.provider} has a higher priority"

    def _in_other_layouts(self) -> dict[Kernel, str]:
        """Weights are held once: in the layout that is asked for, or else the first that no other beats overall."""
        able = [kernel for kernel, reason in self.out.items() if not reason]
        times = {
            kernel.layout: self._overall([each for each in able if each.layout is kernel.layout])
            for kernel in able
        }
        asked = self._asked_for(able, self.contest.ranges[0])
        best = min((time for time in times.values() if time), default=0.0)
        near = (
            kernel for kernel in able if (times[kernel.layout] or best) <= best * (1 + self.margin)
        )
        first = asked[0] if asked else next(near)

        def reason(layout: Layout | None) -> str:
            own, chosen = times[layout], times[first.layout]
            why = asked[2] if asked else f"{first.provider} has a higher priority"
            if own and chosen and not asked:
                return f"reads a layout whose best kernels take {own / chosen:.2f} times as long as {first.provider}"
            return f"{why}, and holds the weights in another layout"

        return {
            kernel: reason(kernel.layout) for kernel in able if kernel.layout is not first.layout
        }

    def _overall(self, kernels: list[Kernel]) -> float | None:
        """The geometric mean of the best that these kernels do at each count. None if a count was not timed."""
        times = []
        for count in {self.contest.timed_at(tokens) for tokens in self.contest.ranges}:
            timed = [kernel for kernel in kernels if self._timing(kernel, count)]
            if not timed:
                return None
            times.append(self.verdicts[self._quickest(timed, count)].timings[count].median_us)
        return statistics.geometric_mean(times)
