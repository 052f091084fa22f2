"""For each spec that a model needs: the kernels that may compete for it, and the token counts that they meet at."""

import functools
import itertools
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from turnout.dispatch.catalog import Catalog
from turnout.dispatch.kernel import ANY_COUNT, REFERENCE, Kernel
from turnout.dispatch.op import Op
from turnout.dispatch.overrides import Overrides
from turnout.platforms.platform import Platform

_RUNGS = (1, 8, 16, 32, 64, 512)  # where kernels for decoding tend to overtake one another
_FEW_RUNGS = (1, 64)  # for a kernel whose only rival is the reference
_MAX_TIMED = 4096  # beyond this, time grows in step with the tokens
MAX_GRAPH_TOKENS = 1024  # tokens. Beyond this, a step takes long enough to hide its launches.
_RAGGED = 131  # a prime, so that it fills no tile
_CHECKED = (1, 5, 16, 64, _RAGGED)


class OpUse(NamedTuple):
    """One use that a model makes of an op."""

    op: Op[Any]
    spec: Any
    role: str  # for people, such as "qkv"
    captured: bool = False  # it is part of the decode step, which runs in a graph
    per_sequence: bool = False  # it gets a row for each sequence, not for each token


class MaxBatch(NamedTuple):
    """The largest batch."""

    tokens: int = 8192
    sequences: int = 256


@dataclass(frozen=True)
class Candidates:
    op: Op[Any]
    spec: Any
    platform: Platform
    roles: tuple[str, ...]
    captured: bool
    most: int  # tokens in a call
    excluded: Mapping[
        Kernel, str | None
    ]  # for every kernel in order of priority: why it is out, or None
    forced: str | None = None
    preferred: tuple[str, ...] = ()
    pinned: tuple[tuple[range, Kernel], ...] = ()
    vetoed: frozenset[Kernel] = (
        frozenset()
    )  # those that are excluded because some rank cannot run them

    @property
    def title(self) -> str:
        return f"{self.op.name} ({', '.join(self.roles)})"

    @property
    def eligible(self) -> list[Kernel]:
        return [kernel for kernel, reason in self.excluded.items() if not reason]

    @functools.cached_property
    def ranges(self) -> list[range]:
        """Token counts, cut wherever the winner may change."""
        if self.pinned:
            return [tokens for tokens, _ in self.pinned]
        spans = [each.fastest(self.spec, self.platform) for each in self.eligible]
        spans += [range(1, rung + 1) for rung in (_RUNGS if len(self.eligible) > 2 else _FEW_RUNGS)]
        ends = {
            end
            for span in spans
            if span
            for end in (span.start, span.stop)
            if 1 <= end <= self.most
        }
        ends |= {
            ANY_COUNT.stop,
            *(end for each in self.eligible for end in (each.tokens.start, each.tokens.stop)),
        }
        return [range(start, stop) for start, stop in itertools.pairwise(sorted(ends))]

    def timed_at(self, tokens: range) -> int:
        """The count whose times decide a range."""
        return min(tokens[-1], self.most, _MAX_TIMED)

    def counts_to_time(self, kernel: Kernel) -> set[int]:
        return (
            set()
            if self.pinned
            else {count for count in map(self.timed_at, self.ranges) if count in kernel.tokens}
        )

    def counts_to_check(self, kernel: Kernel) -> set[int]:
        """Small and ragged counts, the largest, each compiled variant and each that is timed."""
        if kernel.provider == REFERENCE:  # which is right by definition: this only shows its error
            return {min(_RAGGED, self.most)}
        return self._within(
            kernel, {*_CHECKED, self.most, *self.counts_to_time(kernel)}
        ) | self.variant_counts(kernel)

    def variant_counts(self, kernel: Kernel) -> set[int]:
        return self._within(kernel, kernel.variants(self.spec, self.platform))

    def _within(self, kernel: Kernel, counts: Iterable[int]) -> set[int]:
        last = min(self.most, kernel.tokens[-1])
        return {max(min(count, last), kernel.tokens.start) for count in counts}


def find_candidates(
    needs: Iterable[OpUse],
    platform: Platform,
    catalog: Catalog,
    overrides: Overrides,
    largest: MaxBatch,
) -> list[Candidates]:
    uses: dict[tuple[Op[Any], Any], list[OpUse]] = {}
    for need in needs:
        uses.setdefault((need.op, need.spec), []).append(need)
    contests = []
    for (op, spec), alike in uses.items():
        candidates, forced = catalog.candidates(op, spec, platform), overrides.forced.get(op.name)
        excluded = {kernel: exclusion(kernel, spec, platform, overrides) for kernel in candidates}
        contest = Candidates(
            op,
            spec,
            platform,
            roles=tuple(dict.fromkeys(need.role for need in alike)),
            captured=any(need.captured for need in alike),
            most=max(largest.sequences if need.per_sequence else largest.tokens for need in alike),
            excluded=excluded | _beside_forced(excluded, forced),
            forced=forced,
            preferred=tuple(provider for name, provider in overrides.preferred if name == op.name),
        )
        contests.append(contest)
    return contests


def exclusion(kernel: Kernel, spec: Any, platform: Platform, overrides: Overrides) -> str | None:
    """Why a kernel is out at every token count: it is not eligible, or not allowed."""
    forced, pair = (
        overrides.forced.get(kernel.op.name) == kernel.provider,
        (kernel.op.name, kernel.provider),
    )
    unless_asked = None
    try:
        objection = kernel.objection(spec, platform, forced)
        if not objection:
            _evaluate(kernel, spec, platform)
            unless_asked = opt_in_reason(kernel, platform)
    except Exception as error:
        objection = f"has a faulty declaration, which raised {type(error).__name__}: {error}"
    if pair in overrides.banned and objection in (None, kernel.unmet_requirement(platform)):
        return "banned by the kernels setting"
    if not objection and not forced and pair not in overrides.preferred:
        return unless_asked
    return objection


def _evaluate(kernel: Kernel, spec: Any, platform: Platform) -> None:
    """A plugin's declaration must fail here, where that is a reason, or not at all."""
    padding = kernel.layout.extra_bytes(spec) if kernel.layout else 0
    for number in (kernel.fastest(spec, platform).start, *kernel.variants(spec, platform), padding):
        operator.index(number)


def opt_in_reason(kernel: Kernel, platform: Platform) -> str | None:
    """Returns why a kernel runs only when it is asked for, or None if asking makes no difference."""
    why = None
    if kernel.opt_in:
        why = "changes the numbers"
    elif kernel.is_for(platform) and not kernel.unmet_requirement(platform):
        why = kernel.slow_build(platform)
    return f"{why}, so it is opt-in: --kernels +{kernel.provider}" if why else None


def _beside_forced(excluded: Mapping[Kernel, str | None], forced: str | None) -> dict[Kernel, str]:
    """A forced kernel that takes every count leaves nothing for the others, so they are not even tried."""
    if not any(kernel.provider == forced and kernel.tokens == ANY_COUNT for kernel in excluded):
        return {}
    others = (
        kernel for kernel, reason in excluded.items() if not reason and kernel.provider != forced
    )
    return dict.fromkeys(others, f"the kernels setting forces {forced}")
