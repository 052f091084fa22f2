"""The one warning that a user gets about a plan."""

from collections.abc import Iterator

from turnout.dispatch.candidates import Candidates
from turnout.dispatch.kernel import ANY, REFERENCE, Kernel
from turnout.dispatch.plan import Plan
from turnout.validation import listed

_MAX_CAUSES = 3


def warning(plan: Plan, graphs: bool) -> str | None:
    """Which kernels are out, what that costs, and the cure. `graphs` says whether the engine would capture any."""
    blocking = plan.uncapturable if graphs else []
    slow: set[str] = set()
    causes: dict[str, str] = {}  # the first of each provider
    for contest in plan.contests:
        winners = [choice.kernel for choice in plan.choices_for(contest.op, contest.spec)]
        # The reference and steps without a graph are several times slower. PyTorch's own kernels are not.
        plain = any(kernel.provider == REFERENCE or kernel.name in blocking for kernel in winners)
        for kernel, cause in _losses(plan, contest, plain):
            causes.setdefault(kernel.provider, cause)
            slow.update(
                [contest.op.name] if plain and not kernel.plugin else []
            )  # a plugin's speed is unknown
    distinct = list(dict.fromkeys(causes.values()))
    told = "; ".join(
        distinct[:_MAX_CAUSES] + (["`turnout explain` has more"] if distinct[_MAX_CAUSES:] else [])
    )
    if slow:
        cost = f"{listed(sorted(slow))} will be much slower" + (
            ", and no graphs are captured" if blocking else ""
        )
        return f"{cost}: {told}"
    if blocking:
        return f"decoding will be slow: {listed(blocking)} cannot run in a graph" + (
            f"; {told}" if told else ""
        )
    return f"other kernels are used: {told}" if told else None


def _losses(plan: Plan, contest: Candidates, plain: bool) -> Iterator[tuple[Kernel, str]]:
    """Kernels that failed or were asked for in vain; and if that leaves only a slow one, a library that would help."""
    missing = None
    for kernel, reason in contest.excluded.items():
        verdict = plan.verdicts.get((kernel.name, contest.spec))
        if not reason and verdict and verdict.failure and kernel.provider != REFERENCE:
            told = f"{kernel.name} {verdict.describe(kernel, plan.platform)}"
            yield (
                kernel,
                f"{(kernel.libraries or [kernel.name])[0]} finds {verdict.cure}"
                if verdict.cure
                else told,
            )
        elif kernel in contest.vetoed:
            yield kernel, f"{kernel.name} {reason}"
        elif reason and kernel.provider in contest.preferred and not contest.forced:
            yield kernel, f"{kernel.name} was asked for, but {reason}"
        elif (
            reason
            and reason == kernel.unmet_requirement(plan.platform)
            and kernel.archs is ANY
            and not kernel.plugin
        ):
            missing = kernel  # a vendor's library is never needed
    if plain and missing and not contest.forced and not contest.pinned:
        yield missing, f"install {listed(missing.requires)}"
