"""Plan files, which pin one machine's choices on others. A file is what `turnout explain --json` prints."""

import dataclasses
import json
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from turnout.dispatch.contest import Contest, opt_in_reason
from turnout.dispatch.kernel import ANY_COUNT, Kernel
from turnout.dispatch.plan import Plan
from turnout.dispatch.report import PLAN_VERSION, value_as_json

_MOST_BYTES = 16 << 20
logger = logging.getLogger(__name__)


class _Entry(NamedTuple):
    op: str
    roles: list[str]
    spec: dict[str, Any]
    tokens: range
    provider: str


def pin(plan: Plan, path: Path, ranks: int = 1) -> Plan:
    """The plan with the file's choices. Entries that this model does not need are ignored."""
    made_on, entries = _read(path)
    here = plan.platform
    try:
        if (made_on["kind"], made_on["arch"]) != (here.kind, here.arch):
            raise ValueError(f"it is for {made_on['kind']} {made_on['arch']}, and this is {here.kind} {here.arch}")
        if made_on["ranks"] != ranks:
            raise ValueError(f"it is for a tensor_parallel_size of {made_on['ranks']}, not {ranks}")
        pinned = Plan(here, [_pinned(contest, entries) for contest in plan.contests])
    except ValueError as error:
        raise ValueError(f"the plan {path} does not fit: {error}") from error
    used = {"torch", *(name for choice in pinned.choices for name in choice.kernel.libraries)}
    then = [made_on["name"], *(f"{name} {made_on['libraries'].get(name)}" for name in sorted(used))]
    now = [here.name, *(f"{name} {here.libraries.get(name)}" for name in sorted(used))]
    if changes := [f"{old}, not {new}" for old, new in zip(then, now, strict=True) if old != new]:
        logger.warning("the plan %s may not be the fastest here: it was timed with %s", path, "; ".join(changes))
    return pinned


def _read(path: Path) -> tuple[dict[str, Any], list[_Entry]]:
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read the plan {path}: {error.strerror}") from error
    try:
        if len(content) > _MOST_BYTES:
            raise ValueError(f"it is over {_MOST_BYTES >> 20} MiB")
        saved = json.loads(content)  # which takes a byte-order mark, and UTF-16
        if saved["version"] != PLAN_VERSION:
            raise ValueError(f"it has version {saved['version']!r}, and this release reads version {PLAN_VERSION}")
        made_on = {name: saved["platform"][name] for name in ("kind", "arch", "name")}
        made_on["ranks"] = dict(saved.get("model", {})).get("tensor_parallel_size", 1)
        return made_on | {"libraries": dict(saved["platform"]["libraries"])}, list(map(_entry, saved["ops"]))
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not a plan that `turnout explain --save` could write: {cause}") from error


def _entry(saved: dict[str, Any]) -> _Entry:
    tokens = range(saved["min_tokens"], ANY_COUNT.stop if saved["max_tokens"] is None else saved["max_tokens"] + 1)
    return _Entry(saved["op"], list(saved["roles"]), dict(saved["spec"]), tokens, str(saved["provider"]))


def _pinned(contest: Contest, entries: list[_Entry]) -> Contest:
    alike = [(each, list(_differences(each.spec, contest.spec))) for each in entries if each.op == contest.op.name]
    if not alike:
        raise ValueError(f"it has no {contest.title}")
    own = sorted((each for each, differences in alike if not differences), key=lambda each: each.tokens.start)
    if not own:
        _, differences = min(alike, key=lambda pair: (contest.roles[0] not in pair[0].roles, len(pair[1])))
        raise ValueError(f"for {contest.title} it has {'; '.join(differences)}")
    ends = [1, *(each.tokens.stop for each in own)]
    if [each.tokens.start for each in own] != ends[:-1] or ends[-1] != ANY_COUNT.stop or sorted(set(ends)) != ends:
        raise ValueError(f"its token ranges for {contest.title} do not cover each count once")
    pinned = tuple((each.tokens, _kernel(each, contest)) for each in own)
    if len({kernel.layout for _, kernel in pinned}) > 1:
        raise ValueError(f"its kernels for {contest.title} hold the weights in different layouts")
    kernels = {kernel for _, kernel in pinned}
    excluded = {
        each: None if each in kernels else why or "not in the plan file" for each, why in contest.excluded.items()
    }
    return replace(contest, excluded=excluded, pinned=pinned, forced=None, preferred=())


def _differences(saved: dict[str, Any], spec: Any) -> Iterator[str]:
    """A field that a later release adds to a spec has a default, which older files mean by leaving it out."""
    unknown = saved.keys() - {field.name for field in dataclasses.fields(spec)}
    yield from (f"{name}={saved[name]}, which this release does not know" for name in sorted(unknown))
    for field in dataclasses.fields(spec):
        default = None if field.default is dataclasses.MISSING else value_as_json(field.default)
        own, theirs = getattr(spec, field.name), saved.get(field.name, default)
        if dataclasses.is_dataclass(own) and isinstance(theirs, dict):
            yield from _differences(theirs, own)
        elif theirs != value_as_json(own):
            yield f"{field.name}={theirs}, where this model has {value_as_json(own)}"


def _kernel(entry: _Entry, contest: Contest) -> Kernel:
    """Pinning an opt-in kernel opts in."""
    kernels = {each.provider: each for each in contest.excluded}
    kernel, forced = kernels.get(entry.provider), kernels.get(contest.forced or "")
    if kernel is None:
        why = "is not installed"
    elif (reason := contest.excluded[kernel]) not in (None, opt_in_reason(kernel)):
        why = f"is out: {reason}"
    elif entry.tokens.start not in kernel.tokens or entry.tokens[-1] not in kernel.tokens:
        why = "does not take those token counts"
    elif forced and forced is not kernel and entry.tokens.start in forced.tokens:
        why = f"is out: the kernels setting forces {contest.forced}"
    else:
        return kernel
    raise ValueError(f"for {contest.title} it has {entry.provider}, which {why}")
