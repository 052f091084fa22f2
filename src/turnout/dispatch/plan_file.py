"""Writes plans as JSON, reads them back, and pins a saved plan's choices on another machine.

A plan file is what `turnout explain --json` prints. Users' programs and saved files depend on
its keys, so keys are only ever added.
"""

import dataclasses
import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from turnout.dispatch.candidates import Candidates, Exclusion, ExclusionKind, common_counts
from turnout.dispatch.choice import Choice
from turnout.dispatch.kernel import ANY_COUNT, Kernel
from turnout.dispatch.plan import Plan
from turnout.platforms.platform import Platform

PLAN_VERSION = 1
_MAX_FILE_BYTES = 16 << 20

logger = logging.getLogger(__name__)


# Writing


def plan_as_json(plan: Plan) -> dict[str, Any]:
    """Returns a plan as a JSON value."""
    return {
        "version": PLAN_VERSION,
        "platform": platform_as_json(plan.platform),
        "key": plan.key,
        "tried": plan.tried,
        "disturbed": plan.disturbed,
        "ops": [_choice_as_json(choice) for choice in plan.choices],
    }


def platform_as_json(platform: Platform) -> dict[str, Any]:
    """Returns the public fields of a platform as a JSON value."""
    return {
        "kind": platform.kind,
        "arch": platform.arch,
        "name": platform.name,
        "graphs": platform.graphs,
        "libraries": platform.libraries,
        "memory_bytes": platform.memory,
    }


def value_as_json(value: Any) -> Any:
    """Returns a spec, or one of its fields, as a JSON value."""
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return {name: value_as_json(getattr(value, name)) for name in names}
    if isinstance(value, tuple):
        return [value_as_json(item) for item in value]
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    return value


def tokens_as_json(tokens: range) -> dict[str, int | None]:
    """Returns a range of token counts as inclusive bounds, with None for no upper bound."""
    max_tokens = None if tokens.stop == ANY_COUNT.stop else tokens.stop - 1
    return {"min_tokens": tokens.start, "max_tokens": max_tokens}


def _choice_as_json(choice: Choice) -> dict[str, Any]:
    timings = sorted(choice.timings.items())
    return {
        "op": choice.kernel.op.name,
        "roles": list(choice.roles),
        "spec": value_as_json(choice.spec),
        **tokens_as_json(choice.tokens),
        "provider": choice.kernel.provider,
        "reason": choice.reason,
        "error": choice.error,
        "timings": [{"tokens": tokens, **timing._asdict()} for tokens, timing in timings],
        "rejected": [rejection._asdict() for rejection in choice.rejected],
        "slower": list(choice.slower),
    }


# Reading


class _SavedChoice(NamedTuple):
    op: str
    roles: list[str]
    spec: dict[str, Any]
    tokens: range
    provider: str


class _SavedPlan(NamedTuple):
    kind: str
    arch: str
    device_name: str
    libraries: dict[str, str]
    world_size: int
    choices: list[_SavedChoice]


def read_specs(path: Path, op_name: str) -> list[dict[str, Any]]:
    """Returns the specs that a plan file has for one op, as JSON values."""
    return [choice.spec for choice in _read_plan(path).choices if choice.op == op_name]


def _read_plan(path: Path) -> _SavedPlan:
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read the plan {path}: {error.strerror}") from error
    try:
        return _parse_plan(content)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"{path} is not a plan that `turnout explain --save` could write: {cause}"
        ) from error


def _parse_plan(content: bytes) -> _SavedPlan:
    if len(content) > _MAX_FILE_BYTES:
        raise ValueError(f"it is over {_MAX_FILE_BYTES >> 20} MiB")
    saved = json.loads(content)  # given bytes, this accepts a byte-order mark and UTF-16
    if saved["version"] != PLAN_VERSION:
        raise ValueError(
            f"it has version {saved['version']!r}, and this release reads version {PLAN_VERSION}"
        )
    platform = saved["platform"]
    model = dict(saved.get("model", {}))
    return _SavedPlan(
        kind=platform["kind"],
        arch=platform["arch"],
        device_name=platform["name"],
        libraries=dict(platform["libraries"]),
        world_size=model.get("tensor_parallel_size", 1),
        choices=[_parse_choice(choice) for choice in saved["ops"]],
    )


def _parse_choice(saved: dict[str, Any]) -> _SavedChoice:
    start = saved["min_tokens"]
    stop = ANY_COUNT.stop if saved["max_tokens"] is None else saved["max_tokens"] + 1
    return _SavedChoice(
        op=saved["op"],
        roles=list(saved["roles"]),
        spec=dict(saved["spec"]),
        tokens=range(start, stop),
        provider=str(saved["provider"]),
    )


# Pinning


def pin(plan: Plan, path: Path, world_size: int = 1) -> Plan:
    """Returns the plan with the choices of a plan file, or raises ValueError if they do not fit.

    The file's choices for specs that this model does not use are ignored.
    """
    saved = _read_plan(path)
    try:
        _require_same_hardware(saved, plan.platform, world_size)
        candidates = [_pin_candidates(unpinned, saved.choices) for unpinned in plan.candidates]
        pinned = Plan(plan.platform, candidates)
    except ValueError as error:
        raise ValueError(f"the plan {path} does not fit: {error}") from error

    changes = "; ".join(_changes_since_timing(saved, pinned))
    if changes:
        logger.warning(
            "the plan %s may not be the fastest here: it was timed with %s", path, changes
        )
    return pinned


def _require_same_hardware(saved: _SavedPlan, platform: Platform, world_size: int) -> None:
    if saved.kind != platform.kind or saved.arch != platform.arch:
        raise ValueError(
            f"it is for {saved.kind} {saved.arch}, and this is {platform.kind} {platform.arch}"
        )
    if saved.world_size != world_size:
        raise ValueError(
            f"it is for a tensor_parallel_size of {saved.world_size}, not {world_size}"
        )


def _changes_since_timing(saved: _SavedPlan, plan: Plan) -> list[str]:
    """Returns how the device, and the libraries that the plan uses, differ from the file's."""
    platform = plan.platform
    changes = []
    if saved.device_name != platform.name:
        changes.append(f"{saved.device_name}, not {platform.name}")
    used = {name for choice in plan.choices for name in choice.kernel.libraries}
    for name in sorted(used | {"torch"}):
        saved_version = saved.libraries.get(name)
        version = platform.libraries.get(name)
        if saved_version != version:
            changes.append(f"{name} {saved_version}, not {name} {version}")
    return changes


def _pin_candidates(candidates: Candidates, saved_choices: list[_SavedChoice]) -> Candidates:
    """Returns the candidates with the file's kernels pinned and all the others excluded."""
    matching = _matching_choices(candidates, saved_choices)
    if not _covers_each_count_once([choice.tokens for choice in matching], candidates.tokens):
        raise ValueError(f"its token ranges for {candidates.title} do not cover each count once")
    pinned = {}
    for choice in matching:
        tokens = common_counts(choice.tokens, candidates.tokens)
        if tokens:
            pinned[tokens] = _find_kernel(choice, candidates)
    if len({kernel.layout for kernel in pinned.values()}) > 1:
        raise ValueError(
            f"its kernels for {candidates.title} hold the weights in different layouts"
        )
    not_pinned = Exclusion(ExclusionKind.NOT_PINNED, "not in the plan file")
    excluded = {
        kernel: candidates.excluded.get(kernel, not_pinned)
        for kernel in candidates.kernels
        if kernel not in pinned.values()
    }
    return replace(candidates, excluded=excluded, pinned=pinned, forced=None, preferred=())


def _matching_choices(
    candidates: Candidates, saved_choices: list[_SavedChoice]
) -> list[_SavedChoice]:
    """Returns the file's choices for the candidates' spec, in ascending order of token counts.

    If there are none, the error says how the file's nearest spec differs.
    """

    def differences(choice: _SavedChoice) -> list[str]:
        return _spec_differences(choice.spec, candidates.spec)

    same_op = [choice for choice in saved_choices if choice.op == candidates.op.name]
    matching = [choice for choice in same_op if not differences(choice)]
    if matching:
        return sorted(matching, key=lambda choice: choice.tokens.start)

    role = candidates.roles[0]
    same_use = [choice for choice in same_op if role in choice.roles]
    if same_use:
        fewest_differences = min(map(differences, same_use), key=len)
        raise ValueError(f"for {candidates.title} it has {'; '.join(fewest_differences)}")
    # A layer has other ops when it is quantized.
    other_ops = dict.fromkeys(choice.op for choice in saved_choices if role in choice.roles)
    instead = f", only {' and '.join(other_ops)} ({role})" if other_ops else ""
    raise ValueError(f"it has no {candidates.title}{instead}")


def _spec_differences(saved: dict[str, Any], spec: Any) -> list[str]:
    """Returns a phrase for each field in which a saved spec differs from `spec`.

    A field that a later release adds has a default, which older files mean by leaving it out.
    """
    fields = dataclasses.fields(spec)
    unknown = sorted(saved.keys() - {field.name for field in fields})
    differences = [f"{name}={saved[name]}, which this release does not know" for name in unknown]
    for field in fields:
        default = None if field.default is dataclasses.MISSING else value_as_json(field.default)
        saved_value = saved.get(field.name, default)
        value = getattr(spec, field.name)
        if dataclasses.is_dataclass(value) and isinstance(saved_value, dict):
            differences += _spec_differences(saved_value, value)
        elif saved_value != value_as_json(value):
            differences.append(
                f"{field.name}={saved_value}, where this model has {value_as_json(value)}"
            )
    return differences


def _covers_each_count_once(sorted_ranges: list[range], needed: range) -> bool:
    next_count = min(max(sorted_ranges[0].start, 1), needed.start)
    for tokens in sorted_ranges:
        if not tokens or tokens.start != next_count:
            return False
        next_count = tokens.stop
    return needed.stop <= next_count <= ANY_COUNT.stop


def _find_kernel(choice: _SavedChoice, candidates: Candidates) -> Kernel:
    """Returns the kernel that a saved choice names, or raises ValueError if it cannot run."""
    by_provider = {kernel.provider: kernel for kernel in candidates.kernels}
    prefix = f"for {candidates.title} it has {choice.provider}, which"
    kernel = by_provider.get(choice.provider)
    if kernel is None:
        raise ValueError(f"{prefix} is not installed")
    exclusion = candidates.excluded.get(kernel)
    if exclusion and exclusion.kind is not ExclusionKind.NOT_OPTED_IN:  # pinning it opts in
        raise ValueError(f"{prefix} is out: {exclusion.reason}")
    if choice.tokens.start not in kernel.tokens or choice.tokens[-1] not in kernel.tokens:
        raise ValueError(f"{prefix} does not take those token counts")
    forced = by_provider.get(candidates.forced) if candidates.forced else None
    if forced and forced is not kernel and choice.tokens.start in forced.tokens:
        raise ValueError(f"{prefix} is out: the kernels setting forces {forced.provider}")
    return kernel
