"""Words the one warning that a user gets about a plan."""

from turnout.dispatch.candidates import Candidates, ExclusionKind
from turnout.dispatch.kernel import ANY, Kernel
from turnout.dispatch.plan import Plan
from turnout.validation import listed

_MAX_CAUSES = 3


def warning(plan: Plan, graphs: bool) -> str | None:
    """Returns which kernels were lost, what that costs and how to cure it, or None if all is well.

    `graphs` says whether the engine would capture CUDA graphs.
    """
    uncapturable = plan.uncapturable if graphs else []
    slow_ops = set()
    cause_by_provider: dict[str, str] = {}
    for candidates in plan.candidates:
        winners = [choice.kernel for choice in plan.choices_for(candidates.op, candidates.spec)]
        # The reference and steps with no graph are several times slower. PyTorch's kernels are not.
        is_slow = any(kernel.is_reference or kernel.name in uncapturable for kernel in winners)
        causes = _lost_kernels(plan, candidates)
        if is_slow:
            causes |= _kernel_to_install(candidates)
        for kernel, cause in causes.items():
            cause_by_provider.setdefault(kernel.provider, cause)
            if is_slow and not kernel.plugin:  # a plugin's speed is unknown
                slow_ops.add(candidates.op.name)

    summary = _join_causes(list(dict.fromkeys(cause_by_provider.values())))
    if slow_ops:
        no_graphs = ", and no graphs are captured" if uncapturable else ""
        return f"{listed(sorted(slow_ops))} will be much slower{no_graphs}: {summary}"
    if uncapturable:
        cost = f"decoding will be slow: {listed(uncapturable)} cannot run in a graph"
        return f"{cost}; {summary}" if summary else cost
    return f"other kernels are used: {summary}" if summary else None


def _join_causes(causes: list[str]) -> str:
    if len(causes) > _MAX_CAUSES:
        causes = [*causes[:_MAX_CAUSES], "`turnout explain` has more"]
    return "; ".join(causes)


def _lost_kernels(plan: Plan, candidates: Candidates) -> dict[Kernel, str]:
    """Returns the kernels that failed or were preferred in vain, each with the cause."""
    causes = {}
    for kernel in candidates.kernels:
        exclusion = candidates.excluded.get(kernel)
        if exclusion is None:
            failure = _describe_failure(plan, kernel, candidates)
            if failure:
                causes[kernel] = failure
        elif exclusion.kind is ExclusionKind.VETOED_BY_RANK:
            causes[kernel] = f"{kernel.name} {exclusion.reason}"
        elif _is_preferred(kernel, candidates):
            causes[kernel] = f"{kernel.name} was asked for, but {exclusion.reason}"
    return causes


def _describe_failure(plan: Plan, kernel: Kernel, candidates: Candidates) -> str | None:
    verdict = plan.verdicts.get((kernel.name, candidates.spec))
    if not verdict or not verdict.failure or kernel.is_reference:
        return None
    if verdict.cure:
        # Naming the library makes one cause of all the kernels that lack the same tool.
        subject = kernel.libraries[0] if kernel.libraries else kernel.name
        return f"{subject} finds {verdict.cure}"
    return f"{kernel.name} {verdict.describe(kernel, plan.platform)}"


def _kernel_to_install(candidates: Candidates) -> dict[Kernel, str]:
    """Returns the portable kernel of lowest priority that lacks only its library, if there is one.

    A vendor's library, which is for particular chips, is never needed.
    """
    if candidates.forced or candidates.pinned:
        return {}
    for kernel in reversed(candidates.kernels):
        exclusion = candidates.excluded.get(kernel)
        lacks_library = exclusion and exclusion.kind is ExclusionKind.MISSING_LIBRARY
        is_portable = kernel.archs is ANY and not kernel.plugin
        if lacks_library and is_portable and not _is_preferred(kernel, candidates):
            return {kernel: f"install {listed(kernel.requires)}"}
    return {}


def _is_preferred(kernel: Kernel, candidates: Candidates) -> bool:
    return kernel.provider in candidates.preferred and not candidates.forced
