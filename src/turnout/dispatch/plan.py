"""The plan: the kernel that runs for each spec and range of token counts, and why."""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from turnout.dispatch import failures
from turnout.dispatch.candidates import Candidates, ExclusionKind, MaxBatch, OpUse, find_candidates
from turnout.dispatch.catalog import Catalog
from turnout.dispatch.choice import Choice, RefusedLayouts, select_kernels, unusable_kernels
from turnout.dispatch.hashing import digest, kernel_hash
from turnout.dispatch.kernel import Kernel
from turnout.dispatch.layout import Layout, sample_arguments
from turnout.dispatch.op import Function, Op
from turnout.dispatch.overrides import Overrides
from turnout.dispatch.verdict import Verdict, Verdicts
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform
from turnout.platforms.plugins import skipped_if_broken

# The exclusions that the user can lift, by installing a library or by opting in.
_CURABLE = (ExclusionKind.MISSING_LIBRARY, ExclusionKind.NOT_OPTED_IN)


@dataclass(frozen=True)
class Plan:
    """The kernels that a model runs.

    `choices` follows from the other fields, so `dataclasses.replace` selects the kernels again.
    Making a plan raises ValueError if a kernel that is forced or pinned cannot run.
    """

    platform: Platform
    candidates: Sequence[Candidates]  # for each op and spec
    verdicts: Verdicts = field(default_factory=dict)
    tried: bool = False  # every eligible kernel has a verdict
    refused_layouts: RefusedLayouts = field(default_factory=dict)
    disturbed: bool = False  # other work spoilt some timings, so priority decides in their place
    choices: tuple[Choice, ...] = field(init=False)

    def __post_init__(self) -> None:
        choices = []
        for candidates in self.candidates:
            choices += select_kernels(candidates, self.verdicts, self.refused_layouts)
        object.__setattr__(self, "choices", tuple(choices))

    @cached_property
    def key(self) -> str:
        """A hash of the choices and of the code and device that they run on.

        It identifies the plan in reports. The store is keyed on each kernel's own hash.
        """
        hashes = [
            (kernel_hash(choice.kernel, choice.spec, self.platform), choice.tokens)
            for choice in self.choices
        ]
        return digest(hashes)

    @property
    def hint(self) -> str | None:
        """A sentence about a kernel that would be faster if the user installed it or opted in."""
        for candidates in self.candidates:
            if _user_has_chosen(candidates):
                continue
            for kernel, exclusion in candidates.excluded.items():
                if exclusion.kind not in _CURABLE:
                    continue
                with skipped_if_broken(f"the hint of {kernel.name}"):
                    hint = kernel.hint(self.platform)
                    if hint:
                        return str(hint)
        return None

    @property
    def uncapturable(self) -> list[str]:
        """The names of the kernels that keep the decode step out of a CUDA graph."""
        kernels = [choice.kernel for choice in self.choices if choice.in_decode_graph]
        return sorted({kernel.name for kernel in kernels if not kernel.capturable})

    def choices_for(self, op: Op[Any], spec: Any) -> list[Choice]:
        """Returns the choices for one spec, in ascending order of token counts."""
        choices = [
            choice for choice in self.choices if choice.kernel.op is op and choice.spec == spec
        ]
        if not choices:
            raise LookupError(f"the plan has no {op.name} for {spec}")
        return choices

    def unusable(self, candidates: Candidates) -> dict[Kernel, str]:
        """Returns those of the candidates that cannot run at all, each with the reason."""
        return unusable_kernels(candidates, self.verdicts, self.refused_layouts)

    def layout(self, op: Op[Any], spec: Any) -> Layout | None:
        """Returns the layout that the weights must be in for the function that `bind` returns."""
        return self.choices_for(op, spec)[0].kernel.layout

    def bind(self, op: Op[Any], spec: Any, device: Device) -> Function:
        """Returns the function that a layer calls, which picks its kernel by token count alone."""
        choices = self.choices_for(op, spec)
        functions = [choice.kernel.bind(spec, device) for choice in choices]
        if len(functions) == 1:
            return functions[0]
        stops = [choice.tokens.stop for choice in choices]

        def dispatch(first: torch.Tensor, *rest: Any) -> Any:
            return functions[bisect.bisect_right(stops, first.shape[0])](first, *rest)

        return dispatch

    def compile(self, device: Device) -> None:
        """Warms up every variant that the chosen kernels compile, so that no request waits."""
        with device.fork_rng():
            for candidates in self.candidates:
                for choice in self.choices_for(candidates.op, candidates.spec):
                    self._warm_up(choice, candidates.max_tokens, device)

    def without(self, layout: Layout | None, reason: str) -> "Plan":
        """Returns the plan with no kernel that reads `layout`."""
        return replace(self, refused_layouts={**self.refused_layouts, layout: reason})

    def load_kernels(self, device: Device) -> "Plan":
        """Builds the chosen kernels, and returns the plan without those that fail to build.

        A kernel that passed its trial in a child may still fail to load in this process.
        If none fails, the result is this same plan.
        """
        for choice in self.choices:
            if choice.kernel.is_reference:
                continue
            try:
                choice.kernel.bind(choice.spec, device)
            except Exception as error:
                return self._with_load_failure(choice, error).load_kernels(device)
        return self

    def _with_load_failure(self, choice: Choice, error: Exception) -> "Plan":
        cause = failures.summary(error)
        failure = f"raised {type(error).__name__} as the engine loaded it: {cause}"
        verdicts = dict(self.verdicts)
        verdicts[choice.kernel.name, choice.spec] = Verdict(failure, transient=True)
        return replace(self, verdicts=verdicts)

    def _warm_up(self, choice: Choice, max_tokens: int, device: Device) -> None:
        kernel = choice.kernel
        variants = kernel.variants(choice.spec, self.platform)
        # A range's first and last variants may have been declared with counts outside it.
        largest = min(choice.tokens[-1], max_tokens)
        counts = {min(max(count, choice.tokens.start), largest) for count in variants}
        if not counts or kernel.is_interpreted(self.platform):
            return
        function = kernel.bind(choice.spec, device)
        for count in sorted(counts):
            if count in choice.tokens:
                function(*sample_arguments(kernel.layout, kernel.op, choice.spec, count, device))


def make_plan(
    op_uses: Iterable[OpUse],
    platform: Platform,
    catalog: Catalog,
    overrides: Overrides,
    max_batch: MaxBatch | None = None,
) -> Plan:
    """Returns a plan from the kernels' declarations alone. `try_plan` adds the trial's verdicts."""
    candidates = find_candidates(op_uses, platform, catalog, overrides, max_batch or MaxBatch())
    return Plan(platform, candidates)


def _user_has_chosen(candidates: Candidates) -> bool:
    if candidates.forced or candidates.pinned:
        return True
    return any(kernel.provider in candidates.preferred for kernel in candidates.eligible)
