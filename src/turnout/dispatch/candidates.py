"""Lists the kernels that may compete for each spec, and the token counts to compare them at."""

import enum
import functools
import itertools
import operator
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from turnout.dispatch.catalog import Catalog
from turnout.dispatch.kernel import ANY_COUNT, Kernel
from turnout.dispatch.op import Op
from turnout.dispatch.overrides import Overrides
from turnout.platforms.platform import Platform

MAX_GRAPH_TOKENS = 1024  # beyond this, a step takes long enough to hide its launches

# The token counts at which kernels for decoding tend to overtake one another.
_BUCKET_SIZES = (1, 8, 16, 32, 64, 512)
_COARSE_BUCKET_SIZES = (1, 64)  # for a kernel whose only rival is the reference
_MAX_TIMED_TOKENS = 4096  # beyond this, time grows in proportion to the tokens
_RAGGED_TOKENS = 131  # a prime, so that it fills no tile
_CHECKED_TOKENS = (1, 5, 16, 64, _RAGGED_TOKENS)


class OpUse(NamedTuple):
    """One use that a model makes of an op."""

    op: Op[Any]
    spec: Any
    role: str  # a label for people, such as "qkv"
    in_decode_graph: bool = False  # it is part of the decode step, which runs in a CUDA graph
    per_sequence: bool = False  # it gets a row for each sequence, not for each token
    tokens: range = ANY_COUNT  # the row counts that it gets; the layer uses another op for the rest


class MaxBatch(NamedTuple):
    """The size of the largest batch that a plan must serve."""

    tokens: int = 8192
    sequences: int = 256


class ExclusionKind(enum.Enum):
    """The ways in which a kernel can be ruled out, apart from failing its trial."""

    UNSUPPORTED = enum.auto()  # it is not made for the device or the spec
    MISSING_LIBRARY = enum.auto()  # it would be eligible if its library were installed
    FAULTY_DECLARATION = enum.auto()
    BANNED = enum.auto()
    NOT_OPTED_IN = enum.auto()  # it would be eligible if the user asked for it
    OTHER_FORCED = enum.auto()
    NOT_PINNED = enum.auto()
    VETOED_BY_RANK = enum.auto()  # some tensor-parallel rank cannot run it


class Exclusion(NamedTuple):
    """Why a kernel is ruled out at every token count."""

    kind: ExclusionKind
    reason: str  # for people; it follows the kernel's name


@dataclass(frozen=True)
class Candidates:
    """The kernels for one op and spec, and what the user and the declarations say about them."""

    op: Op[Any]
    spec: Any
    platform: Platform
    roles: tuple[str, ...]
    in_decode_graph: bool
    max_tokens: int  # in one call
    kernels: tuple[Kernel, ...]  # in order of priority, with the reference last
    excluded: Mapping[Kernel, Exclusion]
    forced: str | None = None  # a provider
    preferred: tuple[str, ...] = ()  # providers
    pinned: Mapping[range, Kernel] = field(default_factory=dict)  # by a plan file
    tokens: range = ANY_COUNT  # the counts that calls may have

    @property
    def title(self) -> str:
        return f"{self.op.name} ({', '.join(self.roles)})"

    @property
    def eligible(self) -> list[Kernel]:
        """The kernels that are not excluded and take some of the calls, in order of priority."""
        allowed = [kernel for kernel in self.kernels if kernel not in self.excluded]
        return [kernel for kernel in allowed if common_counts(kernel.tokens, self.tokens)]

    @functools.cached_property
    def ranges(self) -> list[range]:
        """The calls' token counts, split into ranges wherever the winner may change."""
        if self.pinned:
            return list(self.pinned)
        eligible = self.eligible
        bucket_sizes = _BUCKET_SIZES if len(eligible) > 2 else _COARSE_BUCKET_SIZES

        # Where speed may change matters only up to the largest call.
        boundaries = {size + 1 for size in bucket_sizes}
        for kernel in eligible:
            fastest = kernel.fastest(self.spec, self.platform)
            if fastest:
                boundaries |= {fastest.start, fastest.stop}
        boundaries = {count for count in boundaries if 1 <= count <= self.max_tokens}

        # Where a kernel stops working matters at any size.
        for kernel in eligible:
            boundaries |= {kernel.tokens.start, kernel.tokens.stop}
        boundaries = {count for count in boundaries if count in self.tokens}
        boundaries |= {self.tokens.start, self.tokens.stop}
        return [range(start, stop) for start, stop in itertools.pairwise(sorted(boundaries))]

    def requested_kernel(self, usable: Container[Kernel]) -> Kernel | None:
        """Returns the usable kernel that is forced, or else the first that is preferred, if any."""
        by_priority = [kernel for kernel in self.kernels if kernel in usable]
        forced = [kernel for kernel in by_priority if kernel.provider == self.forced]
        preferred = [kernel for kernel in by_priority if kernel.provider in self.preferred]
        return next(iter(forced + preferred), None)

    def timed_at(self, tokens: range) -> int:
        """Returns the token count whose timings decide a range."""
        return min(tokens[-1], self.max_tokens, _MAX_TIMED_TOKENS)

    def counts_to_time(self, kernel: Kernel) -> set[int]:
        """Returns the token counts at which the trial benchmarks a kernel."""
        if self.pinned:
            return set()
        return {count for count in map(self.timed_at, self.ranges) if count in kernel.tokens}

    def counts_to_check(self, kernel: Kernel) -> set[int]:
        """Returns the token counts at which the trial checks a kernel.

        They are small and ragged counts, the largest, each that is timed, and one for each
        compiled variant.
        """
        if kernel.is_reference:  # it is right by definition, so one check only measures its error
            return self._clamp(kernel, [_RAGGED_TOKENS])
        counts = {*_CHECKED_TOKENS, self.max_tokens, *self.counts_to_time(kernel)}
        return self._clamp(kernel, counts) | self.variant_counts(kernel)

    def variant_counts(self, kernel: Kernel) -> set[int]:
        """Returns token counts that between them make a kernel compile all that it will need."""
        return self._clamp(kernel, kernel.variants(self.spec, self.platform))

    def _clamp(self, kernel: Kernel, counts: Iterable[int]) -> set[int]:
        smallest = max(self.tokens.start, kernel.tokens.start)
        largest = min(self.max_tokens, kernel.tokens[-1])
        return {max(min(count, largest), smallest) for count in counts}


def common_counts(first: range, second: range) -> range:
    """Returns the token counts that are in both ranges."""
    return range(max(first.start, second.start), min(first.stop, second.stop))


def find_candidates(
    op_uses: Iterable[OpUse],
    platform: Platform,
    catalog: Catalog,
    overrides: Overrides,
    max_batch: MaxBatch,
) -> list[Candidates]:
    """Returns the candidates for each distinct op and spec among `op_uses`."""
    uses_by_spec: dict[tuple[Op[Any], Any], list[OpUse]] = {}
    for use in op_uses:
        uses_by_spec.setdefault((use.op, use.spec), []).append(use)

    all_candidates = []
    for (op, spec), uses in uses_by_spec.items():
        kernels = catalog.candidates(op, spec, platform)
        fewest_rows = min(use.tokens.start for use in uses)
        candidates = Candidates(
            op=op,
            spec=spec,
            platform=platform,
            roles=tuple(dict.fromkeys(use.role for use in uses)),
            in_decode_graph=any(use.in_decode_graph for use in uses),
            max_tokens=max(_max_rows(use, max_batch) for use in uses),
            kernels=tuple(kernels),
            excluded=_find_exclusions(kernels, spec, platform, overrides),
            forced=overrides.forced.get(op.name),
            preferred=tuple(provider for name, provider in overrides.preferred if name == op.name),
            tokens=range(fewest_rows, max(use.tokens.stop for use in uses)),
        )
        all_candidates.append(candidates)
    return all_candidates


def _max_rows(use: OpUse, max_batch: MaxBatch) -> int:
    """Returns the largest of a use's row counts that a batch can reach, or else its smallest."""
    num_rows = max_batch.sequences if use.per_sequence else max_batch.tokens
    return max(min(num_rows, use.tokens[-1]), use.tokens.start)


def find_exclusion(
    kernel: Kernel, spec: Any, platform: Platform, overrides: Overrides
) -> Exclusion | None:
    """Returns why its declaration or the user's overrides rule a kernel out, or None."""
    op_and_provider = (kernel.op.name, kernel.provider)
    forced = overrides.forced.get(kernel.op.name) == kernel.provider
    try:
        exclusion = _declared_exclusion(kernel, spec, platform, forced)
    except Exception as error:
        reason = f"has a faulty declaration, which raised {type(error).__name__}: {error}"
        return Exclusion(ExclusionKind.FAULTY_DECLARATION, reason)

    kind = exclusion.kind if exclusion else None
    if op_and_provider in overrides.banned and kind is not ExclusionKind.UNSUPPORTED:
        return Exclusion(ExclusionKind.BANNED, "banned by the kernels setting")
    if kind is ExclusionKind.NOT_OPTED_IN and (forced or op_and_provider in overrides.preferred):
        return None
    return exclusion


def _find_exclusions(
    kernels: Sequence[Kernel], spec: Any, platform: Platform, overrides: Overrides
) -> dict[Kernel, Exclusion]:
    forced = overrides.forced.get(kernels[0].op.name)
    # A forced kernel that takes every token count leaves nothing to try the others for.
    forced_takes_all = any(
        kernel.provider == forced and kernel.tokens == ANY_COUNT for kernel in kernels
    )
    displaced = Exclusion(ExclusionKind.OTHER_FORCED, f"the kernels setting forces {forced}")

    excluded = {}
    for kernel in kernels:
        exclusion = find_exclusion(kernel, spec, platform, overrides)
        if exclusion:
            excluded[kernel] = exclusion
        elif forced_takes_all and kernel.provider != forced:
            excluded[kernel] = displaced
    return excluded


def _declared_exclusion(
    kernel: Kernel, spec: Any, platform: Platform, forced: bool
) -> Exclusion | None:
    """Returns why a kernel's declaration rules it out. A faulty declaration raises an error."""
    unsupported = kernel.unsupported(spec, platform, forced)
    if unsupported:
        return Exclusion(ExclusionKind.UNSUPPORTED, unsupported)
    unmet = kernel.unmet_requirement(platform)
    if unmet:
        return Exclusion(ExclusionKind.MISSING_LIBRARY, unmet)

    _call_declared_functions(kernel, spec, platform)
    drawback = None
    if kernel.opt_in:
        drawback = "changes the numbers"
    elif kernel.is_for(platform):
        drawback = kernel.slow_build(platform)
    if drawback:
        reason = f"{drawback}, so it is opt-in: --kernels +{kernel.provider}"
        return Exclusion(ExclusionKind.NOT_OPTED_IN, reason)
    return None


def _call_declared_functions(kernel: Kernel, spec: Any, platform: Platform) -> None:
    """Raises an error if a function in the declaration fails or does not return integers.

    A plugin's declaration must fail here, where the failure becomes a reason, or not at all.
    """
    padding = kernel.layout.extra_bytes(spec) if kernel.layout else 0
    fastest = kernel.fastest(spec, platform)
    for number in (fastest.start, *kernel.variants(spec, platform), padding):
        operator.index(number)
