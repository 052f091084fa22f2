"""Pins a plan file's choices, which one machine made, on the contests of another."""

import dataclasses
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from turnout.dispatch.candidates import Candidates, opt_in_reason
from turnout.dispatch.kernel import ANY_COUNT, Kernel
from turnout.dispatch.plan import Plan
from turnout.dispatch.plan_file import Entry, read_plan_file
from turnout.dispatch.report import value_as_json

logger = logging.getLogger(__name__)


def pin(plan: Plan, path: Path, ranks: int = 1) -> Plan:
    """The plan with the file's choices. Entries that this model does not need are ignored."""
    made_on, entries = read_plan_file(path)
    here = plan.platform
    try:
        if (made_on["kind"], made_on["arch"]) != (here.kind, here.arch):
            raise ValueError(
                f"it is for {made_on['kind']} {made_on['arch']}, and this is {here.kind} {here.arch}"
            )
        if made_on["ranks"] != ranks:
            raise ValueError(f"it is for a tensor_parallel_size of {made_on['ranks']}, not {ranks}")
        pinned = Plan(here, [_pinned(contest, entries) for contest in plan.contests])
    except ValueError as error:
        raise ValueError(f"the plan {path} does not fit: {error}") from error
    used = {"torch", *(name for choice in pinned.choices for name in choice.kernel.libraries)}
    then = [made_on["name"], *(f"{name} {made_on['libraries'].get(name)}" for name in sorted(used))]
    now = [here.name, *(f"{name} {here.libraries.get(name)}" for name in sorted(used))]
    if changes := [f"{old}, not {new}" for old, new in zip(then, now, strict=True) if old != new]:
        logger.warning(
            "the plan %s may not be the fastest here: it was timed with %s",
            path,
            "; ".join(changes),
        )
    return pinned


def _pinned(contest: Candidates, entries: list[Entry]) -> Candidates:
    alike = [
        (each, list(_differences(each.spec, contest.spec)))
        for each in entries
        if each.op == contest.op.name
    ]
    if not alike:
        raise ValueError(f"it has no {contest.title}")
    own = sorted(
        (each for each, differences in alike if not differences), key=lambda each: each.tokens.start
    )
    if not own:
        _, differences = min(
            alike, key=lambda pair: (contest.roles[0] not in pair[0].roles, len(pair[1]))
        )
        raise ValueError(f"for {contest.title} it has {'; '.join(differences)}")
    ends = [1, *(each.tokens.stop for each in own)]
    if (
        [each.tokens.start for each in own] != ends[:-1]
        or ends[-1] != ANY_COUNT.stop
        or sorted(set(ends)) != ends
    ):
        raise ValueError(f"its token ranges for {contest.title} do not cover each count once")
    pinned = tuple((each.tokens, _kernel(each, contest)) for each in own)
    if len({kernel.layout for _, kernel in pinned}) > 1:
        raise ValueError(f"its kernels for {contest.title} hold the weights in different layouts")
    kernels = {kernel for _, kernel in pinned}
    excluded = {
        each: None if each in kernels else why or "not in the plan file"
        for each, why in contest.excluded.items()
    }
    return replace(contest, excluded=excluded, pinned=pinned, forced=None, preferred=())


def _differences(saved: dict[str, Any], spec: Any) -> Iterator[str]:
    """A field that a later release adds to a spec has a default, which older files mean by leaving it out."""
    unknown = saved.keys() - {field.name for field in dataclasses.fields(spec)}
    yield from (
        f"{name}={saved[name]}, which this release does not know" for name in sorted(unknown)
    )
    for field in dataclasses.fields(spec):
        default = None if field.default is dataclasses.MISSING else value_as_json(field.default)
        own, theirs = getattr(spec, field.name), saved.get(field.name, default)
        if dataclasses.is_dataclass(own) and isinstance(theirs, dict):
            yield from _differences(theirs, own)
        elif theirs != value_as_json(own):
            yield f"{field.name}={theirs}, where this model has {value_as_json(own)}"


def _kernel(entry: Entry, contest: Candidates) -> Kernel:
    """Pinning an opt-in kernel opts in."""
    kernels = {each.provider: each for each in contest.excluded}
    kernel, forced = kernels.get(entry.provider), kernels.get(contest.forced or "")
    if kernel is None:
        why = "is not installed"
    elif (reason := contest.excluded[kernel]) not in (
        None,
        opt_in_reason(kernel, contest.platform),
    ):
        why = f"is out: {reason}"
    elif entry.tokens.start not in kernel.tokens or entry.tokens[-1] not in kernel.tokens:
        why = "does not take those token counts"
    elif forced and forced is not kernel and entry.tokens.start in forced.tokens:
        why = f"is out: the kernels setting forces {contest.forced}"
    else:
        return kernel
    raise ValueError(f"for {contest.title} it has {entry.provider}, which {why}")
