"""Makes all tensor-parallel ranks agree on one plan.

A kernel that any rank cannot run is excluded on all of them, and rank 0's timings decide the rest.
"""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, TypedDict

from turnout.dispatch.candidates import Candidates, Exclusion, ExclusionKind
from turnout.dispatch.plan import Plan
from turnout.dispatch.verdict import Timing, Verdict
from turnout.distributed.group import Group
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform


class _SpecReport(TypedDict):
    """What one rank knows about the kernels for one spec. Kernels go by provider."""

    max_tokens: int
    eligible: list[str]
    unusable: dict[str, str | None]  # for every installed kernel: the reason, or None if usable
    timings: dict[str, list[tuple[int, Timing]]]  # with their token counts


class _RankReport(TypedDict):
    """What one rank knows, in plain values that can be sent as JSON."""

    platform: dict[str, Any]
    tried: bool
    disturbed: bool
    specs: list[_SpecReport]


def sync_plan(plan: Plan, group: Group, device: Device) -> Plan:
    """Returns the plan that every rank will run, once each has loaded its kernels."""
    if group.rank_info.world_size == 1:
        return plan.load_kernels(device)
    while True:
        reports = group.all_gather_object(_report(plan))
        agreed = _merge(plan, reports)
        # A kernel that fails to load changes this rank's plan, and then all must merge again.
        plan = agreed.load_kernels(device)
        loaded_by_rank = group.all_gather_object(plan is agreed)
        if all(loaded_by_rank):
            break
    # Choices can still differ, if the ranks' environments force or prefer different kernels.
    require_same(group, _summarise_choices(plan))
    return plan


def require_same(group: Group, values: Mapping[str, object]) -> None:
    """Raises ValueError, naming the first of `values` in which any rank differs from rank 0."""
    first, *others = group.all_gather_object({name: repr(value) for name, value in values.items()})
    for rank, other in enumerate(others, 1):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise ValueError(
                    f"the ranks must be alike: {name} is {first.get(name)} on rank 0, "
                    f"but {other.get(name)} on rank {rank}"
                )


def _report(plan: Plan) -> _RankReport:
    return _RankReport(
        platform=asdict(plan.platform),
        tried=plan.tried,
        disturbed=plan.disturbed,
        specs=[_report_spec(plan, candidates) for candidates in plan.candidates],
    )


def _report_spec(plan: Plan, candidates: Candidates) -> _SpecReport:
    unusable = plan.unusable(candidates)
    timings = {}
    for kernel in candidates.kernels:
        verdict = plan.verdicts.get((kernel.name, candidates.spec), Verdict())
        timings[kernel.provider] = list(verdict.timings.items())
    return _SpecReport(
        max_tokens=candidates.max_tokens,
        eligible=[kernel.provider for kernel in candidates.eligible],
        unusable={kernel.provider: unusable.get(kernel) for kernel in candidates.kernels},
        timings=timings,
    )


def _merge(plan: Plan, reports: list[_RankReport]) -> Plan:
    """Returns this rank's plan with every rank's exclusions and rank 0's timings.

    Each rank selects as if it were on rank 0's device, so that all come to the same choices.
    """
    first_platform = Platform(**reports[0]["platform"])
    verdicts = dict(plan.verdicts)
    merged_candidates = []
    specs_by_rank = [report["specs"] for report in reports]
    for candidates, *spec_reports in zip(plan.candidates, *specs_by_rank, strict=True):
        first = spec_reports[0]
        excluded = dict(candidates.excluded)
        for kernel in candidates.eligible:
            veto = _find_veto(kernel.provider, spec_reports)
            if veto:
                excluded[kernel] = veto
            first_timings = first["timings"].get(kernel.provider, [])
            timings = {tokens: Timing(*timing) for tokens, timing in first_timings}
            key = (kernel.name, candidates.spec)
            verdicts[key] = replace(verdicts.get(key, Verdict()), timings=timings)
        merged = replace(
            candidates, platform=first_platform, max_tokens=first["max_tokens"], excluded=excluded
        )
        merged_candidates.append(merged)
    return replace(
        plan,
        candidates=merged_candidates,
        verdicts=verdicts,
        tried=all(report["tried"] for report in reports),
        disturbed=reports[0]["disturbed"],
    )


def _find_veto(provider: str, reports: list[_SpecReport]) -> Exclusion | None:
    """Returns an exclusion that names the first rank that cannot run a kernel, if one is needed.

    None is needed if the kernel was eligible on every rank and failed on every rank.
    """
    reasons = [report["unusable"].get(provider, "is not installed") for report in reports]
    if all(reasons) and all(provider in report["eligible"] for report in reports):
        return None
    for rank, reason in enumerate(reasons):
        if reason:
            return Exclusion(ExclusionKind.VETOED_BY_RANK, f"is out on rank {rank}: {reason}")
    return None


def _summarise_choices(plan: Plan) -> dict[str, object]:
    """Returns each spec's kernels and layout, under a name that suits `require_same`'s error."""
    summaries: dict[str, object] = {}
    for number, candidates in enumerate(plan.candidates, 1):
        choices = plan.choices_for(candidates.op, candidates.spec)
        ranges = [(choice.kernel.provider, choice.tokens.start) for choice in choices]
        layout = plan.layout(candidates.op, candidates.spec)
        layout_name = layout.name if layout else None
        summaries[f"choice {number}, for {candidates.title},"] = (ranges, layout_name)
    return summaries
