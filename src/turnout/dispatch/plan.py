"""The plan: for each spec and range of token counts, the kernel that runs and why the others do not."""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from turnout.dispatch import failures
from turnout.dispatch.candidates import Candidates, MaxBatch, OpUse, find_candidates, opt_in_reason
from turnout.dispatch.catalog import Catalog
from turnout.dispatch.choice import Choice, Refused, decide, objections
from turnout.dispatch.hashing import digest, identity
from turnout.dispatch.kernel import REFERENCE, Kernel
from turnout.dispatch.layout import Layout, sample_in
from turnout.dispatch.op import Function, Op
from turnout.dispatch.overrides import Overrides
from turnout.dispatch.plugins import skipped_if_broken
from turnout.dispatch.verdict import Verdict, Verdicts
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform


@dataclass(frozen=True)
class Plan:
    """Making one raises an error if a kernel that is forced or pinned cannot run."""

    platform: Platform
    contests: Sequence[Candidates]
    verdicts: Verdicts = field(default_factory=dict)
    tried: bool = False  # every kernel that competed has a verdict
    refused: Refused = field(default_factory=dict)
    disturbed: bool = False  # other work spoilt some timings, so priority decides in their place
    choices: tuple[Choice, ...] = field(init=False)

    def __post_init__(self) -> None:
        choices = tuple(
            choice for each in self.contests for choice in decide(each, self.verdicts, self.refused)
        )
        object.__setattr__(self, "choices", choices)

    def without(self, layout: Layout | None, reason: str) -> "Plan":
        return replace(self, refused={**self.refused, layout: reason})

    def loaded(self, device: Device) -> "Plan":
        """Without the kernels that cannot be built in this process, whatever a child once found."""
        for each in (each for each in self.choices if each.kernel.provider != REFERENCE):
            try:
                each.kernel.bind(each.spec, device)
            except Exception as error:
                failure = f"raised {type(error).__name__} as the engine loaded it: {failures.summary(error)}"
                failed = Verdict(failure, transient=True)
                return replace(
                    self, verdicts={**self.verdicts, (each.kernel.name, each.spec): failed}
                ).loaded(device)
        return self

    @cached_property
    def key(self) -> str:
        """A hash of the choices and of what they run on. Anything compiled from a plan must be keyed on it."""
        return digest(
            [
                (identity(each.kernel, each.spec, self.platform), each.tokens)
                for each in self.choices
            ]
        )

    @property
    def hint(self) -> str | None:
        """What would be faster if the user installed it or opted in, unless the user has decided already."""
        for contest in (each for each in self.contests if not (each.forced or each.pinned)):
            if any(kernel.provider in contest.preferred for kernel in contest.eligible):
                continue
            for kernel, reason in contest.excluded.items():
                with skipped_if_broken(f"the hint of {kernel.name}"):
                    curable = (
                        kernel.unmet_requirement(self.platform),
                        opt_in_reason(kernel, self.platform),
                    )
                    wanting = reason and reason in curable
                    if wanting and (hint := kernel.hint(self.platform)):
                        return str(hint)
        return None

    @property
    def uncapturable(self) -> list[str]:
        """The kernels that keep the decode step out of a graph."""
        kernels = (
            each.kernel for each in self.choices if each.captured and not each.kernel.capturable
        )
        return sorted({kernel.name for kernel in kernels})

    def bind(self, op: Op[Any], spec: Any, device: Device) -> Function:
        """The function that a layer holds. All that is left to do when it is called is to look at the token count."""
        choices = self.choices_for(op, spec)
        functions = [each.kernel.bind(spec, device) for each in choices]
        if len(functions) == 1:
            return functions[0]
        stops = [each.tokens.stop for each in choices]

        def by_range(first: torch.Tensor, *rest: Any) -> Any:
            return functions[bisect.bisect_right(stops, first.shape[0])](first, *rest)

        return by_range

    def layout(self, op: Op[Any], spec: Any) -> Layout | None:
        """The layout that the weights must be in for the function that `bind` returns."""
        return self.choices_for(op, spec)[0].kernel.layout

    def compile(self, device: Device) -> None:
        """Run each kernel on samples wherever a token count would make it compile, so that no request waits for it."""
        chosen = (
            (each, contest)
            for contest in self.contests
            for each in self.choices_for(contest.op, contest.spec)
        )
        with device.own_random_numbers():
            for each, contest in chosen:
                kernel, last = each.kernel, min(each.tokens[-1], contest.most)
                # The variants that a range begins and ends in may have been declared with counts outside it.
                counts = {
                    min(max(count, each.tokens.start), last)
                    for count in kernel.variants(each.spec, self.platform)
                }
                if counts and not kernel.is_interpreted(self.platform):
                    function = kernel.bind(each.spec, device)
                    for tokens in sorted(count for count in counts if count in each.tokens):
                        function(*sample_in(kernel.layout, kernel.op, each.spec, tokens, device))

    def able(self, contest: Candidates) -> list[Kernel]:
        """The kernels that nothing sets aside, whether or not they won."""
        return [
            kernel
            for kernel, reason in objections(contest, self.verdicts, self.refused).items()
            if not reason
        ]

    def choices_for(self, op: Op[Any], spec: Any) -> list[Choice]:
        choices = [each for each in self.choices if each.kernel.op is op and each.spec == spec]
        if not choices:
            raise LookupError(f"the plan has no {op.name} for {spec}")
        return choices


def make_plan(
    needs: Iterable[OpUse],
    platform: Platform,
    catalog: Catalog,
    overrides: Overrides,
    largest: MaxBatch | None = None,
) -> Plan:
    """From the kernels' declarations alone."""
    return Plan(
        platform, find_candidates(needs, platform, catalog, overrides, largest or MaxBatch())
    )
