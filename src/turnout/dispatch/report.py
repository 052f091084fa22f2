"""Plans and specs as JSON values. Users' programs and plan files hold these, so keys are only ever added."""

import dataclasses
from typing import Any

import torch

from turnout.dispatch.choice import Choice
from turnout.dispatch.kernel import ANY_COUNT
from turnout.dispatch.plan import Plan
from turnout.platforms.platform import Platform

PLAN_VERSION = 1


def plan_as_json(plan: Plan) -> dict[str, Any]:
    return {
        "version": PLAN_VERSION,
        "platform": platform_as_json(plan.platform),
        "key": plan.key,
        "tried": plan.tried,
        "disturbed": plan.disturbed,
        "ops": list(map(_choice_as_json, plan.choices)),
    }


def platform_as_json(platform: Platform) -> dict[str, Any]:
    named = {
        name: getattr(platform, name) for name in ("kind", "arch", "name", "graphs", "libraries")
    }
    return {**named, "memory_bytes": platform.memory}


def value_as_json(value: Any) -> Any:
    """A spec, or one of its fields."""
    if dataclasses.is_dataclass(value):
        return {
            each.name: value_as_json(getattr(value, each.name))
            for each in dataclasses.fields(value)
        }
    if isinstance(value, tuple):
        return list(map(value_as_json, value))
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value


def _choice_as_json(choice: Choice) -> dict[str, Any]:
    return {
        "op": choice.kernel.op.name,
        "roles": list(choice.roles),
        "spec": value_as_json(choice.spec),
        "min_tokens": choice.tokens.start,
        "max_tokens": None if choice.tokens.stop == ANY_COUNT.stop else choice.tokens.stop - 1,
        "provider": choice.kernel.provider,
        "reason": choice.reason,
        "error": choice.error,
        "timings": [
            {"tokens": tokens, **timing._asdict()}
            for tokens, timing in sorted(choice.timings.items())
        ],
        "rejected": [rejection._asdict() for rejection in choice.rejected],
    }
