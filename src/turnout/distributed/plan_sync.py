"""Brings the ranks to one plan: a kernel that is out on any is out on all, and the first rank's times decide."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from turnout.dispatch.candidates import Candidates
from turnout.dispatch.choice import objections
from turnout.dispatch.plan import Plan
from turnout.dispatch.verdict import Timing, Verdict
from turnout.distributed.group import Group
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform

Json = dict[str, Any]


def require_same(group: Group, values: Mapping[str, object]) -> None:
    """Raises an error that names the first value in which a rank differs from the first rank."""
    first, *others = group.all_gather_object({name: repr(value) for name, value in values.items()})
    for rank, theirs in enumerate(others, 1):
        for name in (name for name in {**first, **theirs} if first.get(name) != theirs.get(name)):
            told = f"{name} is {first.get(name)} on rank 0, but {theirs.get(name)} on rank {rank}"
            raise ValueError(f"the ranks must be alike: {told}")


def sync_plan(plan: Plan, group: Group, device: Device) -> Plan:
    """The plan that every rank will run, whose kernels each has loaded."""
    if group.rank_info.world_size == 1:
        return plan.loaded(device)
    while True:
        common = merged(plan, group.all_gather_object(findings(plan)))
        plan = common.loaded(device)
        if all(group.all_gather_object(plan is common)):
            break
    require_same(group, dict(_choices(plan)))
    return plan


def findings(plan: Plan) -> Json:
    """What one rank knows."""

    def of(contest: Candidates) -> Json:
        out = objections(contest, plan.verdicts, plan.refused)
        known = {
            each.provider: plan.verdicts.get((each.name, contest.spec), Verdict()) for each in out
        }
        return dict(
            most=contest.most,
            eligible=[kernel.provider for kernel in contest.eligible],
            out={kernel.provider: reason for kernel, reason in out.items()},
            timings={
                provider: list(verdict.timings.items()) for provider, verdict in known.items()
            },
        )

    contests = list(map(of, plan.contests))
    return dict(
        platform=asdict(plan.platform),
        tried=plan.tried,
        disturbed=plan.disturbed,
        contests=contests,
    )


def merged(plan: Plan, everyone: list[Json]) -> Plan:
    """Each rank decides as if it were on the first rank's device, so that all come to the same."""
    first, contests, verdicts = Platform(**everyone[0]["platform"]), [], dict(plan.verdicts)
    for contest, *found in zip(
        plan.contests, *(each["contests"] for each in everyone), strict=True
    ):
        vetoes = {
            kernel: why for kernel in contest.eligible if (why := _veto(kernel.provider, found))
        }
        for kernel in contest.eligible:
            timings = {
                count: Timing(*timing)
                for count, timing in found[0]["timings"].get(kernel.provider, ())
            }
            key = kernel.name, contest.spec
            verdicts[key] = replace(verdicts.get(key, Verdict()), timings=timings)
        excluded, vetoed = {**contest.excluded, **vetoes}, contest.vetoed.union(vetoes)
        contests.append(
            replace(
                contest, platform=first, most=found[0]["most"], excluded=excluded, vetoed=vetoed
            )
        )
    tried = all(each["tried"] for each in everyone)
    return replace(
        plan, contests=contests, verdicts=verdicts, tried=tried, disturbed=everyone[0]["disturbed"]
    )


def _veto(provider: str, found: list[Json]) -> str | None:
    """None where the ranks are of one mind already: it competed on all, and passed on all or on none."""
    reasons = [each["out"].get(provider, "is not installed") for each in found]
    if not any(reasons) or (all(reasons) and all(provider in each["eligible"] for each in found)):
        return None
    return next(f"is out on rank {rank}: {reason}" for rank, reason in enumerate(reasons) if reason)


def _choices(plan: Plan) -> Iterator[tuple[str, object]]:
    """They can still differ where the ranks' environments force or prefer different kernels."""
    for number, each in enumerate(plan.contests, 1):
        layout, choices = plan.layout(each.op, each.spec), plan.choices_for(each.op, each.spec)
        ranges = [(choice.kernel.provider, choice.tokens.start) for choice in choices]
        yield f"choice {number}, for {each.title},", (ranges, layout and layout.name)
